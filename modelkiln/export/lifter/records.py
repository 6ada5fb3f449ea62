"""A list of run-time length whose items are tuples, lists or dicts: one sequence for each leaf."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from modelkiln.export.lifter.heap import Cell, Dict, Frozen, List
from modelkiln.export.lifter.sequences import HeldList
from modelkiln.tensors import arrays, symbols
from modelkiln.tensors.errors import CannotLift
from modelkiln.tensors.symbols import Number
from modelkiln.tensors.tensor import Tensor

UNLIKE_ITEMS = "a list of varying length holds containers of different lengths or keys"


@dataclass(frozen=True)
class Layout:
    """The containers of an item, without what they hold."""

    kind: type | None = None
    """None for a leaf."""
    keys: tuple[Hashable, ...] = ()
    parts: tuple[Layout, ...] = ()

    def filled(self, leaves: Iterator[Any], memory: Cell) -> Any:
        if self.kind is None:
            return next(leaves)
        parts = tuple(part.filled(leaves, memory) for part in self.parts)
        if self.kind is tuple:
            return parts
        cell = List(parts) if self.kind is List else Dict(dict(zip(self.keys, parts, strict=True)))
        cell.may_be(memory)
        return cell

    def sizes(self) -> list[int]:
        """Of nested lists that are a tensor's rows."""
        return [len(self.parts), *self.parts[0].sizes()] if self.parts else []


def dissect(value: Any) -> tuple[Layout, list[Any], list[Cell]]:
    """Its layout, leaves and mutable containers. It may be frozen or live."""
    owner = value.original if isinstance(value, Frozen) else value
    content = value.content if isinstance(owner, List | Dict) else value
    if not isinstance(owner, tuple | List | Dict) or not isinstance(content, tuple | dict):
        return Layout(), [value], []
    keys = tuple(content) if isinstance(content, dict) else ()
    inner = [dissect(part) for part in (content.values() if isinstance(content, dict) else content)]
    cells = [owner] if isinstance(owner, Cell) else []
    return (
        Layout(type(owner), keys, tuple(layout for layout, _, _ in inner)),
        [leaf for _, leaves, _ in inner for leaf in leaves],
        cells + [cell for _, _, more in inner for cell in more],
    )


@dataclass(frozen=True, eq=False)
class RecordList(HeldList):
    """As a HeldList it is its first column. All the columns have its memory."""

    layout: Layout = field(default_factory=Layout)
    columns: tuple[HeldList, ...] = ()

    @classmethod
    def of_columns(cls, layout: Layout, columns: Sequence[HeldList], memory: Cell) -> RecordList:
        for column in columns:
            if column.memory is not memory:
                memory.may_be(column.memory)
        length = columns[0].length
        shared = tuple(replace(column, memory=memory, length=length) for column in columns)
        return cls(columns[0].value, (), False, length, memory, None, layout, shared)

    def item(self, index: Number) -> Any:
        return self.layout.filled((column.item(index) for column in self.columns), self.memory)

    def adding(self, new: Any, index: Number = None) -> RecordList:
        layout, leaves, containers = dissect(new)
        if layout != self.layout:
            raise CannotLift(UNLIKE_ITEMS)
        for cell in containers:
            cell.may_be(self.memory)
        pairs = zip(self.columns, leaves, strict=True)
        return self._with([column.adding(leaf, index) for column, leaf in pairs])

    def removing(self, index: Number) -> RecordList:
        return self._with([column.removing(index) for column in self.columns])

    def known_to_have(self, length: Number) -> RecordList:
        return self._with([column.known_to_have(length) for column in self.columns])

    def vector(self) -> Tensor:
        """As torch.tensor, which cannot see the other axes of an empty list."""
        rows = arrays.stack([column.whole().vector() for column in self.columns], 1)
        if symbols.known(self.length > 0) or not symbols.equal(self.length, 0):
            return arrays.reshape(rows, [self.length, *self.layout.sizes()])
        return arrays.full([0], 0, rows.dtype)

    def _with(self, columns: Sequence[HeldList]) -> RecordList:
        return self.of_columns(self.layout, columns, self.memory)
