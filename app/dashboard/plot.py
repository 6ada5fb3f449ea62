"""Where each test's error falls on a logarithmic axis that ends at the tolerance."""

from __future__ import annotations

import math
from dataclasses import dataclass

from modelkiln.contracts.report import Check

_FEWEST_DECADES, _MOST_DECADES = 2, 6


@dataclass(frozen=True)
class Scale:
    decades: int

    @classmethod
    def of(cls, check: Check) -> Scale:
        least = min((t.tolerance_used for t in check.trials if t.tolerance_used > 0), default=1)
        decades = math.floor(-math.log10(min(least, 1))) + 1
        return cls(min(max(decades, _FEWEST_DECADES), _MOST_DECADES))

    def percent(self, share: float) -> float:
        """Of the axis's length."""
        if not share > 0:
            return 0
        return round(100 * min(max(1 + math.log10(share) / self.decades, 0), 1), 2)

    @property
    def ticks(self) -> list[tuple[float, str]]:
        """Each power of ten below the tolerance. On a long axis, every second one has a label."""
        step = 1 if self.decades <= 4 else 2
        return [
            (self.percent(10**-power), "" if power % step else f"{100 * 10**-power:g}%")
            for power in range(1, self.decades + 1)
        ]
