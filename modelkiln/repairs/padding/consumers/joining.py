"""Concat, Pad and Tile. What follows padded rows is moved up to follow the valid ones."""

from __future__ import annotations

from modelkiln.repairs.padding.call import Call, handles
from modelkiln.repairs.padding.counts import bounded, capacity
from modelkiln.repairs.padding.values import Padded, common, matched, padded, places, rows
from modelkiln.tensors import arrays, symbols
from modelkiln.tensors.tensor import Operand, Size, Tensor, binary, where


@handles("Concat")
def concat(call: Call) -> Padded:
    axis = call.axis()
    parts = [x for x in call.given if x.sizes[axis] != 0] or call.given[:1]
    sizes = [common(column) for column in zip(*(x.sizes for x in parts), strict=True)]
    parts = [matched(x, [*sizes[:axis], x.sizes[axis], *sizes[axis + 1 :]]) for x in parts]
    sizes[axis] = sum(x.sizes[axis] for x in parts)
    whole = arrays.cat([x.tensor for x in parts], axis)
    if any(axis in x.padded_axes for x in parts[:-1]):
        index = wanted = places(capacity(sizes[axis]))
        end: Operand = 0
        for x in parts[:-1]:
            end = end + x.sizes[axis]
            if axis in x.padded_axes:
                index = where(wanted < end, index, index + (x.tensor.shape[axis] - x.sizes[axis]))
        whole = rows(whole, axis, index)
    return padded(whole, sizes)


@handles("Tile")
def tile(call: Call) -> Padded:
    x = call[0]
    for axis, times in enumerate(call.numbers(1)):
        if times != 1:
            size = bounded(x.sizes[axis] * times)
            index = _wrapped(places(capacity(size)), x.sizes[axis])
            x = padded(rows(x.tensor, axis, index), x.resized(axis, size))
    return x


def _wrapped(index: Tensor, size: Size) -> Tensor:
    return binary("Mod", index, symbols.maximum(size, 1))


@handles("Pad")
def pad(call: Call) -> Padded:
    x, amounts, mode = call[0], call.numbers(1), call.attribute("mode")
    axes = call.ints(3) or range(x.rank)
    filler = 0 if (given := call.optional(2)) is None else arrays.reshape(given.tensor, [])
    for axis, before, after in zip(axes, amounts, amounts[len(axes) :], strict=False):
        if before == after == 0:
            continue
        axis, own = axis % x.rank, x.sizes[axis]
        if mode != "constant" and not symbols.known(symbols.both(before >= 0, after >= 0)):
            raise call.decline("it may crop as well as pad")
        size = bounded(own + before + after)
        index = places(capacity(size)) - before
        if mode == "reflect":
            index = (own - 1) - abs((own - 1) - abs(index))
        elif mode != "constant":
            index = _wrapped(index, own) if mode == "wrap" else arrays.clamp(index, 0, own - 1)
        tensor = rows(x.tensor, axis, index)
        if mode == "constant":
            is_own = arrays.along((index >= 0) & (index < own), axis, x.rank)
            tensor = where(is_own, tensor, filler, x.dtype)
        x = padded(tensor, x.resized(axis, size))
    return x
