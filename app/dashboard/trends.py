"""A history's figures as plots, with one column for each job."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise

from app.dashboard import formats
from app.dashboard.plot import Point
from app.histories.schemas import Checkpoint

_MOST_DECADES = 6
_Scale = tuple[Callable[[float], float], list[float]]
"""A value's height from 0 to 1, and the values of the ticks."""


@dataclass(frozen=True)
class Trend:
    points: list[tuple[Point[Checkpoint], str]]
    """Each with its value as text."""
    lines: list[tuple[Point[Checkpoint], Point[Checkpoint]]]
    ticks: list[tuple[float, str]]


@dataclass(frozen=True)
class Timeline:
    columns: list[Point[Checkpoint]]
    series: list[tuple[str, str]]
    """Each target and precision. A line joins the jobs that share them."""
    trends: dict[str, Trend | None]
    """By the figure's field. None if no job has that figure."""


def timeline(oldest_first: Sequence[Checkpoint]) -> Timeline:
    columns = [
        Point(checkpoint, round(100 * (index + 0.5) / len(oldest_first), 2), 50)
        for index, checkpoint in enumerate(oldest_first)
    ]
    trends = {
        "error": _trend(columns, "error", _logarithmic, formats.number),
        "bytes": _trend(columns, "bytes", _linear, formats.size),
        "kept_layers": _trend(columns, "kept_layers", _whole, "{:,.0f}".format),
        "latency_ms": _trend(columns, "latency_ms", _linear, "{:.3g} ms".format),
    }
    return Timeline(columns, list(dict.fromkeys(map(_series, oldest_first))), trends)


def _series(checkpoint: Checkpoint) -> tuple[str, str]:
    return checkpoint.target, checkpoint.precision


def _trend(
    columns: Sequence[Point[Checkpoint]],
    figure: str,
    scale: Callable[[list[float]], _Scale],
    text: Callable[[float], str],
) -> Trend | None:
    known = [(c, v) for c in columns if (v := getattr(c.subject, figure)) is not None]
    if not known:
        return None
    height, ticks = scale([value for _, value in known])

    def depth(value: float) -> float:
        return round(100 * (1 - height(value)), 2)

    points = [(Point(c.subject, c.x, depth(value)), text(value)) for c, value in known]
    in_series = sorted((point for point, _ in points), key=lambda point: _series(point.subject))
    lines = [(a, b) for a, b in pairwise(in_series) if _series(a.subject) == _series(b.subject)]
    return Trend(points, lines, [(depth(tick), text(tick)) for tick in ticks])


def _logarithmic(values: list[float]) -> _Scale:
    powers = [math.log10(value) for value in values if value > 0]
    if not powers:
        return _linear(values)
    top = math.floor(max(powers)) + 1
    bottom = min(math.floor(min(powers)), top - 2) - (0 in values)
    step = math.ceil((top - bottom) / _MOST_DECADES)
    return (
        lambda value: (math.log10(value) - bottom) / (top - bottom) if value > 0 else 0,
        [10.0**power for power in range(top, bottom, -step)],
    )


def _linear(values: list[float], least: float = 0) -> _Scale:
    most = max(*values, least) or 1
    unit = 10.0 ** math.floor(math.log10(most))
    top = next(factor * unit for factor in (1, 2, 4, 6, 8, 10) if factor * unit >= most)
    return lambda value: value / top, [0, top / 2, top]


def _whole(values: list[float]) -> _Scale:
    return _linear(values, least=2)
