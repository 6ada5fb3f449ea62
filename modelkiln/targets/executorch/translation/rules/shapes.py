"""Operators that make tensors, or move their elements about."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from modelkiln.targets.executorch.translation.call import Call, rule
from modelkiln.targets.executorch.translation.ranges import (
    ceil_divided,
    holds,
    is_below,
    least,
    most,
)
from modelkiln.targets.executorch.translation.values import (
    Constant,
    Size,
    Untranslatable,
    Value,
    cast,
    eagerly,
    is_fixed,
    plain,
    shape_of,
    symbolic,
)

_FAR = 2**31 - 1
"""Exporters write this, or more, for the end of an axis."""


def now_if_fixed(*sizes: Size) -> AbstractContextManager[None]:
    return eagerly() if is_fixed(*sizes) else nullcontext()


def narrowed(x: Tensor, axis: int, start: Size, length: Size, step: int = 1) -> Tensor:
    """All the elements that it names must exist."""
    if step == 1 and holds(start == 0) and holds(length == x.shape[axis]):
        return x
    if step > 0 and not has_free_unbacked_symbols([start, length, x.shape[axis]]):
        end = start + (length if step == 1 else most((length - 1) * step + 1, 0))
        sliced: Tensor = torch.ops.aten.slice.Tensor(x, axis, start, end, step)
        return sliced
    with now_if_fixed(start, length):
        positions = torch.arange(length) * step + start
    return selected(x, axis, positions)


def selected(x: Tensor, axis: int, positions: Tensor) -> Tensor:
    """The kernel refuses an empty axis even when nothing is taken from it, so that gets a row."""
    if has_free_unbacked_symbols([x.shape[axis]]) and not holds(x.shape[axis] >= 1):
        x = torch.constant_pad_nd(x, [0, 0] * (x.ndim - 1 - axis % x.ndim) + [0, 1])
    return torch.index_select(x, axis, positions)


def padded(x: Tensor, before: Sequence[Size], after: Sequence[Size], fill: float = 0) -> Tensor:
    """On the last axes. A negative amount cuts."""
    amounts: list[Size] = []
    for axis, (low, high) in enumerate(zip(before, after, strict=True), x.ndim - len(before)):
        cut = most(-low, 0)
        x = narrowed(x, axis, cut, plain(x.shape[axis] - cut - most(-high, 0)))
        amounts = [most(low, 0), most(high, 0), *amounts]
    if all(holds(amount == 0) for amount in amounts):
        return x
    return torch.constant_pad_nd(x, amounts, fill)


def concatenated(parts: Sequence[Tensor], axis: int) -> Tensor:
    """The kernel counts an empty part as having no length, whichever of its axes is empty."""
    if len(parts) == 1:
        return parts[0]
    whole = torch.cat(list(parts), axis)
    others = (size for index, size in enumerate(whole.shape) if index != axis % whole.ndim)
    if all(holds(size >= 1) for size in others):
        return whole
    sizes = shape_of(parts[0])
    sizes[axis] = sum(part.shape[axis] for part in parts)
    return whole.flatten().view(sizes)


def stacked(parts: Sequence[Tensor], axis: int = 0) -> Tensor:
    return concatenated([part.unsqueeze(axis) for part in parts], axis)


@rule("Shape")
def shape(call: Call) -> Value:
    return symbolic(shape_of(call.value(0))[call.attribute("start") : call.attribute("end")])


@rule("Size")
def size(call: Call) -> Value:
    return symbolic(math.prod(shape_of(call.value(0))))


@rule("Reshape")
def reshape(call: Call) -> Tensor:
    x, sizes = call[0], call.sizes(1)
    if not call.attribute("allowzero"):
        sizes = [
            x.shape[i] if is_fixed(size) and not size else size for i, size in enumerate(sizes)
        ]
    if is_fixed(*sizes) and -1 not in sizes and not holds(x.numel() == math.prod(sizes)):
        # In a branch for one size, such as a batch of one, which the example may not have.
        x = narrowed(x.flatten(), 0, 0, math.prod(sizes))
    return x.reshape(sizes)


@rule("Flatten")
def flatten(call: Call) -> Tensor:
    sizes, axis = shape_of(call[0]), call.attribute("axis")
    return call[0].reshape(math.prod(sizes[:axis]), math.prod(sizes[axis:]))


@rule("Squeeze")
def squeeze(call: Call) -> Tensor:
    x, sizes = call[0], shape_of(call[0])
    if not call.has(1) and not all(is_fixed(size) or holds(size != 1) for size in sizes):
        raise Untranslatable("the number of axes of its result depends on a dynamic size")
    ones = [axis for axis, size in enumerate(sizes) if is_fixed(size) and size == 1]
    for axis in sorted((axis % x.ndim for axis in call.ints(1, ones)), reverse=True):
        x = x.squeeze(axis) if axis in ones else x.select(axis, 0)
    return x


@rule("Unsqueeze")
def unsqueeze(call: Call) -> Tensor:
    x, axes = call[0], call.ints(1)
    for axis in sorted(axis % (x.ndim + len(axes)) for axis in axes):
        x = x.unsqueeze(axis)
    return x


@rule("Transpose")
def transpose(call: Call) -> Tensor:
    return call[0].permute(call.attribute("perm") or [*reversed(range(call[0].ndim))])


@rule("Expand")
def expand(call: Call) -> Tensor:
    x, sizes = call[0], call.sizes(1)
    own, sizes = [1] * (len(sizes) - x.ndim) + shape_of(x), [1] * (x.ndim - len(sizes)) + sizes
    if len(own) == x.ndim and all(
        holds(b == 1) or holds(a == b) for a, b in zip(own, sizes, strict=True)
    ):
        return x
    return x.expand([a if holds(b == 1) else b for a, b in zip(own, sizes, strict=True)])


@rule("Tile")
def tile(call: Call) -> Tensor:
    return call[0].repeat(call.sizes(1))


@rule("Concat")
def concat(call: Call) -> Tensor:
    parts, axis = call.tensors(), call.attribute("axis")
    parts = [part for part in parts if not holds(part.shape[axis] == 0)] or parts[:1]
    return concatenated(parts, axis)


def pieces(x: Tensor, axis: int, lengths: Sequence[Size]) -> list[Tensor]:
    return [narrowed(x, axis, sum(lengths[:i]), length) for i, length in enumerate(lengths)]


@rule("Split")
def split(call: Call) -> tuple[Tensor, ...]:
    x, axis, count = call[0], call.attribute("axis"), len(call.node.outputs)
    each = ceil_divided(total := plain(x.shape[axis]), count)
    return tuple(
        pieces(x, axis, call.sizes(1, [each] * (count - 1) + [total - each * (count - 1)]))
    )


@rule("Slice")
def slice_(call: Call) -> Tensor:
    x, starts = call[0], call.sizes(1)
    axes, steps = call.ints(3, range(len(starts))), call.ints(4, [1] * len(starts))
    for axis, start, end, step in zip(axes, starts, call.sizes(2), steps, strict=True):
        total = plain(x.shape[axis])
        low, high = (0, total) if step > 0 else (-1, total - 1)
        start, end = _position(start, total, 0, high), _position(end, total, low, high)
        length = ceil_divided(most(end - start if step > 0 else start - end, 0), abs(step))
        x = narrowed(x, axis, start, length, step)
    return x


def _position(at: Size, total: Size, low: Size, high: Size) -> Size:
    if is_fixed(at) and abs(at) >= _FAR:
        return high if at > 0 else least(low, high)
    return least(most(plain(at + total * is_below(at, 0)), low), high)


@rule("Pad")
def pad(call: Call) -> Tensor:
    x, amounts, mode = call[0], call.sizes(1), call.attribute("mode")
    before, after = [0] * x.ndim, [0] * x.ndim
    for index, axis in enumerate(axes := call.ints(3, range(x.ndim))):
        before[axis], after[axis] = amounts[index], amounts[index + len(axes)]
    if mode == "constant":
        if not call.has(2) or call.constant(2) is not None:
            return padded(x, before, after, call.number(2, 0))
        inside = padded(torch.ones_like(x, dtype=torch.bool), before, after)
        return torch.where(inside, padded(x, before, after), call[2])
    for axis, (low, high, total) in enumerate(zip(before, after, shape_of(x), strict=True)):
        if holds(low == 0) and holds(high == 0):
            continue
        with now_if_fixed(low, high, total):
            at = torch.arange(total + low + high) - low
            if mode == "reflect":
                at = (total - 1) - torch.abs(torch.abs(at) - (total - 1))
            else:
                at = (
                    torch.remainder(at + total * most(low, 0), total)
                    if mode == "wrap"
                    else at.clamp(0, total - 1)
                )
        x = torch.index_select(x, axis, at)
    return x


@rule("ConstantOfShape")
def constant_of_shape(call: Call) -> Tensor:
    if (given := call.attribute("value")) is None:
        return torch.zeros(call.sizes(0))
    fill = Constant(given.numpy())
    return torch.full(call.sizes(0), fill.array.item(), dtype=fill.dtype)


@rule("Range")
def range_(call: Call) -> Tensor:
    [start], [limit], step, dtype = call.sizes(0), call.sizes(1), call.number(2), call[2].dtype
    if any(isinstance(number, float) and number % 1 for number in (start, limit, step)):
        length = max(math.ceil((call.number(1) - call.number(0)) / step), 0)
        return cast(torch.arange(length, dtype=torch.float64) * step + start, dtype)
    start, limit, step = plain(start), plain(limit), int(step)
    length = ceil_divided(most(limit - start if step > 0 else start - limit, 0), abs(step))
    steps = torch.arange(length) if step == 1 else torch.arange(length) * step
    return cast(steps if holds(start == 0) else steps + start, dtype)


def _above_diagonal(x: Tensor) -> Tensor:
    with now_if_fixed(*shape_of(x)[-2:]):
        return torch.arange(x.shape[-1]) - torch.arange(x.shape[-2]).unsqueeze(1)


@rule("EyeLike")
def eye_like(call: Call) -> Tensor:
    return cast(_above_diagonal(call[0]) == call.attribute("k"), call.type("dtype", call[0].dtype))


@rule("Trilu")
def trilu(call: Call) -> Tensor:
    offsets, k = _above_diagonal(call[0]), call[1] if call.has(1) else 0
    return call[0].masked_fill(offsets < k if call.attribute("upper") else offsets > k, 0)


@rule("DepthToSpace")
def depth_to_space(call: Call) -> Tensor:
    x, block = call[0], call.attribute("blocksize")
    if call.attribute("mode") == "DCR":
        x = x.unflatten(1, (block * block, -1)).transpose(1, 2).flatten(1, 2)
    return torch.pixel_shuffle(x, block)


@rule("SpaceToDepth")
def space_to_depth(call: Call) -> Tensor:
    block = call.attribute("blocksize")
    x = torch.pixel_unshuffle(call[0], block)
    moved: Tensor = x.unflatten(1, (-1, block * block)).transpose(1, 2).flatten(1, 2)
    return moved
