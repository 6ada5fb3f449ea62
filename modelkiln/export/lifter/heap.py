"""Everything that a model can change: tensors' memory, lists, dicts and objects' attributes.

Each is a Cell that holds an immutable value. Writes are journaled, so that one side of a branch can
be run, undone, and merged with the other.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NoReturn

from modelkiln.tensors.builder import Scope, builder
from modelkiln.tensors.errors import CannotLift, NeedsCase
from modelkiln.tensors.symbols import Sym

_clock = itertools.count(1)
_journals: list[dict[Cell, Any]] = []


def now() -> int:
    return next(_clock)


@dataclass(frozen=True, eq=False)
class Unusable:
    """A value that has no form in the graph. That is an error only if something reads it."""

    why: str
    condition: Sym | None = None
    """If given, the value would be usable in a graph made for one outcome of this."""
    site: Any = field(default_factory=lambda: builder().site)

    def fail(self) -> NoReturn:
        error = (
            CannotLift(self.why) if self.condition is None else NeedsCase(self.condition, self.why)
        )
        error.site = self.site
        raise error


class Cell:
    def __init__(self, content: Any, *, from_module: bool = False) -> None:
        self.content = content
        self.born = 0 if from_module else now()
        self.made_in = builder().root if from_module else builder().scope
        self.doubles: list[Cell] = []
        """Cells that are the same memory on some inputs only. A write makes them unusable."""
        self.doubt: Sym | None = None
        """The condition that decides whether it shares its memory."""

    def read(self) -> Any:
        if isinstance(self.content, Unusable):
            self.content.fail()
        return self.content

    def write(self, content: Any) -> None:
        stale, waiting = {self}, list(self.doubles)
        while waiting:
            if (double := waiting.pop()) not in stale:
                stale.add(double)
                waiting += double.doubles
                if double.made_in.is_open and not isinstance(double.content, Unusable):
                    why = "this writes to memory that another value shares on some inputs only"
                    double.set(Unusable(why, self.doubt or double.doubt))
        self.set(content)

    def set(self, content: Any) -> None:
        if _journals:
            _journals[-1].setdefault(self, self.content)
        self.content = content

    def may_be(self, other: Cell) -> None:
        self.doubles.append(other)
        other.doubles.append(self)


class List(Cell):
    """Holds a tuple of items, or a DynamicList."""


class Dict(Cell):
    """Holds a dict that is never changed in place."""


@dataclass(eq=False)
class Object:
    """A module, or an instance of a scripted class."""

    type_name: str
    attributes: dict[str, Cell] = field(default_factory=dict)
    loaded: Any = None
    path: str | None = None
    born: int = field(default_factory=now)


@dataclass(frozen=True)
class View:
    """One step from a tensor to a view of it, and back."""

    of: Callable[[Any], Any]
    write_back: Callable[[Any, Any], Any]


@dataclass(eq=False)
class Ref:
    """A tensor as the model sees it: some memory, through a chain of views."""

    memory: Cell
    parent: Ref | None = None
    view: View | None = None
    contiguous: bool | None = True
    """None if unknown. It decides whether reshape() and contiguous() copy."""
    seen: tuple[Any, Any] = (None, None)
    """The memory's content when last read, and this view of it."""
    made_in: Scope = field(default_factory=lambda: builder().scope)

    def read(self) -> Any:
        content = self.memory.read()
        if self.parent is None or self.view is None:
            return content
        if self.seen[0] is not content or not self.seen[1].visible:
            self.seen = content, self.view.of(self.parent.read())
        return self.seen[1]

    def write(self, tensor: Any) -> None:
        if self.parent is None or self.view is None:
            self.memory.write(tensor)
        else:
            self.parent.write(self.view.write_back(self.parent.read(), tensor))


@dataclass(frozen=True, eq=False)
class Maybe:
    """An optional whose presence is known only at run time."""

    present: Sym
    value: Any


@dataclass(frozen=True, eq=False)
class Frozen:
    """A tensor, list, dict or new object, with what it held."""

    original: Any
    content: Any


class Uninitialized:
    """TorchScript's filler for a variable that its path never reads."""


@contextmanager
def trial() -> Iterator[dict[Cell, Any]]:
    """Undoes every write of the block. The dict then gives what it had left in each older cell."""
    start, journal, left = now(), dict[Cell, Any](), dict[Cell, Any]()
    _journals.append(journal)
    try:
        yield left
    finally:
        _journals.pop()
        for cell, old in journal.items():
            if cell.born < start:
                left[cell], cell.content = cell.content, old


def written() -> list[Cell]:
    """The cells that the innermost trial has written so far."""
    return list(_journals[-1])


@contextmanager
def undone_on_error() -> Iterator[None]:
    facts = dict(builder().scope.facts)
    try:
        with trial() as left:
            yield
    except Exception:
        builder().scope.facts = facts
        raise
    for cell, content in left.items():
        cell.set(content)
