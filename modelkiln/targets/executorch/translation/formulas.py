"""Keeps sizes as torch's formulas, so that it can plan the tensors that they shape."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

import numpy as np
import torch

from modelkiln.graph import size_arithmetic
from modelkiln.graph.feeds import Array
from modelkiln.graph.size_arithmetic import MOVES, each, elementwise, evaluate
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
    is_fixed,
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


_ARITHMETIC = elementwise({
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Abs": lambda a: most(a, -a),
    "Min": least,
    "Max": most,
    "Less": is_below,
    "LessOrEqual": lambda a, b: 1 - is_below(b, a),
    "Equal": lambda a, b: 1 - _differ(a, b),
    "Not": lambda a: 1 - a,
    "And": least,
    "Or": most,
    "Xor": _differ,
    "Where": _chosen,
})  # fmt: skip
_ROUNDINGS: dict[str, Callable[..., Size]] = {"Floor": operator.floordiv, "Ceil": ceil_divided}
OPERATORS = {*size_arithmetic.OPERATORS, *_ARITHMETIC, *_ROUNDINGS, "Cast", "Div", "Mod"}


def computed(call: Call, given: Sequence[Any]) -> Constant | Symbolic | None:
    """None leaves the node to its rule for tensors. `given` are the node's inputs."""
    op, exact = call.op, [None if value is None else _exact(value) for value in given]
    values = [value for value in exact if value]
    if op not in OPERATORS or len(values) < sum(value is not None for value in given):
        return None
    first, per = values[0], max(value.per for value in values)
    if op in _ROUNDINGS:
        return symbolic(each(lambda a: _ROUNDINGS[op](a, per), first.array), first.dtype)
    if op == "Cast":
        return _cast(first, call.type("to"))
    if op not in MOVES and any(v.per.bit_count() != 1 or v.per > _FINEST for v in values):
        return None  # it has been rounded, and only its whole part is sure
    if op in ("Mul", "Div", "Mod"):
        return _product(call, *values)
    if op.startswith("Reduce") and (per != 1 or first.array.ndim != 1):
        return None  # a table's formulas would take more steps than its reduction does
    result = evaluate(call, [_over(per, v) if v else None for v in exact], _ARITHMETIC)
    if result is None or (op == "Expand" and result.size > MOST_ELEMENTS):
        return None
    if op.startswith(("Less", "Greater", "Equal")):
        return symbolic(result, torch.bool)
    return symbolic(result, values[op == "Where"].dtype, per)


def _over(per: int, value: Symbolic) -> Array:
    """The numerators over a common denominator. Positions and conditions stay as they are."""
    if value.per == per or not value.dtype.is_floating_point:
        return value.array
    return each(lambda a: a * (per // value.per), value.array)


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
