"""The scale of each channel and column of an output, against which its errors are measured."""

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


def measure(arrays: Sequence[Array]) -> list[Scales]:
    """For one output's results on all inputs.

    One input may give a channel a few values that happen to be small, as a classifier's logits
    are. So its scale is also the share of the output's largest that it has on most inputs.
    """
    peaks = np.array([largest_magnitude(array) for array in arrays])
    used = [index for index, array in enumerate(arrays) if peaks[index] and array.ndim]
    by_axis: list[list[Array]] = [[] for _ in arrays]
    for axis, scales in _by_axis([arrays[index] for index in used], peaks[used]):
        for index, own in zip(used, scales, strict=True):
            if own.min() < peaks[index]:
                by_axis[index].append(own.reshape(-1, *[1] * (arrays[index].ndim - 1 - axis)))
    return [Scales(float(peaks.max(initial=0)), tuple(own)) for own in by_axis]


def _by_axis(arrays: Sequence[Array], peaks: Array) -> Iterator[tuple[int, Iterable[Array]]]:
    """Each axis that has channels or is dynamic, with every array's scales along it."""
    if len({array.ndim for array in arrays}) != 1:
        return
    shapes = np.array([array.shape for array in arrays])
    least, most, values = shapes.min(0), shapes.max(0), int(shapes.prod(1).sum())
    has_channels = (least == most) & (most > 1) & (most <= values // FEWEST_VALUES)
    fixed = np.flatnonzero(has_channels).tolist()
    found = [_by_channel(array, peak, fixed) for array, peak in zip(arrays, peaks, strict=True)]
    for place, axis in enumerate(fixed):
        largest, filled = (np.stack([each[place][part] for each in found]) for part in (0, 1))
        yield axis, _scales(largest, filled, peaks)
    for axis in np.flatnonzero(least < most).tolist():
        yield axis, _by_stretch(arrays, peaks, axis)


def _by_channel(array: Array, peak: float, axes: Sequence[int]) -> list[tuple[Array, Array]]:
    """For each axis: its channels' largest magnitudes, and the shares of them that are not zero."""
    sizes = np.fmin(np.abs(array), peak) if axes else array
    sizes, found = np.where(np.isfinite(array), sizes, 0), []
    for axis in axes:
        others = tuple(other for other in range(array.ndim) if other != axis)
        is_wide = array.shape[axis] >= _MANY_CHANNELS
        filled = np.count_nonzero(sizes, others) * array.shape[axis] / array.size if is_wide else 1
        found.append((sizes.max(others), np.broadcast_to(filled, array.shape[axis])))
    return found


def _by_stretch(arrays: Sequence[Array], peaks: Array, axis: int) -> Iterator[Array]:
    """A dynamic axis has no channels, but boxes and then scores may have been joined along it."""
    starts = [np.arange(_STRETCHES) * array.shape[axis] // _STRETCHES for array in arrays]
    rows = (
        _by_channel(array, peak, [axis])[0][0] for array, peak in zip(arrays, peaks, strict=True)
    )
    largest = np.stack([np.maximum.reduceat(*pair) for pair in zip(rows, starts, strict=True)])
    scales = _scales(largest, np.ones_like(largest), peaks)
    is_small = (scales < peaks[:, None] / HEADROOM).mean(0) >= _TYPICAL
    for array, start, own, peak in zip(arrays, starts, scales, peaks, strict=True):
        places = np.searchsorted(start, np.arange(array.shape[axis]), "right") - 1
        yield np.where(is_small, own, np.float32(peak))[places]


def _scales(largest: Array, filled: Array, peaks: Array) -> Array:
    """All have a row for each input, and the first two a column for each channel."""
    share = np.quantile(largest / peaks[:, None], _TYPICAL, axis=0)
    scales = np.maximum(largest, np.minimum(share * peaks[:, None], largest.max(0)))
    # A feature that a ReLU seldom lets through is small, and its errors are as large as any.
    is_sparse = filled.mean(0) < filled.mean(0).max() * 0.75
    peers = np.maximum(np.quantile(scales, _TYPICAL, axis=1), (scales * is_sparse).max(1))
    return np.asarray(HEADROOM * np.where(is_sparse, peers[:, None], scales), np.float32)
