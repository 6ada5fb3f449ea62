"""Arithmetic on intervals, with IEEE's rules for infinities. Nothing here overflows or wraps."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from modelkiln.graph.bounds.interval import EMPTY, NAN, ZERO, Interval, hull


def add(a: Interval, b: Interval) -> Interval:
    finite = Interval(a.low + b.low, a.high + b.high) if a.has_finite and b.has_finite else EMPTY
    return hull(finite, *_of_infinities(np.add, a, b))


def multiply(a: Interval, b: Interval) -> Interval:
    finite = EMPTY
    if a.has_finite and b.has_finite:
        corners = [x * y if x and y else 0 for x in (a.low, a.high) for y in (b.low, b.high)]
        finite = Interval(min(corners), max(corners))
    return hull(finite, *_of_infinities(np.multiply, a, b))


def divide(a: Interval, b: Interval) -> Interval:
    """Divides floats. A zero may have either sign, and so may the infinity that it gives."""
    parts = [_by_positive(a, b), -_by_positive(a, -b), *_of_infinities(np.divide, a, b)]
    if 0 in b:
        nonzero = a.least < 0 or a.most > 0
        parts.append(Interval(math.inf, -math.inf, nonzero, nonzero, nan=0 in a))
    return hull(*parts)


def _by_positive(a: Interval, b: Interval) -> Interval:
    if not a.has_finite or b.high <= 0:
        return EMPTY

    def quotient(x: float, is_small: bool) -> float:
        if not x or math.isinf(x):
            return x
        return x / b.high if is_small else x / b.low if b.low > 0 else x * math.inf

    return Interval(quotient(a.low, a.low > 0), quotient(a.high, a.high < 0))


def absolute(a: Interval) -> Interval:
    low, high = (max(a.low, -a.high, 0), a.magnitude) if a.has_finite else (a.low, a.high)
    return Interval(low, high, pos_inf=a.may_be_infinite, nan=a.nan)


def square(a: Interval) -> Interval:
    return multiply(absolute(a), absolute(a))


def maximum(a: Interval, b: Interval) -> Interval:
    """The greater of two. Against NaN, some runtimes give NaN and some the other operand."""
    floor = max(a.least, b.least)
    finite = hull(a.finite, b.finite).between(floor, math.inf)
    rest = Interval(math.inf, -math.inf, a.neg_inf and b.neg_inf, a.pos_inf or b.pos_inf)
    return hull(finite, rest, *([NAN, b] if a.nan else []), *([NAN, a] if b.nan else []))


def minimum(a: Interval, b: Interval) -> Interval:
    return -maximum(-a, -b)


def total(terms: Interval, count: Interval, eps: float) -> Interval:
    """Adds up `count` terms in any order. Each addition may be off by `eps` of its result."""
    finite = multiply(terms.finite, count).widened(rounding_of_a_sum(count.high, eps))
    nan = terms.nan or (terms.neg_inf and terms.pos_inf)
    rest = Interval(math.inf, -math.inf, terms.neg_inf, terms.pos_inf, nan)
    return hull(finite, rest, ZERO if 0 in count else EMPTY)


def rounding_of_a_sum(count: float, eps: float) -> float:
    """The most that a sum is off, as a share of the sum of its terms' magnitudes."""
    return min((count + 2) * eps, 1)


def _of_infinities(operation: np.ufunc, a: Interval, b: Interval) -> list[Interval]:
    """The results where an operand is not finite. Only the other's sign matters there."""
    if a.is_finite and b.is_finite:
        return []
    pairs = [(x, y) for x in _kinds(a) for y in _kinds(b) if not math.isfinite(x + y)]
    with np.errstate(all="ignore"):
        return [Interval.point(float(operation(x, y))) for x, y in pairs]


def _kinds(a: Interval) -> Iterator[float]:
    present = (a.neg_inf, a.low < 0, 0 in a, a.high > 0, a.pos_inf, a.nan)
    kinds = (-math.inf, -1.0, 0.0, 1.0, math.inf, math.nan)
    return (kind for kind, is_present in zip(kinds, present, strict=True) if is_present)
