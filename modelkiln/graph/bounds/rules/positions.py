"""Sizes, and positions along an axis."""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from modelkiln.graph.bounds import algebra
from modelkiln.graph.bounds.extents import ANY_SIZE
from modelkiln.graph.bounds.interval import EMPTY, Interval, hull
from modelkiln.graph.bounds.rules.call import Call, rule
from modelkiln.graph.inference import small_constant

_DEEPEST = 8


def position_in(size: Interval) -> Interval:
    return Interval(0, max(size.high - 1, 0))


@rule("Shape")
def _shape(call: Call) -> Interval:
    sizes = entries(call, call.node.outputs[0])
    return ANY_SIZE if sizes is None else hull(*sizes)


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


def entries(call: Call, value: ir.Value, depth: int = 0) -> list[Interval] | None:
    """Bounds each entry of a short vector, such as a shape. None for any other tensor."""
    if (array := small_constant(value)) is not None:
        is_numeric = array.ndim == 1 and array.dtype.kind in "iuf"
        return list(map(Interval.point, array.tolist())) if is_numeric else None
    node = value.producer()
    if node is None or node.domain or depth > _DEEPEST or not node.inputs or not node.inputs[0]:
        return None
    source, extents = node.inputs[0], call.analysis.extents
    if node.op_type == "Shape" and (rank := extents.rank(source)) is not None:
        start, end = node.attributes.get_int("start", 0), node.attributes.get_int("end")
        return [extents.size(source, axis) for axis in range(rank)[start:end]]
    if node.op_type not in ("Identity", "Gather", "Slice"):
        return None
    whole = entries(call, source, depth + 1)
    if whole is None or node.op_type == "Identity":
        return whole
    given = [small_constant(operand) for operand in node.inputs[1:] if operand is not None]
    numbers = [np.ravel(array).tolist() for array in given if array is not None]
    if not given or len(numbers) < len(node.inputs) - 1:
        return None
    if node.op_type == "Gather":
        is_vector = not depth or all(array is not None and array.ndim == 1 for array in given)
        is_valid = all(-len(whole) <= index < len(whole) for index in numbers[0])
        return [whole[index] for index in numbers[0]] if is_vector and is_valid else None
    is_forward = all(len(each) == 1 for each in numbers) and numbers[3:] in ([], [[1]])
    return whole[numbers[0][0] : numbers[1][0]] if is_forward else None
