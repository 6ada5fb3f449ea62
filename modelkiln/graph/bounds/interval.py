"""The set of numbers that a tensor's elements lie in."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Interval:
    """Bounds on the finite elements, and which of the other three kinds may occur.

    An infinite `low` or `high` means that no bound is known, and not that an element may be
    infinite. With no finite element, `low` is above `high`. The bounds of an integer or a boolean
    tensor are Python integers, so they are exact at any size.
    """

    low: float
    high: float
    neg_inf: bool = False
    pos_inf: bool = False
    nan: bool = False

    @classmethod
    def point(cls, number: float) -> Interval:
        """The interval that holds one number, which may be infinite or NaN."""
        if math.isfinite(number):
            return cls(number, number)
        return cls(math.inf, -math.inf, number < 0, number > 0, math.isnan(number))

    @property
    def has_finite(self) -> bool:
        return self.low <= self.high

    @property
    def may_be_infinite(self) -> bool:
        return self.neg_inf or self.pos_inf

    @property
    def is_finite(self) -> bool:
        """Whether every element is finite, bounded or not."""
        return not (self.neg_inf or self.pos_inf or self.nan)

    @property
    def magnitude(self) -> float:
        """The bound on the absolute value of a finite element."""
        return max(-self.low, self.high, 0)

    @property
    def least(self) -> float:
        """The lower bound of all elements but NaN, the infinite ones included."""
        return -math.inf if self.neg_inf else self.low

    @property
    def most(self) -> float:
        return math.inf if self.pos_inf else self.high

    @property
    def finite(self) -> Interval:
        return Interval(self.low, self.high)

    @property
    def ends(self) -> tuple[float, float]:
        """`least` and `most` as a pair. Of an interval that holds no finite number, no bounds."""
        return (self.least, self.most) if self.has_finite else (-math.inf, math.inf)

    def __contains__(self, number: float) -> bool:
        if math.isfinite(number):
            return self.low <= number <= self.high
        return self.nan if math.isnan(number) else self.pos_inf if number > 0 else self.neg_inf

    def __neg__(self) -> Interval:
        return Interval(-self.high, -self.low, self.pos_inf, self.neg_inf, self.nan)

    def is_within(self, low: float, high: float) -> bool:
        """Whether every element is finite, and from `low` to `high`."""
        return self.is_finite and (not self.has_finite or (low <= self.low and self.high <= high))

    def between(self, low: float, high: float) -> Interval:
        """Drops the finite elements that are outside these bounds."""
        low, high = max(self.low, low), min(self.high, high)
        if low > high:
            low, high = math.inf, -math.inf
        return replace(self, low=low, high=high)

    def clamped(self, low: float, high: float) -> Interval:
        """Moves each finite element to the nearest number within these bounds."""
        if not self.has_finite:
            return self
        return replace(self, low=min(max(self.low, low), high), high=max(min(self.high, high), low))

    def widened(self, share: float, margin: float = 0) -> Interval:
        """Moves each bound outwards, by a share of its size and then by a margin."""
        if not self.has_finite or not (share or margin):
            return self
        low = self.low * (1 + share if self.low < 0 else max(1 - share, 0))
        high = self.high * (1 + share if self.high > 0 else max(1 - share, 0))
        return replace(self, low=low - margin, high=high + margin)


EMPTY = Interval(math.inf, -math.inf)
ZERO = Interval(0, 0)
NAN = Interval.point(math.nan)
FINITE = Interval(-math.inf, math.inf)
"""Any finite number."""
ANYTHING = Interval(-math.inf, math.inf, neg_inf=True, pos_inf=True, nan=True)


def hull(*intervals: Interval) -> Interval:
    """The smallest interval that holds all of them."""
    return Interval(
        min((each.low for each in intervals), default=math.inf),
        max((each.high for each in intervals), default=-math.inf),
        any(each.neg_inf for each in intervals),
        any(each.pos_inf for each in intervals),
        any(each.nan for each in intervals),
    )
