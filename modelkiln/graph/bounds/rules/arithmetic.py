"""Elementwise arithmetic, and changes of type."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import reduce

import numpy as np
import onnx_ir as ir

from modelkiln.graph.bounds import algebra, dtypes
from modelkiln.graph.bounds.interval import ANYTHING, EMPTY, NAN, ZERO, Interval, hull
from modelkiln.graph.bounds.rules.call import Call, rule

_HIGHEST_PLAIN_POWER = 4
"""A higher power, or one that varies, overflows as an exponential does."""


@rule("Add")
def _add(call: Call) -> Interval:
    return algebra.add(*call.operands)


@rule("Sum", "Mean")
def _sum(call: Call) -> Interval:
    operands = call.operands
    share = algebra.rounding_of_a_sum(len(operands), call.eps)
    total = reduce(algebra.add, (operand.widened(share) for operand in operands))
    if call.op == "Sum":
        return total
    return algebra.divide(total, Interval.point(len(operands)))


@rule("Sub")
def _subtract(call: Call) -> Interval:
    peak = call.maker(1, "ReduceMax")
    if peak and peak.inputs[0] is call.input(0) and peak.attributes.get_int("keepdims") != 0:
        found = algebra.add(call[0], -call[0])  # the shift before a softmax's exponential
        return found if call[0].nan else replace(found.between(-math.inf, 0), pos_inf=False)
    return algebra.add(call[0], -call[1])


@rule("Mul")
def _multiply(call: Call) -> Interval:
    if call.input(0) is call.input(1):
        return algebra.square(call[0])
    return algebra.multiply(*call.operands)


@rule("Div", is_loose=True)
def _divide(call: Call) -> Interval:
    a, b = call.operands
    if not call.is_whole:
        return algebra.divide(a, b)
    # A division of integers by zero has no result.
    divisors = [b.between(1, math.inf), b.between(-math.inf, -1)]
    ends = [end for part in divisors if part.has_finite for end in (part.low, part.high)]
    if not ends or not a.has_finite:
        return dtypes.of_type(call.dtype)
    return hull(*(Interval.point(_truncated(x, y)) for x in (a.low, a.high) for y in ends))


def _truncated(x: float, y: float) -> float:
    return (math.inf if math.isinf(x) else abs(x) // abs(y)) * (1 if (x < 0) == (y < 0) else -1)


@rule("Reciprocal", is_loose=True)
def _reciprocal(call: Call) -> Interval:
    return algebra.divide(Interval(1, 1), call[0])


@rule("Mod")
def _remainder(call: Call) -> Interval:
    a, b = call.operands
    most = math.inf if b.may_be_infinite else max(b.magnitude - call.is_whole, 0)
    signs = a if call.attribute("fmod") else b
    found = Interval(-most if signs.least < 0 else 0, most if signs.most > 0 else 0)
    if call.attribute("fmod") or (a.low >= 0 and b.low >= 0):
        found = found.between(min(a.low, 0), max(a.high, 0))
    has_nan = not call.is_whole and (not a.is_finite or b.nan or 0 in b)
    return replace(found, neg_inf=b.neg_inf, pos_inf=b.pos_inf, nan=has_nan)


@rule("Pow", is_loose=True)
def _power(call: Call) -> Interval:
    base, exponent = call.operands
    if not (base.has_finite and exponent.has_finite and exponent.is_finite):
        return ANYTHING
    is_fixed = exponent.low == exponent.high
    if call.is_whole and not (is_fixed and exponent.low in range(64)):
        is_small = base.low >= 1 and exponent.is_within(0, 63)
        return Interval(1, base.high ** math.ceil(exponent.high)) if is_small else ANYTHING
    is_integer = is_fixed and exponent.low == int(exponent.low)
    if is_integer and exponent.low % 2 == 0:
        base = algebra.absolute(base)
    above = replace(base.between(0, math.inf), neg_inf=False)
    below = replace(-base, neg_inf=False).between(0, math.inf)
    parts = [_positive_power(call, above, exponent)]
    if base.least < 0:
        mirrored = _positive_power(call, below, exponent)
        parts += [-mirrored] if is_integer else [NAN] if is_fixed else [NAN, mirrored, -mirrored]
        parts += [mirrored] if base.neg_inf and not is_integer else []
    found = hull(*parts, NAN if base.nan else EMPTY, Interval(1, 1) if 0 in exponent else EMPTY)
    if 0 in base and exponent.low < 0 and not (is_integer and exponent.low % 2 == 0):
        found = replace(found, neg_inf=True)  # of a negative zero
    if not call.is_whole and (not is_fixed or exponent.magnitude > _HIGHEST_PLAIN_POWER):
        largest = dtypes.float_format(call.dtype).largest
        below_all, above_all = found.low < -largest, found.high > largest
        found = replace(
            found, neg_inf=found.neg_inf or below_all, pos_inf=found.pos_inf or above_all
        )
    return found


def _positive_power(call: Call, base: Interval, exponent: Interval) -> Interval:
    if call.is_whole:
        power = int(exponent.low)
        return Interval(base.low**power, base.high**power) if base.has_finite else EMPTY
    ends = [abs(base.low), abs(base.high)] if base.has_finite else []
    ends += [math.inf] if base.pos_inf else []
    if not ends:
        return EMPTY
    with np.errstate(all="ignore"):
        corners = np.power.outer(
            np.array(ends, float), np.array([exponent.low, exponent.high], float)
        )
    is_infinite = (0 in base and exponent.low < 0) or (base.pos_inf and exponent.high > 0)
    low = min(float(corners.min()), dtypes.float_format(call.dtype).largest)
    return Interval(low, float(corners.max()), pos_inf=is_infinite).widened(call.slack)


@rule("Neg")
def _negate(call: Call) -> Interval:
    return -call[0]


@rule("Abs")
def _absolute(call: Call) -> Interval:
    return algebra.absolute(call[0])


@rule("Max", "Min")
def _extreme(call: Call) -> Interval:
    return reduce(algebra.maximum if call.op == "Max" else algebra.minimum, call.operands)


@rule("Relu")
def _relu(call: Call) -> Interval:
    return algebra.maximum(call[0], ZERO)


@rule("Clip")
def _clip(call: Call) -> Interval:
    found = call[0]
    for position, name, pick in ((1, "min", algebra.maximum), (2, "max", algebra.minimum)):
        if call.has(position) or name in call.node.attributes:
            found = pick(found, call.optional(position, Interval.point(call.attribute(name, 0))))
        elif found.neg_inf if name == "min" else found.pos_inf:
            # A limit that is left out is the type's last finite number.
            end = Interval.point(dtypes.float_format(call.dtype).largest)
            found = hull(found, -end if name == "min" else end)
    return found


@rule("LeakyRelu", "PRelu")
def _leaky_relu(call: Call) -> Interval:
    x, slope = call[0], call.optional(1, Interval.point(call.attribute("alpha", 0.01)))
    sloped = algebra.multiply(replace(x.between(-math.inf, 0), pos_inf=False), slope)
    return hull(replace(x.between(0, math.inf), neg_inf=False), sloped.widened(call.eps))


@rule("ThresholdedRelu")
def _thresholded_relu(call: Call) -> Interval:
    return hull(replace(call[0].between(call.attribute("alpha"), math.inf), neg_inf=False), ZERO)


@rule("Cast", "CastLike")
def _cast(call: Call) -> Interval:
    x = call[0]
    if call.dtype == ir.DataType.BOOL:
        return Interval(int(0 not in x), int(not x.is_within(0, 0)))
    if call.is_whole and x.has_finite and math.isfinite(x.magnitude):
        return replace(x, low=math.trunc(x.low), high=math.trunc(x.high))
    if call.dtype.is_floating_point() and call.dtype.bitwidth <= 8:  # these saturate, or give NaN
        largest = dtypes.float_format(call.dtype).largest
        return x if x.is_within(-largest, largest) else ANYTHING
    return x


@rule("QuantizeLinear")
def _quantize(call: Call) -> Interval:
    return dtypes.of_type(call.dtype)


@rule("DequantizeLinear")
def _dequantize(call: Call) -> Interval:
    steps = algebra.add(call[0], -call.optional(2, ZERO))
    return algebra.multiply(steps, call[1]).widened(call.eps)
