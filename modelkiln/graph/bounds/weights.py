"""Reads constants a piece at a time, so that no weight is copied."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from modelkiln.graph.bounds.dtypes import is_whole
from modelkiln.graph.bounds.interval import ANYTHING, EMPTY, Interval, hull
from modelkiln.graph.feeds import Array

_PIECE = 1 << 18


def of_tensor(tensor: ir.TensorProtocol) -> Interval:
    if not (tensor.dtype.is_floating_point() or is_whole(tensor.dtype)):
        return ANYTHING
    return of_array(tensor.numpy(), is_whole(tensor.dtype))


def of_array(array: Array, are_integers: bool) -> Interval:
    if not array.size:
        return EMPTY
    if are_integers:
        return Interval(int(array.min()), int(array.max()))
    return hull(*map(_of_floats, _pieces(np.atleast_1d(array))))


def _of_floats(piece: Array) -> Interval:
    low, high = float(piece.min()), float(piece.max())
    if math.isfinite(low) and math.isfinite(high):
        return Interval(low, high)
    finite = np.isfinite(piece)
    return Interval(
        float(piece.min(where=finite, initial=np.inf)),
        float(piece.max(where=finite, initial=-np.inf)),
        *(bool(test(piece).any()) for test in (np.isneginf, np.isposinf, np.isnan)),
    )


@dataclass(frozen=True)
class ChannelSums:
    """For each output channel of a layer, the sums of its positive and its negative weights."""

    positive: Array
    negative: Array
    terms: int
    """How many weights each channel has."""

    @classmethod
    def of(cls, weight: Array, axis: int) -> ChannelSums:
        """`axis` is that of the channels, and is the first or the second."""
        others = tuple(other for other in range(weight.ndim) if other != axis)
        signs = [
            [pick(piece, 0).sum(others, np.float64) for pick in (np.maximum, np.minimum)]
            for piece in _pieces(weight)
        ]
        positive, negative = np.sum(signs, 0) if axis else np.concatenate(signs, 1)
        return cls(positive, negative, weight.size // weight.shape[axis])


def _pieces(array: Array) -> Iterator[Array]:
    """Cuts along the first axis. Narrow floats are widened, since numpy is slow on them."""
    rows = max(_PIECE * len(array) // array.size, 1)
    for start in range(0, len(array), rows):
        piece = array[start : start + rows]
        yield piece if piece.dtype.itemsize >= 4 else piece.astype(np.float32)
