"""Unique. In sorted order, the distinct values are those that differ from the one before.

Whole rows are put in order by comparing every pair, which takes quadratic memory.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch

from modelkiln.repairs.padding import counts
from modelkiln.repairs.padding.call import Call, handles
from modelkiln.repairs.padding.consumers.reshaping import reshaped
from modelkiln.repairs.padding.consumers.sorting import first_places, sort_key
from modelkiln.repairs.padding.sources.selection import compacted
from modelkiln.repairs.padding.values import Padded, inside, padded, pinned, places, rows, within
from modelkiln.tensors import arrays, symbols
from modelkiln.tensors.tensor import Size, Tensor, where

_MOST_COLUMNS = 64


@handles("Unique")
def unique(call: Call) -> Sequence[Padded]:
    x = call[0]
    if call.attribute("axis") is None:
        x = reshaped(x, [symbols.product(x.sizes)])
    axis = call.axis(rank=x.rank)
    call.only_along(x, [axis])
    size, whole = x.sizes[axis], pinned(x.tensor, axis)
    length, table = whole.shape[axis], arrays.move(whole, axis, 0)
    table = arrays.reshape(table, [length, symbols.product(table.shape[1:])]).widened()
    if not arrays.is_static(table.shape[1]) or table.shape[1] > _MOST_COLUMNS:
        raise call.decline(f"its rows have a dynamic length, or more than {_MOST_COLUMNS} elements")
    every = places(length)
    order = _order(table, size)
    ordered = arrays.take(table, 0, order)
    differs = arrays.total(~ordered.equals(rows(ordered, 0, every - 1)), 1) > 0
    is_new = (differs | every.equals(0)) & (every < size)
    starts, count = compacted(is_new, size)
    groups = places(starts.shape[0])
    inverse = arrays.scatter(every, 0, order, arrays.running_sum(is_new, 0) - 1)
    amounts = where(groups + 1 < count, rows(starts, 0, groups + 1), size) - starts
    picks = arrays.take(order, 0, starts)
    is_sorted = call.attribute("sorted")
    if not is_sorted or call.wants(1):
        # TopK need not keep equal elements in their order, so the first of each is sought.
        owners = where(every < size, inside(inverse, length), length)
        picks = arrays.scatter(
            arrays.full([length + 1], length, torch.int64), 0, owners, every, "min"
        )
        picks = arrays.narrow(picks, 0, 0, groups.shape[0])
    if not is_sorted:
        seen = first_places(
            sort_key(picks, groups < count, largest=False), 0, groups.shape[0], False
        )
        picks, amounts = arrays.take(picks, 0, seen), arrays.take(amounts, 0, seen)
        inverse = rows(arrays.scatter(groups, 0, seen, groups), 0, inverse)
    values = padded(rows(whole, axis, picks), x.resized(axis, count))
    return values, padded(picks, [count]), padded(inverse, [size]), padded(amounts, [count])


def _order(table: Tensor, size: Size) -> Tensor:
    """The places of the rows from least to greatest, with the padding last."""
    length, columns = table.shape
    key = sort_key(table, within(table, 0, size), largest=False)
    if columns == 1:
        return first_places(arrays.flat(key), 0, length, False)
    counts.afford(length**2, torch.int32.itemsize)
    every = places(length)
    is_before = arrays.unsqueeze(every, 1) < every
    for index in reversed(range(columns)):
        column = arrays.take(key, 1, index)
        other = arrays.unsqueeze(column, 1)
        is_before = (other < column) | (other.equals(column) & is_before)
    return arrays.scatter(every, 0, arrays.reduce("ReduceSum", is_before.widened(), 0), every)
