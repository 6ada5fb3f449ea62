"""NonZero and Compress. A running sum of the mask gives each kept element its slot."""

from __future__ import annotations

import torch

from modelkiln.repairs.padding import counts
from modelkiln.repairs.padding.call import Call, handles
from modelkiln.repairs.padding.consumers.reshaping import reshaped
from modelkiln.repairs.padding.values import Padded, filled, fit, padded, pinned, places, rows
from modelkiln.tensors import arrays, symbols
from modelkiln.tensors.tensor import Size, Tensor, binary, where


def compacted(mask: Tensor, among: Size) -> tuple[Tensor, Size]:
    """The places of a vector's true elements, and how many there are.

    The other places follow them, so that no two elements are scattered to one slot.
    """
    mask = pinned(mask, 0)
    every, before = places(mask.shape[0]), arrays.running_sum(mask, 0)
    total = arrays.take(before, 0, mask.shape[0] - 1)
    slots = where(mask, before - 1, total + every - before)
    count = counts.kept(total, among)
    return fit(arrays.scatter(every, 0, slots, every), 0, counts.capacity(count)), count


def coordinates(index: Tensor, shape: tuple[Size, ...]) -> list[Tensor]:
    found = []
    for size in reversed(shape[1:]):
        rest = binary("Div", index, length := symbols.maximum(size, 1))
        found.append(index - rest * length)
        index = rest
    return [index, *reversed(found)]


@handles("NonZero")
def nonzero(call: Call) -> Padded:
    x = call[0]
    if not x.rank:
        raise call.decline("its operand has no axes")
    mask = filled(x, 0)
    mask = mask if mask.dtype == torch.bool else ~mask.equals(0)
    index, count = compacted(arrays.flat(mask), symbols.product(x.sizes))
    return padded(arrays.stack(coordinates(index, mask.shape), 0), [x.rank, count])


@handles("Compress")
def compress(call: Call) -> Padded:
    x = call[0]
    if call.attribute("axis") is None:
        x = reshaped(x, [symbols.product(x.sizes)])
    axis = call.axis(rank=x.rank)
    mask = filled(call[1], False)
    among = counts.smaller(x.sizes[axis], call[1].sizes[0])
    index, count = compacted(mask & (places(mask.shape[0]) < x.sizes[axis]), among)
    return padded(rows(x.tensor, axis, index), x.resized(axis, count))
