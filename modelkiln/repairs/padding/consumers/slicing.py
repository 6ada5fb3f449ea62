"""Slice and Split. Their bounds are taken against the count, not against the capacity."""

from __future__ import annotations

import math
from collections.abc import Sequence

from modelkiln.repairs.padding.call import Call, handles
from modelkiln.repairs.padding.counts import bounded, capacity, highest, is_count, smaller
from modelkiln.repairs.padding.values import Padded, padded, places, rows
from modelkiln.tensors import arrays, symbols
from modelkiln.tensors.symbols import Number, known
from modelkiln.tensors.tensor import Size

_FAR = 2**31 - 1


@handles("Slice")
def slice_(call: Call) -> Padded:
    x, starts, ends = call[0], call.numbers(1), call.numbers(2)
    axes, steps = call.ints(3) or range(len(starts)), call.ints(4) or [1] * len(starts)
    for start, end, axis, step in zip(starts, ends, axes, steps, strict=True):
        size = x.sizes[axis]
        if step > 0:
            start, end = _place(start, size, 0, size), _place(end, size, 0, size)
        else:
            start, end = _place(start, size, 0, size - 1), _place(end, size, -1, size - 1)
        distance = symbols.maximum((end - start) * (1 if step > 0 else -1), 0)
        length = symbols.ceil_divide(distance, abs(step))
        if is_count(length) and (high := highest(distance)) < symbols.extremes(distance)[1]:
            length = symbols.minimum(length, math.ceil(high / abs(step)))
        x = _part(x, axis % x.rank, start, length, step)
    return x


def _place(index: Number, size: Size, low: int, high: Size) -> Size:
    if isinstance(index, int) and abs(index) >= _FAR:
        return high if index > 0 else smaller(low, high)
    if (is_negative := symbols.decide(index < 0)) is None:
        index = symbols.select(index < 0, index + size, index)
    elif is_negative:
        index = index + size
    return smaller(symbols.maximum(index, low), high)


def _part(x: Padded, axis: int, start: Size, length: Size, step: int = 1) -> Padded:
    length = bounded(length)
    if not any(map(is_count, (start, length, x.sizes[axis]))) and step > 0:
        tensor = arrays.narrow(x.tensor, axis, start, length, step)
    elif step == 1 and (start == 0 or known(start <= 0)):
        tensor = x.tensor
    else:
        tensor = rows(x.tensor, axis, places(capacity(length)) * step + start)
    return padded(tensor, x.resized(axis, length))


@handles("Split")
def split(call: Call) -> Sequence[Padded]:
    x, axis, lengths = call[0], call.axis(), call.numbers(1)
    size, count = x.sizes[axis], len(call.node.outputs)
    if not lengths:
        each = symbols.ceil_divide(size, count)
        lengths = [*[each] * (count - 1), size - each * (count - 1)]
    parts, start = [], 0
    for length in lengths:
        parts.append(_part(x, axis, start, smaller(length, size)))
        start += length
    return parts
