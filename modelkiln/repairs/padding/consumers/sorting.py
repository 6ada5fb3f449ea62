"""TopK. It sorts by a key on which padding comes strictly last, so no order of ties matters."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from modelkiln.repairs.padding.call import Call, handles
from modelkiln.repairs.padding.counts import bounded, is_count, most, smaller
from modelkiln.repairs.padding.values import Padded, extreme, padded, pinned, within
from modelkiln.tensors import arrays
from modelkiln.tensors.tensor import Size, Tensor, emit_many, ints, where, wrap


@handles("TopK")
def top_k(call: Call) -> Sequence[Padded]:
    x, axis, largest = call[0], call.axis(), bool(call.attribute("largest"))
    [k], size = call.numbers(1), x.sizes[axis]
    if not is_count(k) and not is_count(size):
        return call.again(call.tensors, x.resized(axis, k), x.resized(axis, k))
    k = bounded(smaller(k, size)) if is_count(k) else k
    tensor = pinned(x.tensor, axis)
    key = sort_key(tensor, within(tensor, axis, size), largest=largest)
    order = first_places(key, axis, min(max(most(k), 1), tensor.shape[axis]), largest)
    values = arrays.gather(tensor, axis, order)
    return padded(values, x.resized(axis, k)), padded(order, x.resized(axis, k))


def sort_key(x: Tensor, is_valid: Tensor, *, largest: bool) -> Tensor:
    """In the order of `x`, with NaN above all as in torch, and then what is not valid.

    The infinities are left for that, so they and NaN take the places of the last finite numbers.
    The last eight finite floats of the type therefore count as a tie, and so do the last two
    integers.
    """
    x = x.to(torch.float32) if x.is_float and x.dtype.itemsize < 4 else x.widened()
    last = extreme(x.dtype, highest=not largest)
    if x.is_float:
        top = torch.finfo(x.dtype).max
        infinite, finite = (top * (1 - steps * torch.finfo(x.dtype).eps) for steps in (2, 4))
        bound = where(abs(x) > top, infinite, finite, x.dtype)
        x = where(x.equals(x), arrays.clamp(x, -bound, bound), top)
    else:
        x = where(x.equals(last), last + (1 if largest else -1), x, x.dtype)
    return where(is_valid, x, last, x.dtype)


def first_places(key: Tensor, axis: int, k: Size, largest: bool) -> Tensor:
    types = [key.dtype, torch.int64]
    _, order = emit_many("TopK", [key, ints([k])], types, axis=axis, largest=int(largest))
    return wrap(order, key.resized(axis, k))
