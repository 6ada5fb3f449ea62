"""Gives drawn values the form that an input's `values` asks for."""

from __future__ import annotations

import numpy as np

from modelkiln.contracts.dimensions import Dimension, ShapeRange, Sizes
from modelkiln.contracts.domain import ValueRange
from modelkiln.contracts.inputs import Input
from modelkiln.graph.feeds import Array
from modelkiln.verify import patterns
from modelkiln.verify.patterns import Pattern


def range_at(item: Input, shapes: ShapeRange, sizes: Sizes) -> ValueRange:
    """The input's values at one shape, where they point into an axis."""
    within = shapes.value_range(item.name)
    if item.into is None:
        return within
    axis = shapes.named[item.into]
    size = axis.size_at(sizes) if isinstance(axis, Dimension) else axis
    high = max(size - (item.values == "indices"), 0)
    high = high if item.high is None else min(high, int(item.high))
    low = min(max(within.low, -size), high)
    return ValueRange(input=item.name, low=low, high=high, basis="spec")


def formed(item: Input, array: Array, within: ValueRange, pattern: Pattern, layout: int) -> Array:
    if item.values == "mask":
        return _mask(list(array.shape), pattern, layout).astype(array.dtype)
    if item.values in ("offsets", "splits", "indices", "lengths") and array.dtype.kind == "f":
        array = np.asarray(np.floor(array))
    if item.values in ("sorted", "offsets", "splits") and array.ndim and array.size:
        array = np.sort(array, -1)
        if item.values != "sorted":
            array[..., 0] = 0
        if item.values == "splits":
            array[..., -1] = within.high
    return array


def _mask(shape: list[int], pattern: Pattern, layout: int) -> Array:
    """Ones and then zeros. Some programs mark the padding with ones, so that is drawn too."""
    if pattern.texture in ("lowest", "all zero", "highest", "constant"):
        return np.full(shape, pattern.texture in ("highest", "constant"))
    kept = patterns.unpadded(shape, layout, may_be_empty=pattern.texture == "padding")
    return np.asarray(~kept if pattern.texture in ("zeros", "ramp") else kept)


def resized(sample: Array, shape: list[int]) -> Array:
    """Cut, or repeated, to another shape of the same rank."""
    if not sample.size:
        return np.zeros(shape, sample.dtype)
    places = (np.arange(size) % own for size, own in zip(shape, sample.shape, strict=True))
    return np.asarray(sample[np.ix_(*places)])
