"""Operators that move elements without computing on them."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import torch

from modelkiln.tensors import arrays, symbols
from modelkiln.tensors.composites import DynamicList
from modelkiln.tensors.errors import NoRule, Raised
from modelkiln.tensors.operators.registry import RULES, each_axis, rule
from modelkiln.tensors.symbols import Number, Sym, equal, maximum, minimum, product, static
from modelkiln.tensors.tensor import Size, Tensor, binary, emit, ints, item, where

CHUNK_SCHEMA = "aten::chunk(Tensor(a -> *) self, int chunks, int dim=0) -> Tensor(a)[]"
Pieces = list[Tensor] | DynamicList

RULES |= {
    "view_as": lambda x, other: arrays.reshape(x, other.shape),
    "reshape_as": lambda x, other: arrays.reshape(x, other.shape),
    "expand_as": lambda x, other: arrays.expand(x, other.shape),
    "broadcast_tensors": lambda tensors: arrays.broadcast(*tensors),
    "unsqueeze": arrays.unsqueeze,
    "permute": arrays.permute,
    "transpose": arrays.transpose,
    "t": arrays.transpose,
    "mT": arrays.transpose,
    "numpy_T": lambda x: arrays.permute(x, range(x.rank)[::-1]),
}


def _inferred(sizes: Sequence[Size], total: Size) -> list[Size]:
    if -1 not in sizes:
        return list(sizes)
    if (others := product(size for size in sizes if size != -1)) == 0:
        raise Raised("the size to infer is ambiguous")
    return [total // others if size == -1 else size for size in sizes]


@rule("view", "reshape", "_unsafe_view")
def reshape(x: Tensor, sizes: Sequence[Size]) -> Tensor:
    return arrays.reshape(x, _inferred(sizes, x.numel))


@rule("view.dtype")
def view_as_type(x: Tensor, dtype: torch.dtype) -> Tensor:
    if dtype != x.dtype:
        raise NoRule("it reads the bits of one type as another")
    return x


@rule("flatten")
def flatten(x: Tensor, start: Number = 0, end: Number = -1) -> Tensor:
    first, last = x.axis(start), x.axis(end) + 1
    return arrays.reshape(x, [*x.shape[:first], product(x.shape[first:last]), *x.shape[last:]])


@rule("unflatten")
def unflatten(x: Tensor, dim: Number, sizes: Sequence[Size]) -> Tensor:
    axis = x.axis(dim)
    return arrays.reshape(
        x, [*x.shape[:axis], *_inferred(sizes, x.shape[axis]), *x.shape[axis + 1 :]]
    )


@rule("squeeze")
def squeeze(x: Tensor, dims: Number | Sequence[Number] | None = None) -> Tensor:
    axes = arrays.axes_of(x, dims) if dims != [] else []
    return arrays.squeeze(x, [axis for axis in axes if equal(x.shape[axis], 1)])


@rule("expand", "broadcast_to")
def expand(x: Tensor, sizes: Sequence[Size], implicit: bool = False) -> Tensor:
    own = [*[1] * (len(sizes) - x.rank), *x.shape]
    return arrays.expand(
        x, [old if new == -1 else new for old, new in zip(own, sizes, strict=True)]
    )


@rule("prims::broadcast_in_dim")
def broadcast_in_dim(x: Tensor, shape: Sequence[Size], kept: Sequence[int]) -> Tensor:
    own = dict(zip(kept, x.shape, strict=True))
    return arrays.expand(arrays.reshape(x, [own.get(a, 1) for a in range(len(shape))]), shape)


@rule("repeat")
def repeat(x: Tensor, times: Sequence[Size]) -> Tensor:
    x = arrays.reshape(x, [*[1] * (len(times) - x.rank), *x.shape])
    shape = [size * count for size, count in zip(x.shape, times, strict=True)]
    return emit("Tile", [x, ints(times)], x.dtype, shape) if x.rank else x


@rule("meshgrid")
def meshgrid(vectors: Sequence[Tensor], indexing: str = "ij") -> list[Tensor]:
    axes = list(range(len(vectors)))
    if indexing == "xy":
        axes[:2] = axes[:2][::-1]
    return arrays.broadcast(
        *(arrays.along(v, a, len(axes)) for v, a in zip(vectors, axes, strict=True))
    )


@rule("select")
def select(x: Tensor, dim: Number, index: Number) -> Tensor:
    size = x.shape[x.axis(dim)]
    if symbols.known(symbols.either(index >= size, index < -size)):
        raise Raised("index out of range")
    return arrays.take(x, dim, index)


def _clipped(index: Number | None, size: Size, default: Size) -> Size:
    if index is None:
        return default
    if not isinstance(index, Sym) and index > 2**60:
        return size
    return minimum(maximum(symbols.select(index < 0, index + size, index), 0), size)


@rule("slice")
def slice_(
    x: Tensor, dim: Number = 0, start: Number = None, end: Number = None, step: Number = 1
) -> Tensor:
    size = x.shape[x.axis(dim)]
    start, end = _clipped(start, size, 0), _clipped(end, size, size)
    return arrays.narrow(x, dim, start, symbols.ceil_divide(maximum(end - start, 0), step), step)


@rule("narrow")
def narrow(x: Tensor, dim: Number, start: Number | Tensor, length: Size) -> Tensor:
    start = item(start) if isinstance(start, Tensor) else start
    return arrays.narrow(x, dim, _clipped(start, x.shape[x.axis(dim)], 0), length)


@rule("split", "split_with_sizes", "unsafe_split")
def split(x: Tensor, sizes: Size | Sequence[Size], dim: Number = 0) -> Pieces:
    total = x.shape[x.axis(dim)]
    if symbols.is_number(sizes):
        count = symbols.simplest(maximum(symbols.ceil_divide(total, sizes), 1))
        if isinstance(count, Sym):
            return DynamicList.split(x, x.axis(dim), sizes)
        sizes = [*[sizes] * (count - 1), total - sizes * (count - 1)]
    starts = itertools.accumulate(sizes, initial=0)
    return [arrays.narrow(x, dim, start, size) for start, size in zip(starts, sizes, strict=False)]


@rule("chunk", "unsafe_chunk")
def chunk(x: Tensor, chunks: Number, dim: Number = 0) -> Pieces:
    if (total := x.shape[x.axis(dim)]) == 0:
        return [x] * static(chunks)
    return split(x, symbols.ceil_divide(total, chunks), dim)


@rule("tensor_split")
def tensor_split(x: Tensor, cuts: Size | Sequence[Size] | Tensor, dim: Number = 0) -> list[Tensor]:
    if isinstance(cuts, Tensor):
        cuts = (
            [item(arrays.take(cuts, 0, i)) for i in range(cuts.numel)] if cuts.rank else item(cuts)
        )
    if symbols.is_number(cuts):
        total, count = x.shape[x.axis(dim)], static(cuts)
        cuts = [i * (total // count) + minimum(total % count, i) for i in range(1, count)]
    return [slice_(x, dim, start, end) for start, end in itertools.pairwise([0, *cuts, None])]


@rule("unbind")
def unbind(x: Tensor, dim: Number = 0) -> Pieces:
    if isinstance(count := symbols.simplest(x.shape[x.axis(dim)]), Sym):
        return DynamicList.split(x, x.axis(dim), None)
    return [arrays.take(x, dim, index) for index in range(count)]


@rule("cat", "concat", "concatenate")
def cat(tensors: Pieces, dim: Number = 0) -> Tensor:
    if isinstance(tensors, DynamicList):
        return tensors.joined(dim, stacked=False)
    return arrays.cat(_not_empty(tensors), dim)


@rule("stack")
def stack(tensors: Pieces, dim: Number = 0) -> Tensor:
    if isinstance(tensors, DynamicList):
        return tensors.joined(dim, stacked=True)
    return arrays.stack(_not_empty(tensors), dim)


def _not_empty(tensors: list[Tensor]) -> list[Tensor]:
    if not tensors:
        raise Raised("there is nothing to join")
    return tensors


@rule("flip", "prims::rev")
def flip(x: Tensor, dims: Sequence[Number]) -> Tensor:
    if not dims or not x.rank or x.numel == 0:
        return x
    axes = arrays.axes_of(x, dims)
    starts, ends = ints([-1] * len(axes)), ints([-(2**63) + 1] * len(axes))
    return emit("Slice", [x, starts, ends, ints(axes), starts], x.dtype, x.shape)


@rule("roll")
def roll(x: Tensor, shifts: Sequence[Number], dims: Sequence[Number] = ()) -> Tensor:
    if not dims:
        return arrays.reshape(roll(arrays.flat(x), shifts, [0]), x.shape)
    for shift, dim in zip(shifts, dims, strict=True):
        size = x.shape[x.axis(dim)]
        if (moved := shift % maximum(size, 1)) != 0:
            parts = [
                arrays.narrow(x, dim, size - moved, moved),
                arrays.narrow(x, dim, 0, size - moved),
            ]
            x = arrays.cat(parts, dim)
    return x


def windows(count: Size, size: Size, step: Size, dilation: Size = 1) -> Tensor:
    """The indices of sliding windows, as [count, size]."""
    starts = arrays.unsqueeze(arrays.arange(count), 1) * step
    return binary("Add", starts, arrays.arange(size) * dilation)


@rule("unfold")
def unfold(x: Tensor, dim: Number, size: Size, step: Size) -> Tensor:
    axis = x.axis(dim)
    if not x.rank:
        return arrays.narrow(arrays.flat(x), 0, 0, size)
    taken = arrays.take(x, axis, windows((x.shape[axis] - size) // step + 1, size, step))
    return arrays.move(taken, axis + 1, -1)


@rule("diagonal")
def diagonal(x: Tensor, offset: Number = 0, first: Number = 0, second: Number = 1) -> Tensor:
    pair = [x.axis(first), x.axis(second)]
    rows, columns = (x.shape[axis] for axis in pair)
    row, column = maximum(-offset, 0), maximum(offset, 0)
    count = maximum(minimum(rows - row, columns - column), 0)
    x = flatten(arrays.permute(x, [*(a for a in range(x.rank) if a not in pair), *pair]), -2)
    return arrays.take(x, -1, arrays.arange(count) * (columns + 1) + (row * columns + column))


@rule("diag_embed")
def diag_embed(x: Tensor, offset: Number = 0, first: Number = -2, second: Number = -1) -> Tensor:
    x = arrays.pad(x, [(maximum(offset, 0), maximum(-offset, 0))])
    square = arrays.expand(arrays.unsqueeze(x, -2), [*x.shape, x.shape[-1]])
    square = where(_above_diagonal(square).equals(offset), square, 0, x.dtype)
    others = iter(range(x.rank - 1))
    places = {square.axis(first): -2, square.axis(second): -1}
    return arrays.permute(square, [places.get(a) or next(others) for a in range(square.rank)])


@rule("diag")
def diag(x: Tensor, offset: Number = 0) -> Tensor:
    return diag_embed(x, offset) if x.rank == 1 else diagonal(x, offset)


def _above_diagonal(x: Tensor) -> Tensor:
    return arrays.arange(x.shape[-1]) - arrays.unsqueeze(arrays.arange(x.shape[-2]), 1)


RULES["tril"] = lambda x, offset=0: where(_above_diagonal(x) <= offset, x, 0, x.dtype)
RULES["triu"] = lambda x, offset=0: where(_above_diagonal(x) >= offset, x, 0, x.dtype)


@rule("pad")
def pad(x: Tensor, amounts: Sequence[Size], mode: str = "constant", value: Number = None) -> Tensor:
    pairs = list(zip(amounts[::2], amounts[1::2], strict=True))[::-1]
    if mode == "constant":
        return arrays.pad(x, pairs, 0 if value is None else value)
    if mode != "circular" and all(symbols.known(amount >= 0) for amount in amounts):
        return arrays.pad(x, pairs, mode="edge" if mode == "replicate" else mode)
    for axis, (before, after) in enumerate(pairs, x.rank - len(pairs)):
        if mode == "circular":  # torch crops first, and wraps what is left
            cuts = [maximum(-before, 0), maximum(-after, 0)]
            x = arrays.narrow(x, axis, cuts[0], x.shape[axis] - sum(cuts))
            before, after = before + cuts[0], after + cuts[1]
        size = x.shape[axis]
        places = arrays.arange(size + before + after) - before
        if mode == "circular":
            places = binary("Mod", places, size)
        elif mode == "reflect":
            places = size - 1 - abs(size - 1 - abs(places))
        x = arrays.take(x, axis, arrays.clamp(places, 0, size - 1))
    return x


RULES["constant_pad_nd"] = lambda x, amounts, value=0: pad(x, amounts, "constant", value)
for _count in (1, 2, 3):
    for _name, _mode in (("reflection", "reflect"), ("replication", "replicate")):
        RULES[f"{_name}_pad{_count}d"] = lambda x, amounts, mode=_mode, count=_count: pad(
            x, each_axis(amounts, 2 * count), mode
        )


@rule("pixel_shuffle")
def pixel_shuffle(x: Tensor, factor: Number) -> Tensor:
    *batch, channels, height, width = x.shape
    factor, x = static(factor), arrays.reshape(x, [product(batch), channels, height, width])
    shape = [channels // factor**2, height * factor, width * factor]
    if x.dtype != torch.float32:  # runtimes have DepthToSpace for few types
        cells = arrays.reshape(x, [x.shape[0] * shape[0], factor, factor, height, width])
        return arrays.reshape(arrays.permute(cells, [0, 3, 1, 4, 2]), [*batch, *shape])
    moved = emit("DepthToSpace", [x], x.dtype, [x.shape[0], *shape], blocksize=factor, mode="CRD")
    return arrays.reshape(moved, [*batch, *shape])


@rule("pixel_unshuffle")
def pixel_unshuffle(x: Tensor, factor: Number) -> Tensor:
    *batch, channels, height, width = x.shape
    height, width = height // factor, width // factor
    cells = arrays.reshape(x, [product(batch) * channels, height, factor, width, factor])
    shape = [*batch, channels * factor * factor, height, width]
    return arrays.reshape(arrays.permute(cells, [0, 2, 4, 1, 3]), shape)


@rule("channel_shuffle", "native_channel_shuffle")
def channel_shuffle(x: Tensor, groups: Size) -> Tensor:
    return flatten(arrays.transpose(unflatten(x, 1, [groups, x.shape[1] // groups]), 1, 2), 1, 2)
