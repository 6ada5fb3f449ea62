"""Chooses the shapes and values to test at. The same model and spec give the same trials."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from modelkiln.contracts.dimensions import Dimension, ShapeRange, Sizes
from modelkiln.contracts.profiles import Profile
from modelkiln.contracts.spec import Input
from modelkiln.sources.base import Array, Feed

Spread = tuple[float, float]
"""The part of each input's range of values to draw from."""
WHOLE: Spread = (0, 1)

_RANDOM_SHAPES = 4
_MOST_THRESHOLDS = 12
_MOST_EXTRA_TRIALS = 128
# Extra trials are bought with this much work, counted as input elements times weights.
_EXTRA_WORK = 2e10


@dataclass(frozen=True)
class Trial:
    label: str
    sizes: Sizes
    spread: Spread = WHOLE
    required: bool = False
    """Whether the job fails if the model takes no input of this shape."""
    extra: bool = False


def plan(shapes: ShapeRange, weights: int, thresholds: Collection[int]) -> list[Trial]:
    rng = np.random.default_rng(1)
    free = shapes.free
    trials = [Trial("usual", {}, required=True), Trial("usual, second draw", {})]
    # One-sided values provoke what even ones rarely do: nothing kept, everything kept.
    trials += [Trial("usual, low values", {}, (0, 0.5)), Trial("usual, high values", {}, (0.5, 1))]
    if free:
        trials += [
            Trial("smallest", {d: d.least for d in free}, required=True),
            Trial("largest", {d: d.most for d in free}, required=True),
            *_corners(free),
            *_around_thresholds(free, thresholds),
            *_between(free, _RANDOM_SHAPES, rng),
        ]
    elements = sum(math.prod(item.largest) for item in shapes.inputs)
    count = min(_MOST_EXTRA_TRIALS, int(_EXTRA_WORK / ((elements + 1) * (weights + 1000))))
    extras = _between(free, count, rng) if free else [Trial("usual, another draw", {})] * count
    # Not for a deep network: on such flat inputs, torch itself can be out of tolerance of float64.
    extras += [Trial("usual, extreme values", {}, ends) for ends in ((0, 0.2), (0.8, 1))][
        : count // 64
    ]
    return trials + [replace(trial, extra=True) for trial in extras]


def at_profiles(shapes: ShapeRange, profiles: Sequence[Profile]) -> list[Trial]:
    """Each profile's three shapes, but for those that the plan has already."""
    seen = [{d: getattr(d, end) for d in shapes.free} for end in ("least", "usual", "most")]
    found = []
    for index, profile in enumerate(profiles):
        ends = {"smallest": profile.least, "usual": profile.usual, "largest": profile.most}
        for label, sizes in ends.items():
            if sizes not in seen:
                seen.append(dict(sizes))
                found.append(Trial(f"{label} of profile {index}", sizes, required=True))
    return found


def _corners(free: list[Dimension]) -> Iterator[Trial]:
    """Portrait and landscape: the last two dimensions at opposite ends of their ranges."""
    if len(free) > 1:
        a, b = free[-2:]
        yield Trial("corner", {a: a.most, b: b.least})
        yield Trial("corner", {a: a.least, b: b.most})


def _around_thresholds(free: list[Dimension], thresholds: Collection[int]) -> list[Trial]:
    """Each side of a constant that the model compares a size with, the larger ones first."""
    sizes = {
        (size, index)
        for index, dimension in enumerate(free)
        for threshold in thresholds
        for size in (threshold - 1, threshold, threshold + 1)
        if dimension.least < size < dimension.most and size != dimension.usual
    }
    chosen = sorted(sizes, reverse=True)[:_MOST_THRESHOLDS]
    return [Trial("near a threshold", {free[index]: size}) for size, index in chosen]


def _between(free: list[Dimension], count: int, rng: np.random.Generator) -> list[Trial]:
    """Sizes spread evenly over each range, so that enough trials meet every size of a small one."""
    columns = {}
    for dimension in free:
        width = dimension.most - dimension.least + 1
        places = (rng.permutation(count) + rng.random(count)) / max(count, 1)
        sizes = dimension.least + (places * width).astype(np.int64)
        if width > count:
            sizes[::2] = np.minimum(sizes[::2] | 1, dimension.most)
        columns[dimension] = sizes.tolist()
    return [Trial("between", {d: columns[d][index] for d in free}) for index in range(count)]


def rounded(trial: Trial) -> Iterator[Trial]:
    """Nearby shapes for a model that takes only multiples of something, as of 32."""
    tried = [trial.sizes]
    for wanted in (8, 64, 0):
        sizes = {d: _to_multiple(size, d, wanted) for d, size in trial.sizes.items()}
        if sizes not in tried:
            tried.append(sizes)
            yield replace(trial, label=f"{trial.label}, rounded", sizes=sizes)


def _to_multiple(size: int, dimension: Dimension, wanted: int) -> int:
    """The three sizes of the spec are known to work, so the step is one that they share."""
    shared = math.gcd(dimension.usual - dimension.least, dimension.most - dimension.least)
    step = math.gcd(shared, wanted)
    return dimension.least + round((size - dimension.least) / step) * step


def draw(shapes: ShapeRange, trial: Trial, rng: np.random.Generator) -> Feed:
    sizes = shapes.shapes_at(trial.sizes)
    return {
        item.name: np.asarray(_values(item, sizes[item.name], trial.spread, rng), item.element_type)
        for item in shapes.inputs
    }


def _values(item: Input, shape: list[int], spread: Spread, rng: np.random.Generator) -> Array:
    start, end = spread
    if np.dtype(item.element_type).kind != "f":
        low, high = item.integer_bounds
        # With too few values none is left out: a mask of all zeros is not what 0 to 1 asks for.
        width = high - low if high - low > 2 else 0
        low, high = low + int(width * start), high - int(width * (1 - end))
        return rng.integers(low, high, shape, endpoint=True)
    if item.low is None or item.high is None:
        values = np.asarray(rng.standard_normal(shape, np.float32))
        return values if spread == WHOLE else np.abs(values) * (1 if start else -1)
    return item.low + (item.high - item.low) * np.asarray(rng.uniform(start, end, shape))
