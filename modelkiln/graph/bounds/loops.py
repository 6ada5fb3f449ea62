"""Bounds the values that a Loop or a Scan carries, over all of its iterations."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Protocol

import onnx_ir as ir

from modelkiln.graph.bounds import algebra, dtypes
from modelkiln.graph.bounds.extents import ANY_SIZE
from modelkiln.graph.bounds.interval import Interval, hull
from modelkiln.graph.graphs import behind_identities

MOST_ITERATIONS = 2**40
_FOLLOWED = 4
"""So many iterations are followed one by one, before a bound that still moves is given up."""
_NARROWINGS = 2


class Scope(Protocol):
    def of(self, value: ir.Value) -> Interval: ...

    def dtype(self, value: ir.Value) -> ir.DataType | None: ...

    def assume(self, loop: ir.Node, inputs: Mapping[ir.Value, Interval]) -> None:
        """Sets the body's inputs, and forgets what was derived from the earlier ones."""


def is_loop(node: ir.Node) -> bool:
    """Whether its body takes one input for each of its own. The Scan of opset 8 does not."""
    if node.domain or node.op_type not in ("Loop", "Scan"):
        return False
    return len(node.inputs) == len(node.attributes["body"].as_graph().inputs)


def carried(loop: ir.Node) -> list[tuple[ir.Value | None, ir.Value, ir.Value]]:
    """Lists each carried value: its first value, the body's input, and the body's output."""
    body = loop.attributes["body"].as_graph()
    if loop.op_type == "Loop":
        return list(zip(loop.inputs[2:], body.inputs[2:], body.outputs[1:], strict=False))
    states = len(loop.inputs) - loop.attributes["num_scan_inputs"].as_int()
    return list(zip(loop.inputs[:states], body.inputs, body.outputs, strict=False))


def solve(loop: ir.Node, scope: Scope) -> None:
    """Ends by assuming bounds for the body's inputs that hold in every iteration."""
    body, states, of = loop.attributes["body"].as_graph(), carried(loop), scope.of
    if loop.op_type == "Loop":
        count = of(loop.inputs[0]).high if loop.inputs[0] else MOST_ITERATIONS
        count = max(min(count, MOST_ITERATIONS), 1)
        fixed = {body.inputs[0]: Interval(0, count - 1), body.inputs[1]: Interval(0, 1)}
    else:
        count = ANY_SIZE.high
        scanned = zip(body.inputs[len(states) :], loop.inputs[len(states) :], strict=True)
        fixed = {inner: of(outer) for inner, outer in scanned if outer is not None}
    first = {inner: of(start) for start, inner, _ in states if start is not None}
    now, iterations = first, 1
    while True:
        scope.assume(loop, fixed | now)
        if count <= iterations <= _FOLLOWED:
            return
        after = {inner: hull(now[inner], of(result)) for _, inner, result in states}
        if after == now:
            break
        iterations += 1
        now = (
            after
            if iterations <= _FOLLOWED
            else {v: _widened(now[v], after[v], scope.dtype(v)) for v in now}
        )
    for _ in range(_NARROWINGS if iterations > _FOLLOWED else 0):
        now = {
            inner: _narrowed(first[inner], inner, result, count, scope)
            for _, inner, result in states
        }
        scope.assume(loop, fixed | now)


def _widened(before: Interval, after: Interval, dtype: ir.DataType | None) -> Interval:
    """Gives up each bound that has moved, but keeps the sign."""
    every = dtypes.of_type(dtype)
    low = after.low if after.low == before.low else 0 if after.low >= 0 else every.low
    high = after.high if after.high == before.high else 0 if after.high <= 0 else every.high
    return replace(after, low=low, high=high)


def _narrowed(
    first: Interval, inner: ir.Value, result: ir.Value, count: float, scope: Scope
) -> Interval:
    """Takes back what widening gave away. A running sum is bounded by the number of its terms."""
    of, dtype = scope.of, scope.dtype(inner)
    found = hull(first, of(result))
    maker = behind_identities(result).producer()
    if not maker or maker.op_type != "Add" or inner not in maker.inputs or dtype is None:
        return found
    step = maker.inputs[maker.inputs[0] is inner]
    if step is None or not (first.is_finite and of(step).is_finite and first.has_finite):
        return found
    # A rounded sum moves by at most twice the term.
    terms = Interval(0, (count - 1) * (2 if dtype.is_floating_point() else 1))
    reach = dtypes.stored(algebra.add(first, algebra.multiply(of(step), terms)), dtype)
    return found.between(reach.low, reach.high)
