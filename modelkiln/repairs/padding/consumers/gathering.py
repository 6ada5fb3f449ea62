"""Gathers. An index in a padded row may be anything, so every index is kept inside the tensor."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from modelkiln.repairs.padding.call import Call, handles
from modelkiln.repairs.padding.counts import is_count, ledger
from modelkiln.repairs.padding.values import (
    Padded,
    common,
    fitted,
    inside,
    matched,
    padded,
    positive,
    readable,
    rows,
)
from modelkiln.tensors import arrays, symbols
from modelkiln.tensors.tensor import Size, Tensor, where


@handles("Gather")
def gather(call: Call) -> Padded | Sequence[Padded]:
    x, index, axis = call[0], call[1], call.axis()
    sizes = [*x.sizes[:axis], *index.sizes, *x.sizes[axis + 1 :]]
    if axis not in x.padded_axes and not index.padded_axes and _is_in_range(index, x.sizes[axis]):
        return call.again(call.tensors, sizes)
    return padded(rows(x.tensor, axis, positive(index, x.sizes[axis])), sizes)


def _is_in_range(index: Padded, size: Size) -> bool:
    low, high = index.spans[0].ends
    is_known = not index.from_data and max(-low, high + 1) <= symbols.extremes(size)[0]
    return is_known or ledger().is_wanted is True


@handles("GatherElements")
def gather_elements(call: Call) -> Sequence[Padded]:
    x, index, axis = call[0], call[1], call.axis()
    tensor = readable(x.tensor, axis)
    shape = [
        index.tensor.shape[a] if a != axis and (is_count(own) or is_count(other)) else length
        for a, (own, other, length) in enumerate(
            zip(x.sizes, index.sizes, tensor.shape, strict=True)
        )
    ]
    safe = inside(positive(index, x.sizes[axis]), shape[axis])
    return call.again([fitted(tensor, shape), safe], index.sizes)


@handles("GatherND")
def gather_nd(call: Call) -> Sequence[Padded]:
    x, index, batch = call[0], call[1], call.attribute("batch_dims")
    front = [common(pair) for pair in zip(x.sizes[:batch], index.sizes, strict=False)]
    sizes = [*front, *index.sizes[batch:]]
    tensor, found = matched(x, [*front, *x.sizes[batch:]]).tensor, []
    for axis, column in enumerate(columns(call, matched(index, sizes), x.sizes[batch:]), batch):
        tensor = readable(tensor, axis)
        found.append(inside(column, tensor.shape[axis]))
    sizes = [*sizes[:-1], *x.sizes[batch + len(found) :]]
    return call.again([tensor, arrays.stack(found, -1)], sizes)


def columns(call: Call, index: Padded, sizes: Sequence[Size]) -> list[Tensor]:
    """The index of a GatherND or a ScatterND, as one that is not negative for each axis."""
    if not arrays.is_static(index.sizes[-1]):
        raise call.decline("the number of axes that it indexes is not fixed")
    parts = [arrays.take(index.tensor.to(torch.int64), -1, n) for n in range(index.sizes[-1])]
    return [where(part < 0, part + size, part) for part, size in zip(parts, sizes, strict=False)]
