"""Orders that QNN loses: it compares integers as float32, and leaves ties in any order."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from modelkiln.graph.inference import constant
from modelkiln.numerics.sums import EXACT_IN_FLOATS
from modelkiln.repairs.lifted import attribute
from modelkiln.repairs.rule import Context, Emitter, RepairDeclined
from modelkiln.targets.dlc.probe import used
from modelkiln.targets.dlc.repairs.fixed import (
    INT32,
    INT64,
    ValueRule,
    given,
    in_three,
    is_float,
    is_rounded,
    part,
    reshaped,
    shape,
)
from modelkiln.targets.width import MOST

_DROPPED = 256
"""Without this factor, an int32 is within what a float32 holds."""


class StableSort(ValueRule):
    """After a first sort, each run of equal elements is sorted by what tells them apart.

    That is their places, digit by digit, so that a run's number and a digit fit a float32 together.
    Large integers are first sorted without their last bits, which then come before the places.
    torch promises no order of ties for the first few of many, so such a step is left as it is.
    """

    code = "stable-sort"
    summary = "A sort now sorts its ties again by position, so that they keep their order."
    order = 2260
    fault = "QNN leaves the ties of a sort in any order, and sorts integers as float32."
    operators = ("TopK",)

    def is_refused(self, node: ir.Node, context: Context) -> bool:
        x, count = given(node), constant(given(node, 1))
        if count is None:
            return False
        is_whole = count.item() == shape(x)[attribute(node, "axis", -1)] > 1
        return is_rounded(x, context.bounds) or (is_whole and node.outputs[1] in used(node))

    def rewrite(self, node: ir.Node, g: Emitter) -> list[ir.Value]:
        x, sizes, largest = given(node), shape(node.outputs[0]), attribute(node, "largest", 1)
        axis, is_split = attribute(node, "axis", -1) % len(sizes), is_rounded(x, g.context.bounds)
        first = three = in_three(g, x if is_float(x) else g.cast(x, INT32), axis)
        count, digits = shape(three)[1], []
        if 2 * count > EXACT_IN_FLOATS:
            raise RepairDeclined(
                f"It sorts {count:,} elements, and float32 keys can tell only 8,388,608 apart."
            )
        base = EXACT_IN_FLOATS // count
        if is_split:
            first = g.Div(g.Max(three, -MOST), _DROPPED)  # the least int32 has no magnitude
            rest = g.Sub(three, g.Mul(first, _DROPPED))
            rest = g.Sub(_DROPPED, rest) if largest else g.Add(rest, _DROPPED)
            digits += [g.Mod(g.Div(rest, unit), base) for unit in _units(2 * _DROPPED + 1, base)]
        keys, order = g.multi("TopK", 2, first, [count], axis=1, largest=largest)
        order = g.cast(order, INT32)

        def refined(digit: ir.Value) -> list[ir.Value]:
            key = g.Add(g.Mul(_run_numbers(g, keys), base), digit)
            ordered, among = g.multi("TopK", 2, key, [count], axis=1, largest=0)
            return [ordered, g.GatherElements(order, among, axis=1)]

        for digit in digits:
            keys, order = refined(g.GatherElements(digit, order, axis=1))
        for unit in _units(count, base):
            table = g.const(np.arange(count) // unit % base, INT32)
            keys, order = refined(order if count <= base else g.Gather(table, order))
        order = part(g, order, 1, 0, sizes[axis])
        values = g.cast(reshaped(g, g.GatherElements(three, order, axis=1), sizes), g.dtype(x))
        return [values, g.cast(reshaped(g, order, sizes), INT64)]


def _units(count: int, base: int) -> Iterator[int]:
    """The worth of each digit of the numbers below `count`, from the first digit."""
    if count > base:
        yield from (unit * base for unit in _units(-(-count // base), base))
    yield 1


def _run_numbers(g: Emitter, ordered: ir.Value) -> ir.Value:
    count = shape(ordered)[1]
    before = g.Concat(part(g, ordered, 1, 0, 1), part(g, ordered, 1, 0, count - 1), axis=1)
    return g.CumSum(g.cast(g.Not(g.Equal(ordered, before)), INT32), 1)


class IntegerPosition(ValueRule):
    """The place of an extreme = the place of the first element that equals it."""

    code = "integer-position"
    summary = (
        "An argmax or an argmin of large integers became a search for the first element that "
        "equals the extreme."
    )
    order = 2270
    fault = "QNN compares integers as float32 in an argmax or an argmin."
    operators = ("ArgMax", "ArgMin")

    def is_refused(self, node: ir.Node, context: Context) -> bool:
        return is_rounded(given(node), context.bounds)

    def rewrite(self, node: ir.Node, g: Emitter) -> ir.Value:
        x, axis = g.cast(given(node), INT32), attribute(node, "axis", 0)
        is_extreme = g.Equal(x, g.op(f"Reduce{node.op_type[3:]}", x, [axis]))
        options = {name: attribute(node, name) for name in ("keepdims", "select_last_index")}
        return g.ArgMax(g.cast(is_extreme, ir.DataType.FLOAT), axis=axis, **options)
