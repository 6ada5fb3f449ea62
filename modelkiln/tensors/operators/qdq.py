"""Quantization written as QuantizeLinear and DequantizeLinear nodes, for a job that asks for int8.

Runtimes fuse these with the layer between them into one integer kernel. They divide by the scale
where torch multiplies by its inverse, so a value that is nearly a tie may land one step off.
"""

from __future__ import annotations

from typing import NamedTuple

import torch

from modelkiln.tensors import arrays
from modelkiln.tensors.builder import builder
from modelkiln.tensors.operators.arithmetic import clamp
from modelkiln.tensors.tensor import Tensor, constant, emit


class Grid(NamedTuple):
    """The values (q - zero_point) * scale, for each integer q from `low` to `high`."""

    scale: torch.Tensor
    """One number, or a vector along `axis`. So is the zero point."""
    zero_point: torch.Tensor
    low: int
    high: int
    axis: int = 0

    @classmethod
    def of(cls, weight: torch.Tensor) -> Grid:
        """The grid of one of torch's quantized tensors."""
        limits = torch.iinfo(weight.dtype)
        if weight.qscheme() == torch.per_tensor_affine:
            numbers = map(torch.tensor, (weight.q_scale(), weight.q_zero_point()))
            return cls(next(numbers), next(numbers), limits.min, limits.max)
        vectors = weight.q_per_channel_scales(), weight.q_per_channel_zero_points()
        return cls(*vectors, limits.min, limits.max, weight.q_per_channel_axis())

    def stored_zero(self) -> torch.Tensor | None:
        """Its zero point, once it is shifted into int8; None if it does not fit.

        TensorRT takes no uint8, and is fast only with a zero point of 0, so that is preferred.
        """
        zero = self.zero_point
        if zero.is_floating_point():
            return None
        for point in (zero * 0, zero, zero - 128):
            ends = torch.stack([self.low + point - zero, self.high + point - zero, point])
            if ends.min() >= -128 and ends.max() <= 127:
                return point.to(torch.int8)
        return None

    def along(self, values: torch.Tensor, rank: int) -> torch.Tensor:
        return values.reshape(-1, *[1] * (rank - self.axis - 1)) if values.dim() else values


def fits(x: Tensor, grid: Grid) -> bool:
    """Whether the job wants Q/DQ nodes, and they can hold this grid."""
    return builder().writes_qdq and x.dtype == torch.float32 and grid.stored_zero() is not None


def snapped(x: Tensor, grid: Grid) -> Tensor:
    """Each element's nearest value on the grid. A weight is stored as integers."""
    scale, zero = (grid.along(each, x.rank) for each in (grid.scale.float(), grid.zero_point))
    if x.constant is not None:
        whole = (x.constant * (1 / scale)).round().add(zero).clamp(grid.low, grid.high)
        return dequantized(whole, grid)
    if grid.high - grid.low < 2**8 - 1:
        low, high = ((end - zero) * scale for end in (grid.low, grid.high))
        if scale.dim():
            x = arrays.clamp(x, constant(low), constant(high))
        else:
            x = clamp(x, low.item(), high.item())
    return _node("DequantizeLinear", _node("QuantizeLinear", x, grid), grid)


def dequantized(whole: torch.Tensor, grid: Grid) -> Tensor:
    """A weight, from its integers on the grid."""
    shift = grid.along(_zero(grid).long() - grid.zero_point, whole.dim())
    return _node("DequantizeLinear", constant((whole.long() + shift).to(torch.int8)), grid)


def _zero(grid: Grid) -> torch.Tensor:
    point = grid.stored_zero()
    assert point is not None
    return point


def _node(op: str, x: Tensor, grid: Grid) -> Tensor:
    inputs = [x, constant(grid.scale.float()), constant(_zero(grid))]
    dtype = torch.int8 if op == "QuantizeLinear" else torch.float32
    return emit(op, inputs, dtype, x.shape, **({"axis": grid.axis} if grid.scale.dim() else {}))
