"""Scatters. Padded updates go to spare rows past the tensor's end, which are then cut off."""

from __future__ import annotations

from dataclasses import replace

from modelkiln.repairs.padding.call import Call, copy, handles
from modelkiln.repairs.padding.consumers.gathering import columns
from modelkiln.repairs.padding.counts import is_count
from modelkiln.repairs.padding.values import (
    Padded,
    common,
    filled,
    fit,
    fitted,
    inside,
    matched,
    padded,
    positive,
    readable,
    valid,
)
from modelkiln.tensors import arrays, symbols
from modelkiln.tensors.tensor import Tensor, where, wrap


@handles("ScatterElements")
def scatter_elements(call: Call) -> Padded:
    x, axis = call[0], call.axis()
    sizes = [common(pair) for pair in zip(call[1].sizes, call[2].sizes, strict=True)]
    index, updates = matched(call[1], sizes), matched(call[2], sizes)
    shape, length = list(x.tensor.shape), x.tensor.shape[axis]
    for other, (own, size) in enumerate(zip(x.sizes, sizes, strict=True)):
        if is_count(own) or is_count(size):  # no axis of the index may be the longer one
            shape[other] = symbols.maximum(shape[other], index.tensor.shape[other])
    places = inside(positive(replace(index, spans=call[1].spans), x.sizes[axis]), length + 1)
    if (mask := valid(index)) is not None:
        places = where(mask, places, length)
    shape[axis] = length + 1 if _reduces(call) else symbols.maximum(shape[axis], length + 1)
    return _scattered(call, fitted(_without_nan(call), shape), places, filled(updates, 0))


@handles("ScatterND")
def scatter_nd(call: Call) -> Padded:
    x, front = call[0], call[1].rank - 1
    sizes = [common(pair) for pair in zip(call[1].sizes[:-1], call[2].sizes, strict=False)]
    index = matched(call[1], [*sizes, call[1].sizes[-1]])
    first, *rest = columns(call, index, x.sizes)
    tensor, length = _without_nan(call), x.tensor.shape[0]
    for axis in range(1, 1 + len(rest)):
        tensor = readable(tensor, axis)
    first = inside(first, length + 1)
    if (mask := valid(Padded(first, index.sizes[:front]))) is not None:
        first = where(mask, first, length)
    rest = [inside(column, size) for column, size in zip(rest, tensor.shape[1:], strict=False)]
    updates = filled(matched(call[2], [*sizes, *x.sizes[1 + len(rest) :]]), 0)
    updates = fitted(updates, [*updates.shape[:front], *tensor.shape[1 + len(rest) :]])
    return _scattered(call, fit(tensor, 0, length + 1), arrays.stack([first, *rest], -1), updates)


def _reduces(call: Call) -> bool:
    return bool(call.attribute("reduction") != "none")


def _without_nan(call: Call) -> Tensor:
    """A later repair may turn a reduction into a product, through which padding would leak."""
    return filled(call[0], 0) if _reduces(call) else call[0].tensor


def _scattered(call: Call, x: Tensor, index: Tensor, updates: Tensor) -> Padded:
    [result] = copy(call.node, [x.value, index.value, updates.value])
    return padded(wrap(result, x.shape), call[0].sizes)
