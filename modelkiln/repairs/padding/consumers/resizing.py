"""Resize. Along an axis whose old or new size is a count, it becomes gathers of the valid rows."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from modelkiln.repairs.padding.call import Call, handles
from modelkiln.repairs.padding.consumers.layers import by_item
from modelkiln.repairs.padding.counts import bounded, capacity, is_count
from modelkiln.repairs.padding.values import Padded, filled, inside, padded, places, rows
from modelkiln.tensors import arrays, coordinates, symbols
from modelkiln.tensors.tensor import Size, Tensor, ints, scalar


@handles("Resize")
def resize(call: Call) -> Padded | Sequence[Padded]:
    x = call[0]
    if call.attribute("keep_aspect_ratio_policy") != "stretch":
        raise call.decline("it keeps the aspect ratio")
    axes, sizes = [a % x.rank for a in call.attribute("axes") or range(x.rank)], list(x.sizes)
    if given := call.numbers(3):
        for axis, size in zip(axes, given, strict=True):
            sizes[axis] = bounded(size)
    elif (stored := call[2].tensor.constant) is None:
        raise call.decline("its scales are computed at run time")
    elif all(scale % 1 == 0 for scale in stored.tolist()):
        for axis, scale in zip(axes, stored.tolist(), strict=True):
            sizes[axis] *= int(scale)
    elif 0 not in axes or stored[axes.index(0)] == 1:
        return by_item(call, [x.sizes[0], *[None] * (x.rank - 1)])
    else:
        raise call.decline("it scales the batch by a fraction")
    changed = [axis for axis in axes if sizes[axis] != x.sizes[axis]]
    if not any(is_count(sizes[axis]) or is_count(x.sizes[axis]) for axis in changed):
        capacities = [ints([capacity(sizes[axis]) for axis in axes])] if given else []
        return call.again([filled(x, 0), *call.tensors[1:3], *capacities], sizes)
    for axis in changed:
        x = padded(_along(call, x, axis, sizes[axis]), x.resized(axis, sizes[axis]))
    return x


def _along(call: Call, x: Padded, axis: int, size: Size) -> Tensor:
    mode, length = call.attribute("mode"), symbols.maximum(x.sizes[axis], 1)
    at = _sources(call, length, size)

    def taken(index: Tensor) -> Tensor:
        return rows(x.tensor, axis, inside(index, length))

    if mode == "nearest":
        placing = call.attribute("coordinate_transformation_mode")
        if coordinates.has_open_ties(placing, None, is_fixed=False):
            raise call.decline(coordinates.OPEN_TIES)
        shift, op = coordinates.ROUNDINGS[call.attribute("nearest_mode")]
        return taken((at + shift).apply(op))
    if mode != "linear" or call.attribute("antialias") or not x.tensor.is_float:
        raise call.decline(
            "it is cubic, antialiased or on integers, and its sizes depend on the data"
        )
    at = arrays.clamp(at, 0.0, scalar(length - 1, torch.float32))
    below = at.apply("Floor")
    share = arrays.along(at - below, axis, x.rank).to(x.dtype)
    return taken(below) * (1 - share) + taken(below + 1) * share


def _sources(call: Call, length: Size, size: Size) -> Tensor:
    """Where in the old rows each new one lies."""
    at, how = places(capacity(size)).floating(), call.attribute("coordinate_transformation_mode")
    if how not in coordinates.PLACINGS:
        raise call.decline(f"its coordinates are {how}")
    old, new = (symbols.maximum(n, 1) for n in (length, size))
    scale = scalar(new, torch.float32) / scalar(old, torch.float32)
    return coordinates.sources(how, at, old, new, scale)
