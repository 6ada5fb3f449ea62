"""Loops: unrolled where the spec decides their course, and an ONNX Loop where it does not."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from modelkiln.export.lifter import branches, heap
from modelkiln.export.lifter.branches import Outcome, forms_of, packed, results_of
from modelkiln.export.lifter.forms import Form, Joiner, NumberForm, freeze
from modelkiln.export.lifter.heap import Cell
from modelkiln.tensors import symbols
from modelkiln.tensors.builder import builder
from modelkiln.tensors.errors import CannotLift, NeedsCase, NoRule, Raised
from modelkiln.tensors.symbols import Number, Sym
from modelkiln.tensors.tensor import scalar

Body = Callable[[Number, Sequence[Any]], Sequence[Any]]
"""Takes the iteration and the carried values; gives whether to go on, and the new values."""

PREFER_LOOP_PAST_NODES = 10_000
"""Once unrolling has made so many nodes, the rest of the loop becomes a Loop if it can."""
MAX_ITERATIONS = 100_000
"""A loop that can only be unrolled is refused past this."""
MAX_GUARDED_ITERATIONS = 64
"""The same for a loop that the data can end, each of whose iterations is unrolled under an If."""
_ENDLESS = 2**62
_MOST_PASSES = 8


def loop(trips: Number, going: Number, carried: Sequence[Any], body: Body) -> Sequence[Any]:
    trips, site = symbols.simplest(trips), builder().site
    iteration, first_node, tried_loop = 0, builder().count, False
    while (more := symbols.decide(symbols.both(going, iteration < trips))) is not False:
        is_long = (
            builder().count - first_node > PREFER_LOOP_PAST_NODES or iteration >= MAX_ITERATIONS
        )
        # A loop over a dynamic size is one Loop, not its sure iterations and then a Loop.
        if more is None or ((is_long or isinstance(trips, Sym)) and not tried_loop):
            builder().site, tried_loop = site, True
            try:
                with heap.undone_on_error():
                    return _as_loop(iteration, trips, going, carried, body)
            except (CannotLift, NeedsCase) as error:
                if isinstance(error, NoRule):
                    raise
                if more is None:
                    return _without_loop(error, iteration, trips, going, carried, body)
        if iteration >= MAX_ITERATIONS:
            raise CannotLift(
                f"the loop can only be unrolled, and has over {MAX_ITERATIONS:,} iterations"
            )
        going, *carried = body(iteration, carried)
        iteration += 1
    return carried


def _without_loop(
    error: Exception,
    iteration: int,
    trips: Number,
    going: Number,
    carried: Sequence[Any],
    body: Body,
) -> Sequence[Any]:
    """For a body that must know its iteration, or whose values change their kind."""
    more = symbols.both(going, iteration < trips)
    if more.dimensions is not None:
        raise NeedsCase(more, "the number of iterations of this loop must be known in advance")
    if (most := symbols.extremes(trips)[1]) - iteration > MAX_GUARDED_ITERATIONS:
        raise error
    for number in range(iteration, int(most)):
        going, *carried = branches.branch(
            symbols.both(going, number < trips),
            lambda number=number, carried=carried: body(number, carried),  # type: ignore[misc]
            lambda carried=carried: [False, *carried],  # type: ignore[misc]
        )
    return carried


def _as_loop(
    first: int, trips: Number, going: Number, carried: Sequence[Any], body: Body
) -> Sequence[Any]:
    """Runs the body on ever wider forms, until those that go in cover those that come out."""
    site, since = builder().site, heap.now()
    joiner, start = Joiner(since), [freeze(value, since) for value in carried]
    before: dict[Cell, Any] = {}
    outcomes: list[Outcome] = []
    forms = forms_of(joiner, [start], [])

    def row(outcome: Outcome) -> list[Any]:
        return [*outcome.results[1:], *(outcome.written.get(c, old) for c, old in before.items())]

    for _ in range(_MOST_PASSES):
        try:
            outcomes.append(_one_pass(forms, list(before), since, first, trips, body))
        except Raised as raised:
            raise CannotLift(f"the loop's body raises ({raised})") from raised
        builder().site = site
        before |= {c: freeze(c.content, since) for c in outcomes[-1].written if c not in before}
        rows = [[*start, *before.values()], *map(row, outcomes)]
        narrower, forms = forms, forms_of(joiner, rows, list(before))
        if forms == narrower:
            break
    else:
        raise CannotLift("the values that the loop carries keep changing their type or structure")
    if why := next((why for form in forms for why in form.mismatches()), None):
        raise CannotLift(f"from one iteration of the loop to the next, {why}")

    last = outcomes[-1]
    with builder().inside(last.scope):
        last.scope.outputs = [*NumberForm(bool).pack(last.results[0]), *packed(forms, rows[-1])]
    endless = not isinstance(trips, Sym) and trips > _ENDLESS
    count = None if endless else scalar(symbols.maximum(trips - first, 0)).value
    inputs = [count, scalar(going).value, *packed(forms, rows[0])]
    results = results_of("Loop", inputs, forms, body=last.scope)
    for cell, content in zip(before, results[len(start) :], strict=True):
        cell.set(content)
    return results[: len(start)]


def _one_pass(
    forms: Sequence[Form], cells: Sequence[Cell], since: int, first: int, trips: Number, body: Body
) -> Outcome:
    scope = builder().new_scope()
    most = symbols.extremes(trips)[1]
    bounds = (0, math.inf if most > _ENDLESS else most - first - 1)
    with builder().inside(scope):
        iteration = (
            symbols.make("item", int, builder().carried(torch.int64, 0), bounds=bounds) + first
        )
        builder().carried(torch.bool, 0)
        values = [form.unpack(builder().carried) for form in forms]
    count = len(values) - len(cells)

    def block() -> Sequence[Any]:
        for cell, content in zip(cells, values[count:], strict=True):
            cell.set(content)
        return body(iteration, values[:count])

    return branches.run_apart(scope, block, since)
