"""Sizes, and positions along an axis."""

from __future__ import annotations

import math

import onnx_ir as ir

from modelkiln.graph.bounds import algebra
from modelkiln.graph.bounds.extents import ANY_SIZE
from modelkiln.graph.bounds.interval import EMPTY, Interval, hull
from modelkiln.graph.bounds.rules.call import Call, rule
from modelkiln.graph.call import NodeCall
from modelkiln.graph.inference import Array, small_constant
from modelkiln.graph.size_arithmetic import each, evaluate, objects

_DEEPEST = 8
_PICKING = ("Shape", "Identity", "Gather", "Slice")


def position_in(size: Interval) -> Interval:
    return Interval(0, max(size.high - 1, 0))


@rule("Shape")
def _shape(call: Call) -> Interval:
    sizes = entries(call, call.node.outputs[0])
    return ANY_SIZE if sizes is None else hull(*sizes.flat)


@rule("Size")
def _size(call: Call) -> Interval:
    return call.count(0)


@rule("SequenceLength", "NonMaxSuppression")
def _unknown_count(call: Call) -> Interval:
    return ANY_SIZE if call.op == "SequenceLength" else position_in(_longest(call, 1))


@rule("ArgMax", "ArgMin")
def _position(call: Call) -> Interval:
    return position_in(call.count(0, [call.attribute("axis")]))


@rule("NonZero")
def _non_zero(call: Call) -> Interval:
    return position_in(_longest(call, 0))


def _longest(call: Call, position: int) -> Interval:
    rank = call.rank(position)
    return hull(*(call.count(position, [axis]) for axis in range(rank))) if rank else ANY_SIZE


@rule("Range")
def _range(call: Call) -> Interval:
    start, limit, step = call.operands
    if not call.is_whole:  # some runtimes add the step again and again
        both, stride = hull(start, limit).finite, max(step.low, -step.high)
        steps = 2 * both.magnitude / stride if stride > 0 else math.inf
        found = both.widened(0, both.magnitude * algebra.rounding_of_a_sum(steps, call.eps))
        return found.between(start.low, found.high) if step.low > 0 else found
    rising = Interval(start.low, limit.high - 1) if step.high > 0 else EMPTY
    falling = Interval(limit.low + 1, start.high) if step.low < 0 else EMPTY
    return hull(*(part for part in (rising, falling) if part.has_finite))


def entries(call: Call, value: ir.Value, depth: int = 0) -> Array | None:
    """Bounds each entry of a short vector, such as a shape. None for any other tensor."""
    if (array := small_constant(value)) is not None:
        is_numeric = array.ndim == 1 and array.dtype.kind in "iuf"
        return each(Interval.point, array.astype(object)) if is_numeric else None
    node = value.producer()
    if node is None or node.domain or depth > _DEEPEST or node.op_type not in _PICKING:
        return None
    maker = NodeCall(node)
    if maker.op == "Shape":
        if (rank := call.analysis.rank(maker.input(0))) is None:
            return None
        axes = range(rank)[maker.attribute("start") : maker.attribute("end")]
        return objects([call.analysis.size(maker.input(0), axis) for axis in axes])
    arrays = [entries(call, maker.input(0), depth + 1)]
    arrays += [small_constant(operand) if operand else None for operand in node.inputs[1:]]
    is_known = all(array is not None for at, array in enumerate(arrays) if maker.has(at))
    return evaluate(maker, arrays, {}) if is_known else None
