"""Each test's error as a point under the tolerance, on a logarithmic axis."""

from __future__ import annotations

import math
from dataclasses import dataclass

from modelkiln.contracts.report import Check, TrialResult

_FEWEST_DECADES, _MOST_DECADES = 2, 6


@dataclass(frozen=True)
class Point:
    trial: TrialResult
    x: float
    y: float
    """Both in percent, from the top left. The top is the tolerance."""


@dataclass(frozen=True)
class Plot:
    points: list[Point]
    """From the smallest inputs to the largest. Tests of one shape share a column."""
    ticks: list[tuple[float, str]]


def plot(check: Check) -> Plot:
    least = min((t.tolerance_used for t in check.trials if t.tolerance_used > 0), default=1)
    decades = math.floor(-math.log10(min(least, 1))) + 1
    decades = min(max(decades, _FEWEST_DECADES), _MOST_DECADES)

    def depth(share: float) -> float:
        return round(100 * min(max(-math.log10(share) / decades, 0), 1), 2) if share > 0 else 100

    trials = sorted(check.trials, key=_size)
    columns = {size: index for index, size in enumerate(dict.fromkeys(map(_size, trials)))}
    return Plot(
        [
            Point(
                t, round(100 * (columns[_size(t)] + 0.5) / len(columns), 2), depth(t.tolerance_used)
            )
            for t in trials
        ],
        [(depth(10**-power), f"{100 * 10**-power:g}%") for power in range(1, decades + 1)],
    )


def _size(trial: TrialResult) -> tuple[int, str]:
    return sum(map(math.prod, trial.shapes.values())), str(trial.shapes)
