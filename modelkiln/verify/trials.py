"""Chooses the shapes and values to test at. The same model and spec give the same trials.

Every model gets noise at the usual, the smallest and the largest shape, and at sizes next to the
constants that it compares a size with. It also gets the patterns of `_FOR_ALL`, and masks of all
ones and all zeros. A lighter model gets as many more trials as `affordable` allows.

A test input that is neither noise nor a sample is called a guess. One that the model rejects is
left out of the domain.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from modelkiln.contracts.axis_sums import AT_LEAST
from modelkiln.contracts.dimensions import Dimension, ShapeRange, Sizes
from modelkiln.contracts.listed_profiles import Profile
from modelkiln.graph.feeds import Array, Feed
from modelkiln.verify import kinds, patterns
from modelkiln.verify.patterns import NOISE, SCALES, TEXTURES, Pattern

UNEQUAL = "unequal sizes"
_MOST_THRESHOLDS = 12
MOST_EXTRA_TRIALS = 128
# Extra trials are bought with this much work, counted as input elements times weights.
_EXTRA_WORK = 2e10
# Every model gets these, each at another shape.
_FOR_ALL = (
    Pattern("0 to 255", "regions"),
    Pattern("0 to 1", "noise"),
    Pattern("unit", "padding"),
    Pattern("far offset", "noise"),
    Pattern("unit", "tones"),
    Pattern("negative offset", "zeros"),
)
# A lighter model gets as many of these as it can pay for, and then mixtures.
_FOR_LIGHT = (
    Pattern("0 to 255", "noise"),
    Pattern("unit", "all zero"),
    Pattern("0 to 255", "ends"),
    Pattern("quiet", "noise"),
    Pattern("negative offset", "noise"),
    Pattern("loud", "steps"),
    Pattern("0 to 255", "constant"),
    Pattern("0 to 1", "repeats"),
    Pattern("negative", "noise"),
    Pattern("0 to 255", "highest"),
    Pattern("unit", "lowest"),
    Pattern("0 to 255", "boxes"),
    Pattern("unit", "spike"),
    Pattern("offset", "noise"),
    Pattern("0 to 1", "ends"),
    Pattern("unit", "steps"),
    Pattern("0 to 1", "ramp"),
    Pattern("loud", "noise"),
    Pattern("unit", "columns"),
    Pattern("0 to 1", "padding"),
)
PATTERNS = (*_FOR_ALL, *_FOR_LIGHT)


@dataclass(frozen=True)
class Trial:
    label: str
    sizes: Sizes
    pattern: Pattern | None = NOISE
    """None gives each input a pattern of its own, by chance."""
    masks: Pattern | None = None
    """For the inputs that hold only 0 and 1, if they are to differ."""
    required: bool = False
    """Whether the job fails if the model takes no input of this shape."""
    extra: bool = False

    @property
    def is_noise(self) -> bool:
        return self.pattern == NOISE and self.masks is None

    @property
    def title(self) -> str:
        if self.masks or self.is_noise:
            return self.label
        if self.pattern is None:
            return f"{self.label}, mixed values"
        scale, texture = self.pattern.scale, self.pattern.texture
        return ", ".join(word for word in (self.label, scale, texture) if word != "unit")


def affordable(shapes: ShapeRange, weights: int) -> int:
    """How many more runs than the fewest a model can pay for. Every search is bounded by it."""
    elements = sum(math.prod(item.largest) for item in shapes.inputs)
    return min(MOST_EXTRA_TRIALS, int(_EXTRA_WORK / ((elements + 1) * (weights + 1000))))


def plan(shapes: ShapeRange, weights: int, thresholds: Collection[int]) -> list[Trial]:
    rng, dynamic = np.random.default_rng(1), shapes.dynamic
    trials = [Trial("usual", {}, required=True)]
    if dynamic:
        trials += [
            Trial("smallest", shapes.least, required=True),
            Trial("largest", shapes.most, required=True),
            *_around_thresholds(dynamic, thresholds),
        ]
    places = [Trial("usual", {}), *_corners(dynamic)]
    places += _between(dynamic, len(_FOR_ALL) - len(places), rng)
    trials += [replace(at, pattern=each) for at, each in zip(places, _FOR_ALL, strict=True)]
    if any(is_mask(shapes, item.name) for item in shapes.inputs):
        trials += [
            Trial("usual, masks of ones", {}, masks=Pattern(texture="highest")),
            Trial("usual, masks of zeros", {}, masks=Pattern(texture="lowest")),
        ]
    extras = zip(
        _between(dynamic, affordable(shapes, weights), rng), _more_patterns(), strict=False
    )
    return trials + [replace(at, pattern=each, extra=True) for at, each in extras]


def _more_patterns() -> Iterator[Pattern | None]:
    yield from _FOR_LIGHT
    yield from itertools.cycle((None, NOISE, None))


def is_mask(shapes: ShapeRange, name: str) -> bool:
    within = shapes.value_range(name)
    [item] = (item for item in shapes.inputs if item.name == name)
    is_binary = (within.low, within.high) == (0, 1) and "float" not in item.element_type
    return is_binary or item.values == "mask"


def at_profiles(shapes: ShapeRange, profiles: Sequence[Profile]) -> list[Trial]:
    """Each profile's three shapes, but for those that the plan has already."""
    seen = [{d: getattr(d, end) for d in shapes.dynamic} for end in ("least", "usual", "most")]
    found = []
    for index, profile in enumerate(profiles):
        ends = {"smallest": profile.least, "usual": profile.usual, "largest": profile.most}
        for label, sizes in ends.items():
            if sizes not in seen:
                seen.append(dict(sizes))
                found.append(Trial(f"{label} of profile {index}", sizes, required=True))
    return found


def unequal(shapes: ShapeRange, affordable: int) -> Iterator[Trial]:
    """For the axes that follow another: all that follow one, and then each. Any may be rejected."""
    loose = [d for d in shapes.named.values() if isinstance(d, Dimension) and d.follows]
    sets = [tuple(d for d in loose if d.leader == first.leader) for first in loose]
    for axes in dict.fromkeys([*sets, *((d,) for d in loose)]):
        leader = axes[0].leader
        size, least = min(max(leader.usual, 3), leader.most), max(leader.least, 1)
        for own, other in ((least, size), (size if size > least else leader.most, least)):
            yield Trial(UNEQUAL, {leader: other} | dict.fromkeys(axes, own))
    rng, count = np.random.default_rng(2), affordable // 2 * bool(loose)
    for trial in _between([*shapes.dynamic, *loose], count, rng):
        at, one = dict(trial.sizes), loose[rng.integers(len(loose))]
        at |= {
            d: max(at[d], at[d.leader]) if d.follows == AT_LEAST else at[d.leader] for d in loose
        }
        if one.follows != AT_LEAST:
            at[one if rng.random() < 0.5 else one.leader] = 1
        yield Trial(UNEQUAL, at)


def _corners(dynamic: list[Dimension]) -> Iterator[Trial]:
    """Portrait and landscape: the last two dimensions at opposite ends of their ranges."""
    if len(dynamic) > 1:
        a, b = dynamic[-2:]
        yield Trial("corner", {a: a.most, b: b.least})
        yield Trial("corner", {a: a.least, b: b.most})


def _around_thresholds(dynamic: list[Dimension], thresholds: Collection[int]) -> list[Trial]:
    """Each side of a constant that the model compares a size with, the larger ones first."""
    sizes = {
        (size, index)
        for index, dimension in enumerate(dynamic)
        for threshold in thresholds
        for size in (threshold - 1, threshold, threshold + 1)
        if dimension.least < size < dimension.most and size != dimension.usual
    }
    chosen = sorted(sizes, reverse=True)[:_MOST_THRESHOLDS]
    return [Trial("near a threshold", {dynamic[index]: size}) for size, index in chosen]


def _between(dynamic: list[Dimension], count: int, rng: np.random.Generator) -> list[Trial]:
    """Sizes spread evenly over each range, so that enough trials meet every size of a small one."""
    if not dynamic:
        return [Trial("usual", {})] * count
    columns = {}
    for dimension in dynamic:
        least, most = dimension.least // dimension.step, dimension.most // dimension.step
        places = (rng.permutation(count) + rng.random(count)) / max(count, 1)
        sizes = least + (places * (most - least + 1)).astype(np.int64)
        if most - least >= count:
            sizes[::2] = np.minimum(sizes[::2] | 1, most)
        columns[dimension] = (sizes * dimension.step).tolist()
    return [Trial("between", {d: columns[d][index] for d in dynamic}) for index in range(count)]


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


def draw(
    shapes: ShapeRange, trial: Trial, rng: np.random.Generator, samples: Sequence[Feed] = ()
) -> dict[str, Array]:
    """Inputs whose `values` are `samples` all come from one of those."""
    at, layout, feed = shapes.shapes_at(trial.sizes), int(rng.integers(2**31)), {}
    shared = _any_pattern(rng) if trial.pattern is None and rng.random() < 0.5 else trial.pattern
    for item in shapes.inputs:
        if item.values == "samples" and samples:
            feed[item.name] = kinds.resized(
                samples[layout % len(samples)][item.name], at[item.name]
            )
            continue
        pattern = shared or _any_pattern(rng)
        if trial.masks and is_mask(shapes, item.name):
            pattern = trial.masks
        within = kinds.range_at(item, shapes, trial.sizes)
        array = patterns.values(item, within, at[item.name], pattern, rng, layout)
        feed[item.name] = np.asarray(kinds.formed(item, array, within, pattern, layout), order="C")
    return feed


def _any_pattern(rng: np.random.Generator) -> Pattern:
    """Noise and unit values come more often: most of a model is at work on them."""
    scale = SCALES[rng.integers(len(SCALES))] if rng.random() < 0.7 else "unit"
    return Pattern(scale, TEXTURES[rng.integers(len(TEXTURES))] if rng.random() < 0.8 else "noise")
