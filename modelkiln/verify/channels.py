"""The scale of each channel and column of an output, against which its errors are measured.

An element's scale is the output's largest magnitude, or `HEADROOM` times that of its own channel or
column if that is less. So a score is not measured against the boxes beside it. A channel's
magnitude is taken over all test inputs, and a mask's filler, such as -1e9, does not count.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np

from modelkiln.graph.feeds import Array
from modelkiln.verify.tally import FEWEST_VALUES, largest_magnitude

HEADROOM = 4
"""Channels that are within this factor of the output's largest value share its scale."""
_TYPICAL = 0.75
_MANY_CHANNELS = 32
_STRETCHES = 16


@dataclass(frozen=True)
class Scales:
    """Of one output on one input."""

    overall: float
    """Its largest magnitude on any input."""
    by_axis: tuple[Array, ...] = ()
    """For each axis with a small channel, the channels' scales, shaped to broadcast."""

    def of(self, wanted: Array) -> Array:
        """The least scale that applies to each element, in a shape that broadcasts."""
        return reduce(np.minimum, self.by_axis, np.array(largest_magnitude(wanted)))


class Measured:
    """One result, with what has been read of it. A large one is slow to read again."""

    def __init__(self, array: Array) -> None:
        self.array, self.peak = array, largest_magnitude(array)
        self._channels: dict[int, tuple[Array, Array]] = {}

    def by_channel(self, axes: Sequence[int]) -> list[tuple[Array, Array]]:
        """For each axis: its channels' largest magnitudes, and their shares that are not zero."""
        if new := [axis for axis in axes if axis not in self._channels]:
            sizes = np.abs(array := self.array)
            if not sizes.max() <= self.peak:
                sizes = np.where(np.isfinite(array), np.fmin(sizes, self.peak), 0)
            is_full = bool(sizes.min())
            for axis in new:
                others, count = tuple(set(range(array.ndim)) - {axis}), array.shape[axis]
                is_counted = count >= _MANY_CHANNELS and not is_full
                filled = np.count_nonzero(sizes, others) * count / array.size if is_counted else 1
                self._channels[axis] = sizes.max(others), np.broadcast_to(filled, count)
        return [self._channels[axis] for axis in axes]


def measure(results: Sequence[Array | Measured]) -> list[Scales]:
    """For one output's results on all inputs.

    One input may give a channel a few values that happen to be small, as a classifier's logits
    are. So its scale is also the share of the output's largest that it has on most inputs.
    """
    read = [each if isinstance(each, Measured) else Measured(each) for each in results]
    arrays, peaks = [each.array for each in read], np.array([each.peak for each in read])
    used = [index for index, array in enumerate(arrays) if peaks[index] and array.ndim]
    by_axis: list[list[Array]] = [[] for _ in arrays]
    for axis, scales in _by_axis([read[index] for index in used], peaks[used]):
        for index, own in zip(used, scales, strict=True):
            if own.min() < peaks[index]:
                by_axis[index].append(own.reshape(-1, *[1] * (arrays[index].ndim - 1 - axis)))
    return [Scales(float(peaks.max(initial=0)), tuple(own)) for own in by_axis]


def _by_axis(read: Sequence[Measured], peaks: Array) -> Iterator[tuple[int, Iterable[Array]]]:
    """Each axis that has channels or is dynamic, with every array's scales along it."""
    if len({each.array.ndim for each in read}) != 1:
        return
    shapes = np.array([each.array.shape for each in read])
    least, most, values = shapes.min(0), shapes.max(0), int(shapes.prod(1).sum())
    has_channels = (least == most) & (most > 1) & (most <= values // FEWEST_VALUES)
    fixed, dynamic = np.flatnonzero(has_channels).tolist(), np.flatnonzero(least < most).tolist()
    found = [each.by_channel([*fixed, *dynamic]) for each in read]
    for place, axis in enumerate(fixed):
        largest, filled = (np.stack([each[place][part] for each in found]) for part in (0, 1))
        yield axis, _scales(largest, filled, peaks)
    for place, axis in enumerate(dynamic, len(fixed)):
        yield axis, _by_stretch([each[place][0] for each in found], peaks)


def _by_stretch(rows: Sequence[Array], peaks: Array) -> Iterator[Array]:
    """A dynamic axis has no channels, but boxes and then scores may have been joined along it."""
    starts = [np.arange(_STRETCHES) * len(row) // _STRETCHES for row in rows]
    largest = np.stack([np.maximum.reduceat(*pair) for pair in zip(rows, starts, strict=True)])
    scales = _scales(largest, np.ones_like(largest), peaks)
    is_small = (scales < peaks[:, None] / HEADROOM).mean(0) >= _TYPICAL
    for row, start, own, peak in zip(rows, starts, scales, peaks, strict=True):
        places = np.searchsorted(start, np.arange(len(row)), "right") - 1
        yield np.where(is_small, own, np.float32(peak))[places]


def _scales(largest: Array, filled: Array, peaks: Array) -> Array:
    """All have a row for each input, and the first two a column for each channel."""
    share = np.quantile(largest / peaks[:, None], _TYPICAL, axis=0)
    scales = np.maximum(largest, np.minimum(share * peaks[:, None], largest.max(0)))
    # A feature that a ReLU seldom lets through is small, and its errors are as large as any.
    is_sparse = filled.mean(0) < filled.mean(0).max() * 0.75
    peers = np.maximum(np.quantile(scales, _TYPICAL, axis=1), (scales * is_sparse).max(1))
    return np.asarray(HEADROOM * np.where(is_sparse, peers[:, None], scales), np.float32)
