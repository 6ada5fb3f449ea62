"""Errors as points on a logarithmic axis."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Generic, TypeVar

from modelkiln.contracts.precision import Layer, Lowering
from modelkiln.contracts.report import Check, TrialResult

_Subject = TypeVar("_Subject")

_FEWEST_DECADES, _MOST_DECADES = 2, 6


@dataclass(frozen=True)
class Point(Generic[_Subject]):
    subject: _Subject
    x: float
    y: float
    """Both in percent, from the top left."""


@dataclass(frozen=True)
class Plot(Generic[_Subject]):
    points: list[Point[_Subject]]
    ticks: list[tuple[float, str]]


def plot(check: Check) -> Plot[TrialResult]:
    """Each test's error under the tolerance, which is the top.

    The points go from the smallest inputs to the largest. Tests of one shape share a column.
    """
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


def chart(lowering: Lowering) -> Plot[Layer] | None:
    """Each layer's error, in running order."""
    errors = [layer.error for layer in lowering.layers if layer.error]
    if not errors:
        return None
    top = math.ceil(math.log10(max(errors)))
    decades = min(max(top - math.floor(math.log10(min(errors))), _FEWEST_DECADES), _MOST_DECADES)

    def depth(error: float) -> float:
        return round(100 * min((top - math.log10(error)) / decades, 1), 2) if error else 100

    return Plot(
        [
            Point(layer, round(100 * (index + 0.5) / len(lowering.layers), 2), depth(layer.error))
            for index, layer in enumerate(lowering.layers)
            if layer.error is not None
        ],
        [(depth(10.0**p), f"{100 * 10.0**p:g}%") for p in range(top - decades, top + 1)],
    )
