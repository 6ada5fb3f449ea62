"""The structural operations that the rules are written in."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from modelkiln.tensors import symbols
from modelkiln.tensors.symbols import Number, Sym, known
from modelkiln.tensors.tensor import (
    Operand,
    Size,
    Tensor,
    as_tensor,
    binary,
    broadcast_shape,
    constant,
    emit,
    ints,
    scalar,
    where,
    with_number,
)


def is_static(*sizes: Size) -> bool:
    return not any(isinstance(size, Sym) for size in sizes)


def reshape(x: Tensor, sizes: Sequence[Size]) -> Tensor:
    """`sizes` holds no -1."""
    if tuple(sizes) == x.shape:
        return x
    if x.constant is not None and is_static(*sizes):
        return constant(x.constant.reshape(list(sizes)))
    dynamic = [size for size in sizes if isinstance(size, Sym)]
    asked = list(sizes)
    if len(dynamic) == 1 and 0 not in sizes:
        asked[asked.index(dynamic[0])] = -1
    may_be_zero = any(symbols.extremes(size)[0] <= 0 for size in asked if size != -1)
    result = emit("Reshape", [x, ints(asked)], x.dtype, sizes, allowzero=int(may_be_zero))
    return result if x.number is None else with_number(result, x.number)


def flat(x: Tensor) -> Tensor:
    return reshape(x, [x.numel])


def unsqueeze(x: Tensor, dim: Number) -> Tensor:
    axis = x.axis(dim, 1)
    shape = [*x.shape[:axis], 1, *x.shape[axis:]]
    if x.constant is not None or x.number is not None:
        return reshape(x, shape)
    return emit("Unsqueeze", [x, ints([axis])], x.dtype, shape)


def squeeze(x: Tensor, axes: Sequence[int]) -> Tensor:
    shape = [size for axis, size in enumerate(x.shape) if axis not in axes]
    if not axes or x.constant is not None or any(x.shape[axis] != 1 for axis in axes):
        return reshape(x, shape)
    return emit("Squeeze", [x, ints(axes)], x.dtype, shape)


def along(x: Tensor, axis: int, rank: int) -> Tensor:
    """A vector, shaped to broadcast along one axis."""
    return reshape(x, [x.numel, *[1] * (rank - axis - 1)])


def permute(x: Tensor, dims: Sequence[Number]) -> Tensor:
    order = [x.axis(dim) for dim in dims]
    if order == sorted(order):
        return x
    if x.constant is not None:
        return constant(x.constant.permute(order))
    return emit("Transpose", [x], x.dtype, [x.shape[axis] for axis in order], perm=order)


def transpose(x: Tensor, first: Number = -2, second: Number = -1) -> Tensor:
    swap = {x.axis(first): x.axis(second), x.axis(second): x.axis(first)}
    return permute(x, [swap.get(axis, axis) for axis in range(x.rank)])


def move(x: Tensor, source: int, destination: int) -> Tensor:
    order = [axis for axis in range(x.rank) if axis != x.axis(source)]
    order.insert(x.axis(destination), x.axis(source))
    return permute(x, order)


def expand(x: Tensor, sizes: Sequence[Size]) -> Tensor:
    if tuple(sizes) == x.shape:
        return x
    return emit("Expand", [x.widened(), ints(sizes)], x.widened().dtype, sizes).to(x.dtype)


def broadcast(*tensors: Tensor) -> list[Tensor]:
    shape = broadcast_shape(*(tensor.shape for tensor in tensors))
    return [expand(tensor, shape) for tensor in tensors]


def full(sizes: Sequence[Size], value: Operand, dtype: torch.dtype) -> Tensor:
    return expand(as_tensor(value, dtype), sizes)


def arange(count: Size, dtype: torch.dtype = torch.int64) -> Tensor:
    if is_static(count):
        return constant(torch.arange(count).to(dtype))
    return emit("Range", [scalar(0), scalar(count), scalar(1)], torch.int64, [count]).to(dtype)


def narrow(x: Tensor, dim: Number, start: Size, length: Size, step: Size = 1) -> Tensor:
    """`length` elements from `start`, which are all inside the axis."""
    axis = x.axis(dim)
    if length == x.shape[axis] and step == 1:
        return x
    end = start + length * step
    if x.constant is not None and is_static(start, end, step):
        return constant(x.constant[(slice(None),) * axis + (slice(start, end, step),)])
    bounds = [ints([size]) for size in (start, end, axis, step)]
    return emit("Slice", [x, *bounds], x.dtype, x.resized(axis, length))


def take(x: Tensor, dim: Number, index: Operand) -> Tensor:
    """Replaces the axis with the index's axes."""
    axis, index = x.axis(dim), as_tensor(index, torch.int64)
    shape = [*x.shape[:axis], *index.shape, *x.shape[axis + 1 :]]
    if x.constant is not None and index.constant is not None:
        return constant(x.constant[(slice(None),) * axis + (index.constant,)])
    return emit("Gather", [x, index], x.dtype, shape, axis=axis)


def gather(x: Tensor, dim: Number, index: Tensor) -> Tensor:
    return emit(
        "GatherElements", [x, index.to(torch.int64)], x.dtype, index.shape, axis=x.axis(dim)
    )


def scatter(x: Tensor, dim: Number, index: Tensor, source: Tensor, how: str = "none") -> Tensor:
    inputs = [x.widened(), index.to(torch.int64), source.to(x.dtype).widened()]
    reduction = {} if how == "none" else {"reduction": how}
    result = emit(
        "ScatterElements", inputs, inputs[0].dtype, x.shape, axis=x.axis(dim), **reduction
    )
    return result.to(x.dtype)


def put(x: Tensor, dim: Number, index: Tensor, source: Tensor, how: str = "none") -> Tensor:
    """Writes whole slices: the inverse of `take` with a vector of indices."""
    axis = x.axis(dim)
    shape = x.resized(axis, index.numel)
    return scatter(x, axis, expand(along(index, axis, x.rank), shape), expand(source, shape), how)


def cat(tensors: Sequence[Tensor], dim: Number = 0) -> Tensor:
    dtype = tensors[0].dtype
    for tensor in tensors:
        dtype = torch.promote_types(dtype, tensor.dtype)
    # torch ignores an empty vector, whatever the rank of the others.
    tensors = [tensor for tensor in tensors if tensor.shape != (0,)] or tensors[:1]
    axis = tensors[0].axis(dim)
    parts = [t.to(dtype) for t in tensors if t.shape[axis] != 0] or [tensors[0].to(dtype)]
    if len(parts) == 1:
        return parts[0]
    if all(part.constant is not None for part in parts):
        return constant(torch.cat([p.constant for p in parts if p.constant is not None], axis))
    columns = zip(*(part.shape for part in parts), strict=True)
    shape = [min(sizes, key=lambda size: isinstance(size, Sym)) for sizes in columns]
    shape[axis] = sum(part.shape[axis] for part in parts)
    return emit("Concat", parts, dtype, shape, axis=axis)


def stack(tensors: Sequence[Tensor], dim: Number = 0) -> Tensor:
    return cat([unsqueeze(tensor, dim) for tensor in tensors], dim)


def pad(
    x: Tensor, pads: Sequence[tuple[Size, Size]], value: Number = 0, mode: str = "constant"
) -> Tensor:
    """`pads` is for the last axes, in their order. A negative pad crops."""
    pads = [*[(0, 0)] * (x.rank - len(pads)), *pads]
    if all(pair == (0, 0) for pair in pads):
        return x
    wide, shape = x.widened(), [size + a + b for size, (a, b) in zip(x.shape, pads, strict=True)]
    amounts = ints([pair[end] for end in (0, 1) for pair in pads])
    filler = scalar(value, x.dtype).widened() if mode == "constant" else None
    return emit("Pad", [wide, amounts, filler], wide.dtype, shape, mode=mode).to(x.dtype)


def axes_of(x: Tensor, dims: Number | Sequence[Number] | None) -> list[int]:
    """No dims means all of them."""
    dims = [dims] if symbols.is_number(dims) else dims
    return sorted({x.axis(dim) for dim in dims}) if dims and x.rank else list(range(x.rank))


def reduce(
    op: str, x: Tensor, dims: Number | Sequence[Number] | None, keep: bool = False
) -> Tensor:
    if not (axes := axes_of(x, dims)):
        return x
    if op == "ReduceMean" and not all(known(x.shape[axis] > 0) for axis in axes):
        count = symbols.product(x.shape[axis] for axis in axes)
        return binary("Div", reduce("ReduceSum", x, axes, keep), count)
    wide = x.widened()
    shape = [1 if a in axes else size for a, size in enumerate(x.shape) if keep or a not in axes]
    return emit(op, [wide, ints(axes)], wide.dtype, shape, keepdims=int(keep)).to(x.dtype)


def total(x: Tensor, dims: Number | Sequence[Number] | None, keep: bool = False) -> Tensor:
    return reduce("ReduceSum", x if x.is_float else x.to(torch.int64), dims, keep)


def mean(x: Tensor, dims: Number | Sequence[Number] | None, keep: bool = False) -> Tensor:
    return reduce("ReduceMean", x, dims, keep)


def running_sum(x: Tensor, dim: Number) -> Tensor:
    x = x if x.is_float else x.to(torch.int64)
    return emit("CumSum", [x, scalar(x.axis(dim))], x.dtype, x.shape) if x.rank else x


def clamp(x: Tensor, low: Operand = None, high: Operand = None) -> Tensor:
    x = x if low is None else binary("Max", x, low)
    return x if high is None else binary("Min", x, high)


def matmul(a: Tensor, b: Tensor) -> Tensor:
    batch = broadcast_shape(a.shape[:-2], b.shape[:-2])
    shape = [*batch, *a.shape[-2:-1], *(b.shape[-1:] if b.rank > 1 else [])]
    return emit("MatMul", [a.widened(), b.widened()], a.widened().dtype, shape).to(a.dtype)


def mix(x: Tensor, axis: int, matrix: Tensor) -> Tensor:
    """Applies a matrix of [new size, old size] along one axis."""
    matrix = matrix.to(x.dtype)
    if x.axis(axis) == x.rank - 2:
        return matmul(matrix, x)
    return move(matmul(move(x, axis, -1), transpose(matrix)), -1, axis)


def taps(x: Tensor, axis: int, starts: Tensor, ends: Tensor, most: Size) -> Tensor:
    """Replaces the axis with [most, windows]: each window's elements, and then zeros.

    A matrix product could weigh them too, but would spread a NaN or an infinity along the axis.
    """
    places = starts + unsqueeze(arange(most), 1)
    is_inside = (places >= 0) & (places < clamp(ends, None, x.shape[axis]))
    padded = pad(x, [(0, 1), *[(0, 0)] * (x.rank - axis - 1)])
    return take(padded, axis, where(is_inside, places, x.shape[axis]))


def most_of(size: Size) -> int | None:
    most = symbols.extremes(size)[1]
    return None if math.isinf(most) else int(most)
