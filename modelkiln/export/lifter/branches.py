"""Branches that the spec does not decide: selects for numbers, If for the rest."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from modelkiln.export.lifter import heap
from modelkiln.export.lifter.forms import Form, Joiner, freeze
from modelkiln.export.lifter.heap import Cell, List
from modelkiln.tensors import symbols
from modelkiln.tensors.builder import Scope, Value, builder
from modelkiln.tensors.errors import CannotLift, NeedsCase, Raised
from modelkiln.tensors.symbols import Number, Sym
from modelkiln.tensors.tensor import scalar

Block = Callable[[], Sequence[Any]]

MAX_CASES = 64
"""A rank, a key or a length that follows a size gives one copy of the graph for each case."""


@dataclass
class Outcome:
    """What one run of a block gave and wrote, frozen."""

    scope: Scope
    results: list[Any]
    written: dict[Cell, Any]
    left: dict[Cell, Any]
    """As `written`, but not frozen."""

    def holding(self, cells: Sequence[Cell], since: int) -> list[Any]:
        """What each held at the end. The block may have written only to the items of one."""
        with builder().inside(self.scope), heap.trial():
            for other, content in self.left.items():
                other.set(content)
            return [freeze(cell.content, since) for cell in cells]


def run_apart(scope: Scope, block: Block, since: int) -> Outcome:
    """Runs a block in a scope of its own, and undoes its writes."""
    with builder().inside(scope), heap.trial() as left:
        results = [freeze(result, since) for result in in_cases(block)]
        written = {cell: freeze(cell.content, since) for cell in heap.written()}
    return Outcome(scope, results, {cell: written[cell] for cell in left}, left)


def forms_of(joiner: Joiner, rows: Sequence[Sequence[Any]], cells: Sequence[Cell]) -> list[Form]:
    """Each row is some results, followed by the contents of `cells`."""
    lists = [False] * (len(rows[0]) - len(cells)) + [isinstance(cell, List) for cell in cells]
    columns = zip(*rows, strict=True)
    return [joiner.form(c, is_list=is_list) for c, is_list in zip(columns, lists, strict=True)]


def packed(forms: Iterable[Form], row: Iterable[Any]) -> list[Value]:
    return [value for form, frozen in zip(forms, row, strict=True) for value in form.pack(frozen)]


def results_of(
    op: str, inputs: Sequence[Value | None], forms: Iterable[Form], **bodies: Scope
) -> list[Any]:
    """Emits an If or a Loop, and unpacks what it gives. A Loop's body gives a condition first."""
    dtypes = [value.dtype for value in next(iter(bodies.values())).outputs[op == "Loop" :]]
    outputs = iter(builder().emit(op, inputs, dtypes, **bodies) if dtypes else ())
    return [form.unpack(lambda _: next(outputs)) for form in forms]


def branch(
    condition: Number, then: Block, otherwise: Block, *, is_case: bool = False
) -> Sequence[Any]:
    if (decided := symbols.decide(condition)) is not None:
        return then() if decided else otherwise()
    site, since, sides = builder().site, heap.now(), []
    for holds, block, other in ((True, then, otherwise), (False, otherwise, then)):
        scope = builder().new_scope(is_case=is_case)
        with builder().inside(scope):
            symbols.assume(condition, holds)
        try:
            sides.append(run_apart(scope, block, since))
        except Raised:
            symbols.assume(condition, not holds)
            return other()
    builder().site = site
    return _merge(condition, sides, since)


def _merge(condition: Sym, sides: Sequence[Outcome], since: int) -> Sequence[Any]:
    cells = list(dict.fromkeys(cell for side in sides for cell in side.written))
    rows = [[*side.results, *side.holding(cells, since)] for side in sides]
    forms = forms_of(Joiner(since, condition), rows, cells)
    for side, row in zip(sides, rows, strict=True):
        with builder().inside(side.scope):
            side.scope.outputs = packed(forms, row)
    bodies = {"then_branch": sides[0].scope, "else_branch": sides[1].scope}
    merged = results_of("If", [scalar(condition).value], forms, **bodies)
    count = len(sides[0].results)
    for cell, content in zip(cells, merged[count:], strict=True):
        cell.set(content)
    return merged[:count]


def in_cases(block: Block) -> Sequence[Any]:
    """Runs a block, once for each outcome of any condition that its structure depends on.

    The builder emits each operation once, so what comes before the split is shared by the cases.
    """
    try:
        with heap.undone_on_error():
            return block()
    except NeedsCase as error:
        needed, condition = error, error.condition
        # Split as far out as the condition is known, so that what follows is inside each case.
        inner = builder().scopes[condition.scope.depth + 1 :] if condition is not None else []
        if not all(scope.is_case for scope in inner):
            raise
    builder().cases += 1
    if condition is None or not condition.scope.is_open or symbols.decide(condition) is not None:
        raise _at(needed, f"{needed}, and it depends on the data")
    if builder().cases >= MAX_CASES:
        raise _at(needed, f"{needed}, and the range has more than {MAX_CASES} cases of it")
    builder().site = needed.site
    return branch(condition, block, block, is_case=True)


def _at(origin: NeedsCase, why: str) -> CannotLift:
    error = CannotLift(why)
    error.site = origin.site
    return error
