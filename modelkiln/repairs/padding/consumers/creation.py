"""Operators that make a tensor from sizes. They make it as large as those can be."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from modelkiln.repairs.padding.broadcasting import stretched
from modelkiln.repairs.padding.call import Call, handles
from modelkiln.repairs.padding.counts import bounded, capacity
from modelkiln.repairs.padding.values import Padded, padded, places
from modelkiln.tensors import arrays, symbols
from modelkiln.tensors.tensor import broadcast_shape, ints, where


@handles("Expand")
def expand(call: Call) -> Padded:
    sizes = broadcast_shape(call[0].sizes, [*map(bounded, call.numbers(1))])
    return padded(arrays.expand(stretched(call[0], sizes), [*map(capacity, sizes)]), sizes)


@handles("ConstantOfShape")
def constant_of_shape(call: Call) -> Sequence[Padded]:
    sizes = [*map(bounded, call.numbers(0))]
    return call.again([ints([*map(capacity, sizes)])], sizes)


@handles("Range")
def range_(call: Call) -> Padded:
    if call[0].tensor.is_float:
        raise call.decline("its bounds are not integers")
    [start], [end], [step] = call.numbers(0), call.numbers(1), call.ints(2)
    distance = symbols.maximum((end - start) * (1 if step > 0 else -1), 0)
    size = bounded(symbols.ceil_divide(distance, abs(step)))
    found = places(capacity(size))
    found = found if (start, step) == (0, 1) else found * step + start
    return padded(found.to(call[0].dtype), [size])


@handles("OneHot")
def one_hot(call: Call) -> Padded:
    labels, [depth] = call[0], call.numbers(1)
    axis, size = call.axis(rank=labels.rank + 1), bounded(depth)
    wide = labels.tensor.to(torch.int64)
    wide = arrays.unsqueeze(where(wide < 0, wide + depth, wide), axis)
    is_on = wide.equals(arrays.along(places(capacity(size)), axis, labels.rank + 1))
    off, on = (arrays.take(call[2].tensor, 0, index) for index in (0, 1))
    return padded(where(is_on, on, off), [*labels.sizes[:axis], size, *labels.sizes[axis:]])
