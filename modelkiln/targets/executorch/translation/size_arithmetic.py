"""Operators on sizes, which stay formulas so that torch can plan the tensors that they shape."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import reduce
from typing import Any

import numpy as np
import torch

from modelkiln.graph.feeds import Array
from modelkiln.targets.executorch.translation.call import Call
from modelkiln.targets.executorch.translation.ranges import (
    bounds_of,
    ceil_divided,
    holds,
    is_below,
    least,
    most,
)
from modelkiln.targets.executorch.translation.values import (
    Constant,
    Size,
    Symbolic,
    each,
    is_fixed,
    objects,
    read_size,
    symbolic,
)

MOST_ELEMENTS = 32
_LONGEST_FORMULA = 60
_FINEST = 1024
"""A size times a multiple of one over this is exact in floating point."""
_HOLDS_SIZES = (torch.int64, torch.int32, torch.float32, torch.float64)


def _truncated(a: Size, b: Size) -> Size:
    if holds(b > 0):
        return most(a, 0) // b - most(-a, 0) // b
    sign = 1 - 2 * is_below(b, 0)
    return (most(a, 0) // most(b, -b) - most(-a, 0) // most(b, -b)) * sign


def _differ(a: Size, b: Size) -> Size:
    return 1 if holds(a != b) else is_below(a, b) + is_below(b, a)


def _chosen(condition: Size, a: Size, b: Size) -> Size:
    """A long formula is read back as a new size: choices within choices would never simplify."""
    if is_fixed(condition):
        return a if condition else b
    if len(str(chosen := b + condition * (a - b))) <= _LONGEST_FORMULA:
        return chosen
    ends = (*bounds_of(a), *bounds_of(b))
    return read_size(torch.scalar_tensor(chosen, dtype=torch.int64), min(ends), max(ends))


_ELEMENTWISE: dict[str, Callable[..., Size]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Neg": operator.neg,
    "Abs": lambda a: most(a, -a),
    "Min": lambda *sizes: reduce(least, sizes),
    "Max": lambda *sizes: reduce(most, sizes),
}
_COMPARISONS: dict[str, Callable[..., Size]] = {
    "Less": is_below,
    "Greater": lambda a, b: is_below(b, a),
    "LessOrEqual": lambda a, b: 1 - is_below(b, a),
    "GreaterOrEqual": lambda a, b: 1 - is_below(a, b),
    "Equal": lambda a, b: 1 - _differ(a, b),
    "Not": lambda a: 1 - a,
    "And": least,
    "Or": most,
    "Xor": _differ,
}
_ROUNDINGS: dict[str, Callable[..., Size]] = {"Floor": operator.floordiv, "Ceil": ceil_divided}
_REDUCTIONS = {"ReduceProd": operator.mul, "ReduceSum": operator.add}
_REDUCTIONS |= {"ReduceMax": most, "ReduceMin": least}
_MOVES = ("Identity", "Reshape", "Squeeze", "Unsqueeze", "Expand", "Gather", "Slice")
OPERATORS = {*_ELEMENTWISE, *_COMPARISONS, *_ROUNDINGS, *_REDUCTIONS, *_MOVES}
OPERATORS |= {"Concat", "Cast", "Mul", "Div", "Mod", "Where", "Clip"}


def computed(call: Call, given: Sequence[Any]) -> Constant | Symbolic | None:
    """None leaves the node to its rule for tensors. `given` are the node's inputs."""
    op, exact = call.op, [_exact(value) for value in given if value is not None]
    if op not in OPERATORS or None in exact:
        return None
    values = [value for value in exact if value]
    first = values[0]
    if op in _MOVES:
        if not all(isinstance(value, Constant | None) for value in given[1:]):
            return None
        moved = _moved(call, first.array, [value and value.array for value in given[1:]])
        return None if moved is None else symbolic(moved, first.dtype, first.per)
    if op in _ROUNDINGS:
        return symbolic(each(lambda a: _ROUNDINGS[op](a, first.per), first.array), first.dtype)
    if op == "Cast":
        return _cast(first, call.type("to"))
    if any(value.per.bit_count() != 1 or value.per > _FINEST for value in values):
        return None  # it has been rounded, and only its whole part is sure
    if op in ("Mul", "Div", "Mod"):
        return _product(call, *values)
    per = max(value.per for value in values)
    arrays = [each(operator.mul, value.array, objects(per // value.per)) for value in values]
    if op in _COMPARISONS:
        return symbolic(each(_COMPARISONS[op], *arrays), torch.bool)
    if op == "Where":
        chosen = each(_chosen, first.array, *arrays[1:])
        return symbolic(chosen, values[1].dtype, per)
    result = _combined(call, arrays, per)
    return None if result is None else symbolic(result, first.dtype, per)


def _exact(value: Any) -> Symbolic | None:
    if not isinstance(value, Constant):
        return value if isinstance(value, Symbolic) else None
    if value.array.size > MOST_ELEMENTS or not np.isfinite(value.array).all():
        return None
    if not value.dtype.is_floating_point:
        return Symbolic(each(int, value.array), value.dtype)
    per = max((Fraction(float(item)).denominator for item in value.array.flat), default=1)
    if per > _FINEST:
        return None
    return Symbolic(each(lambda item: int(float(item) * per), value.array), value.dtype, per)


def _moved(call: Call, array: Array, operands: list[Any]) -> Any:
    op, operands = call.op, [*operands, None, None, None, None]
    first = operands[0]
    if op == "Identity":
        return array
    if op == "Reshape":
        return array.reshape(first) if first.all() else None
    if op == "Squeeze":
        return np.squeeze(array, None if first is None else tuple(first))
    if op == "Unsqueeze":
        return np.expand_dims(array, tuple(first.reshape(-1)))
    if op == "Expand":
        shape = np.broadcast_shapes(array.shape, tuple(first))
        return np.broadcast_to(array, shape) if math.prod(shape) <= MOST_ELEMENTS else None
    if op == "Gather":
        return np.take(array, first, call.attribute("axis"))
    if array.ndim != 1:
        return None
    return array[first[0] : operands[1][0] : 1 if operands[3] is None else operands[3][0]]


def _cast(value: Symbolic, dtype: torch.dtype) -> Constant | Symbolic | None:
    if dtype == torch.bool:
        return symbolic(each(lambda a: _differ(a, 0), value.array), dtype)
    if dtype not in _HOLDS_SIZES:
        return None
    if dtype.is_floating_point or value.per == 1:
        return symbolic(value.array, dtype, value.per)
    return symbolic(each(lambda a: _truncated(a, value.per), value.array), dtype)


def _product(call: Call, a: Symbolic, b: Symbolic) -> Constant | Symbolic | None:
    op = call.op
    if op == "Mul":
        return symbolic(each(operator.mul, a.array, b.array), a.dtype, a.per * b.per)
    if a.dtype.is_floating_point:
        if op == "Mod" or b.array.size != 1 or not is_fixed(by := b.array.item()) or by <= 0:
            return None
        return symbolic(each(lambda x, _: x * b.per, a.array, b.array), a.dtype, a.per * by)
    if op == "Div":
        return symbolic(each(_truncated, a.array, b.array), a.dtype)
    divided = _truncated if call.attribute("fmod") else operator.floordiv

    def remainder(x: Size, y: Size) -> Size:  # the runtime's own has the sign that C gives it
        return x % y if holds(x >= 0) and holds(y > 0) else x - divided(x, y) * y

    return symbolic(each(remainder, a.array, b.array), a.dtype)


def _combined(call: Call, arrays: list[Array], per: int) -> Any:
    op = call.op
    if op == "Concat":
        return np.concatenate(arrays, call.attribute("axis"))
    if op == "Clip":
        raised = each(most, *arrays[:2]) if call.has(1) else arrays[0]
        return each(least, raised, arrays[-1]) if call.has(2) else raised
    if op in _ELEMENTWISE:
        return each(_ELEMENTWISE[op], *arrays)
    if per != 1 or arrays[0].ndim != 1 or call.attribute("noop_with_empty_axes"):
        return None
    total = reduce(_REDUCTIONS[op], arrays[0].flat)
    return [total] if call.attribute("keepdims") else total
