"""Reads a feature map at one pixel for each cell of each box."""

from __future__ import annotations

import torch

from modelkiln.tensors import arrays
from modelkiln.tensors.tensor import Tensor, where


class Features:
    def __init__(self, x: Tensor, images: Tensor) -> None:
        batch, self.channels, *self.sizes = x.shape
        area = self.sizes[0] * self.sizes[1]
        self._pixels = arrays.reshape(arrays.move(x, 1, -1), [batch * area, self.channels])
        self._starts = arrays.along(arrays.clamp(images.to(torch.int64), 0, batch - 1) * area, 0, 3)

    def at(self, rows: Tensor, columns: Tensor) -> Tensor:
        """From [boxes, height, 1] and [boxes, 1, width], to [boxes, height, width, channels]."""
        return arrays.take(self._pixels, 0, self._starts + rows * self.sizes[1] + columns)

    def inside(self, places: Tensor, axis: int) -> Tensor:
        """The nearest pixel that exists, whatever the float is."""
        last = self.sizes[axis] - 1
        return where(places > 0, arrays.clamp(places, None, last), 0.0)


def cells(count: int, axis: int) -> Tensor:
    """0, 1, ... down the rows of a box or across its columns."""
    return arrays.along(arrays.arange(count, torch.float32), axis + 1, 3)


def corner(boxes: Tensor, column: int) -> Tensor:
    return arrays.along(arrays.take(boxes, 1, column).to(torch.float32), 0, 3)


def largest(counts: Tensor) -> Tensor:
    """0 if there are no boxes."""
    return arrays.reduce("ReduceMax", arrays.pad(arrays.flat(counts), [(0, 1)]), None)
