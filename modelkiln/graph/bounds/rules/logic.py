"""Comparisons, operators on booleans and bits, and the choice that a condition makes."""

from __future__ import annotations

import math
from dataclasses import replace

import onnx_ir as ir

from modelkiln.graph.bounds.interval import ANYTHING, EMPTY, Interval, hull
from modelkiln.graph.bounds.rules.call import Call, rule

_ORDERS = ("Less", "LessOrEqual", "Greater", "GreaterOrEqual")


def _truth(may_fail: bool, may_hold: bool) -> Interval:
    return Interval(int(may_hold and not may_fail), int(may_hold or not may_fail))


@rule(*_ORDERS)
def _order(call: Call) -> Interval:
    a, b = call.operands if "Less" in call.op else call.operands[::-1]
    if call.op.endswith("OrEqual"):
        return _truth(a.most > b.least or a.nan or b.nan, a.least <= b.most)
    return _truth(a.most >= b.least or a.nan or b.nan, a.least < b.most)


@rule("Equal")
def _equal(call: Call) -> Interval:
    a, b = call.operands
    is_one_number = a.least == a.most == b.least == b.most
    are_same = is_one_number or call.input(0) is call.input(1)
    return _truth(not are_same or a.nan or b.nan, a.least <= b.most and b.least <= a.most)


@rule("IsNaN", "IsInf")
def _is_special(call: Call) -> Interval:
    return _truth(True, call[0].nan if call.op == "IsNaN" else call[0].may_be_infinite)


@rule("Not")
def _not(call: Call) -> Interval:
    return _truth(1 in call[0], 0 in call[0])


@rule("And", "Or", "Xor")
def _connective(call: Call) -> Interval:
    a, b = call.operands
    results = {
        {"And": x & y, "Or": x | y, "Xor": x ^ y}[call.op]
        for x in (0, 1)
        for y in (0, 1)
        if x in a and y in b
    }
    return _truth(0 in results, 1 in results)


@rule("BitwiseAnd", "BitwiseOr", "BitwiseXor")
def _bitwise(call: Call) -> Interval:
    both = hull(*call.operands)
    if call.op == "BitwiseAnd" and (masks := [x.high for x in call.operands if x.low >= 0]):
        return Interval(0, max(min(masks), 0))
    if math.isinf(both.high - both.low):
        return ANYTHING if both.has_finite else EMPTY
    span = 1 << int(max(both.high, -both.low - 1)).bit_length()
    return Interval(-span if both.low < 0 else 0, span - 1)


@rule("BitwiseNot")
def _bitwise_not(call: Call) -> Interval:
    ones = -1 if call.dtype.is_signed() else int(call.dtype.max)
    return Interval(ones - call[0].high, ones - call[0].low)


@rule("BitShift")
def _shift(call: Call) -> Interval:
    x, by = call.operands
    if x.low < 0 or not (
        math.isfinite(x.high) and by.has_finite and by.is_within(0, call.dtype.bitwidth - 1)
    ):
        return ANYTHING
    if call.attribute("direction") == "LEFT":
        return Interval(int(x.low) << int(by.low), int(x.high) << int(by.high))
    return Interval(int(x.low) >> int(by.high), int(x.high) >> int(by.low))


@rule("Where")
def _where(call: Call) -> Interval:
    sides = [(position, holds) for position, holds in ((1, True), (2, False)) if holds in call[0]]
    return hull(*(_given(call, call.input(0), holds, call.input(p)) for p, holds in sides))


def _given(call: Call, condition: ir.Value, holds: bool, value: ir.Value) -> Interval:
    """Bounds the elements of `value` at which a condition on that very value holds, or fails."""
    found, test = call.of(value), condition.producer()
    while test and test.op_type == "Not" and test.inputs[0]:
        test, holds = test.inputs[0].producer(), not holds
    if test is None or test.domain or value not in test.inputs:
        return found
    if test.op_type == "IsNaN":
        return found if holds else replace(found, nan=False)
    if test.op_type == "IsInf" and not holds:
        below, above = (test.attributes.get_int(f"detect_{s}", 1) for s in ("negative", "positive"))
        return replace(
            found, neg_inf=found.neg_inf and not below, pos_inf=found.pos_inf and not above
        )
    if test.op_type not in (*_ORDERS, "Equal"):
        return found
    is_first = test.inputs[0] is value
    against = test.inputs[is_first]
    assert against is not None
    other = call.of(against)
    if test.op_type == "Equal":
        return found if holds else _without(found, other, call.is_whole)
    if other.nan and not holds:
        return found
    gap = int(call.is_whole and holds != test.op_type.endswith("OrEqual"))
    found = replace(found, nan=found.nan and not holds)
    if (("Less" in test.op_type) == is_first) == holds:
        found = replace(found, pos_inf=found.pos_inf and other.pos_inf)
        return found.between(-math.inf, other.most - gap)
    found = replace(found, neg_inf=found.neg_inf and other.neg_inf)
    return found.between(other.least + gap, math.inf)


def _without(found: Interval, other: Interval, is_whole: bool) -> Interval:
    """Takes out the one number that `other` holds, where an interval can show that."""
    if other.nan or other.least != other.most:
        return found
    if other.may_be_infinite:
        below, above = found.neg_inf and not other.neg_inf, found.pos_inf and not other.pos_inf
        return replace(found, neg_inf=below, pos_inf=above)
    if not is_whole:
        return found
    return found.between(
        found.low + (found.low == other.low), found.high - (found.high == other.low)
    )
