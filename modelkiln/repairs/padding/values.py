"""A tensor that may be padded, and the few operations that every handler is written in.

Along an axis whose size is a count, the tensor has `capacity(count)` rows, and the first `count`
are the original's. The rest may hold anything, NaN included: whatever reads across rows fills them
first, with a select and never with a product.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import reduce

import onnx_ir as ir
import torch
from onnx_ir.tensor_adapters import from_torch_dtype

from modelkiln.graph.bounds import ANYTHING, Interval
from modelkiln.graph.inference import Array
from modelkiln.repairs.padding.counts import afford, bounded, capacity, is_count, most
from modelkiln.tensors import arrays, symbols
from modelkiln.tensors.symbols import Number, known
from modelkiln.tensors.tensor import Operand, Size, Tensor, emit, ints, scalar, where

_LONGEST_STORED_RANGE = 256


@dataclass(frozen=True, eq=False)
class Padded:
    tensor: Tensor
    sizes: tuple[Size, ...]
    """The shape that it has in the original graph."""
    from_data: bool = True
    """Whether its elements depend on more than the inputs' shapes."""
    spans: tuple[Interval, Interval] = (ANYTHING, ANYTHING)
    """Bounds on its valid elements: those that always hold, and those that the spec adds."""
    numbers: Array | None = None
    """Its elements as symbols, if it is small enough to hold sizes."""

    @property
    def rank(self) -> int:
        return len(self.sizes)

    @property
    def dtype(self) -> torch.dtype:
        return self.tensor.dtype

    @property
    def onnx_dtype(self) -> ir.DataType | None:
        return None if self.dtype == torch.bits8 else from_torch_dtype(self.dtype)

    @property
    def padded_axes(self) -> list[int]:
        return [axis for axis, size in enumerate(self.sizes) if is_count(size)]

    def resized(self, axis: int, size: Size) -> list[Size]:
        return [*self.sizes[:axis], size, *self.sizes[axis + 1 :]]


def padded(tensor: Tensor, sizes: Sequence[Size]) -> Padded:
    """`tensor` starts with the valid part along each axis, and may have any length."""
    sizes = tuple(map(bounded, sizes))
    capacities = [*map(capacity, sizes)]
    if any(map(is_count, sizes)):
        highs = [symbols.extremes(length)[1] for length in capacities]
        afford(math.prod(high for high in highs if not math.isinf(high)), tensor.dtype.itemsize)
    return Padded(fitted(tensor, capacities), sizes)


def fitted(x: Tensor, shape: Sequence[Size]) -> Tensor:
    """Cut, or extended with zeros, at the end of each axis."""
    if tuple(shape) == x.shape:
        return x
    if 0 in x.shape:
        return arrays.full(shape, 0, x.dtype)
    was_static = arrays.is_static(*x.shape)
    missing = [symbols.maximum(new - old, 0) for new, old in zip(shape, x.shape, strict=True)]
    x = arrays.pad(x, [(0, amount) for amount in missing])
    for axis, length in enumerate(shape):
        x = arrays.narrow(x, axis, 0, length)
    if was_static or not arrays.is_static(*shape):
        return x
    return emit("Reshape", [x, ints(shape)], x.dtype, shape, allowzero=1)  # so that all can tell


def fit(x: Tensor, axis: int, length: Size) -> Tensor:
    return fitted(x, x.resized(axis, length))


def pinned(x: Tensor, axis: int) -> Tensor:
    """With one length along the axis for the whole range of shapes."""
    return fit(x, axis, max(most(x.shape[axis]), 1))


def places(length: Size) -> Tensor:
    """0, 1, 2 and so on."""
    if arrays.is_static(length) and length > _LONGEST_STORED_RANGE:
        return emit("Range", [scalar(0), scalar(length), scalar(1)], torch.int64, [length])
    return arrays.arange(length)


def within(x: Tensor, axis: int, size: Size) -> Tensor:
    """Which rows of an axis are valid, shaped to broadcast with the tensor."""
    return arrays.along(places(x.shape[axis]) < size, axis, x.rank)


def valid(x: Padded, axes: Iterable[int] | None = None) -> Tensor | None:
    """None if none of the axes is padded."""
    chosen = [axis for axis in x.padded_axes if axes is None or axis in axes]
    masks = [within(x.tensor, axis, x.sizes[axis]) for axis in chosen]
    return reduce(Tensor.__and__, masks) if masks else None


def filled(x: Padded, value: Operand, axes: Iterable[int] | None = None) -> Tensor:
    mask = valid(x, axes)
    return x.tensor if mask is None else where(mask, x.tensor, value, x.dtype)


def extreme(dtype: torch.dtype, *, highest: bool) -> Number:
    if dtype.is_floating_point:
        return math.inf if highest else -math.inf
    if dtype == torch.bool:
        return highest
    return torch.iinfo(dtype).max if highest else torch.iinfo(dtype).min


def readable(x: Tensor, axis: int) -> Tensor:
    """With a row 0, at every shape of the range."""
    return x if known(x.shape[axis] > 0) else fit(x, axis, x.shape[axis] + 1)


def inside(index: Tensor, length: Size) -> Tensor:
    return arrays.clamp(index.to(torch.int64), 0, length - 1)


def rows(x: Tensor, axis: int, index: Tensor) -> Tensor:
    """A gather that any index is safe for."""
    x = readable(x, axis)
    return arrays.take(x.widened(), axis, inside(index, x.shape[axis])).to(x.dtype)


def positive(index: Padded, size: Size) -> Tensor:
    """ONNX counts a negative index from the end of the valid rows."""
    wide = index.tensor.to(torch.int64)
    return wide if index.spans[0].least >= 0 else where(wide < 0, wide + size, wide)


def common(sizes: Iterable[Size]) -> Size:
    """The simplest of several sizes that the operator requires to be equal."""
    return min(sizes, key=lambda size: (is_count(size), not arrays.is_static(size)))


def matched(x: Padded, sizes: Sequence[Size]) -> Padded:
    """The same tensor, under other names for its sizes."""
    pairs = zip(x.sizes, sizes, strict=True)
    return padded(x.tensor, [new if is_count(old) or is_count(new) else old for old, new in pairs])
