"""Layers. Most take each item of a batch alone. A window that slides over the end of the valid
rows must see there what the original's own padding holds.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from modelkiln.repairs.padding.call import Call, copy, handles, values_of
from modelkiln.repairs.padding.values import (
    Padded,
    common,
    filled,
    fit,
    inside,
    matched,
    padded,
    readable,
)
from modelkiln.tensors import symbols, windows
from modelkiln.tensors.tensor import Size, Tensor, wrap


def with_fixed_weights(call: Call, axes: Sequence[int]) -> Padded:
    call.only_along(call[0], axes)
    for weight in call.given[1:]:
        call.only_along(weight, [])
    return call[0]


@handles("Conv ConvTranspose MaxPool AveragePool LpPool")
def sliding(call: Call) -> Sequence[Padded]:
    spatial = range(2, call[0].rank)
    pads = call.attribute("pads", ())
    is_plain = call.attribute("auto_pad") in ("NOTSET", "VALID")
    is_plain &= not (call.attribute("ceil_mode") or call.attribute("output_shape"))
    counts_pads = call.op != "AveragePool" or call.attribute("count_include_pad") or not any(pads)
    has_places = len(call.node.outputs) > 1
    x = with_fixed_weights(call, [0, *(spatial if counts_pads and not has_places else ())])
    channels = call[1].sizes[0] if call.op == "Conv" else x.sizes[1]
    if call.op == "ConvTranspose":
        channels = call[1].sizes[1] * call.attribute("group")
    if not is_plain:
        return by_item(call, [x.sizes[0], channels, *[None] * len(spatial)])
    tensor = filled(x, -math.inf if call.op == "MaxPool" else 0, spatial)
    sizes = [x.sizes[0], channels, *_slid(call, x.sizes[2:])]
    shape = [x.tensor.shape[0], channels, *_slid(call, tensor.shape[2:])]
    if any(isinstance(length, int) and length < 1 for length in shape[2:]):
        raise call.decline("its window is longer than the rows that can be kept")
    results = copy(call.node, values_of([tensor, *call.tensors[1:]]))
    return [padded(wrap(value, shape), sizes) for value in results]


def _slid(call: Call, sizes: Sequence[Size]) -> list[Size]:
    kernel = call.attribute("kernel_shape") or call[1].sizes[2:]
    if call.op == "ConvTranspose":
        axes = zip(windows.of_deconvolution(call.node, kernel, sizes), sizes, strict=True)
        return [slide.covered(size) + extra for (slide, extra), size in axes]
    return [*map(windows.Slide.count, windows.slides(call.node, kernel, sizes), sizes)]


def by_item(call: Call, sizes: Sequence[Size | None]) -> Sequence[Padded]:
    """Padded along the batch alone. A size of None is as the original graph declares it."""
    call.only_along(call[0], [0])
    declared = call.node.outputs[0].shape or [None] * len(sizes)
    known = [old if new is None else new for new, old in zip(sizes, declared, strict=True)]
    if not all(map(symbols.is_number, known)):
        raise call.decline("the size of its result is not fixed")
    return call.again(call.tensors, *[known] * len(call.node.outputs))


@handles("DepthToSpace SpaceToDepth")
def shuffle(call: Call) -> Sequence[Padded]:
    return by_item(call, [call[0].sizes[0], None, None, None])


@handles("GridSample")
def grid_sample(call: Call) -> Sequence[Padded]:
    call.only_along(call[0], [0])
    call.only_along(call[1], range(call[1].rank - 1))
    batch = common([call[0].sizes[0], call[1].sizes[0]])
    x, grid = (matched(operand, operand.resized(0, batch)) for operand in call.given)
    return call.again([x.tensor, filled(grid, 0)], [batch, x.sizes[1], *grid.sizes[1:-1]])


@handles("RoiAlign MaxRoiPool")
def regions(call: Call) -> Sequence[Padded]:
    x, boxes = call[0], call[1]
    call.only_along(x, [])
    tensors: list[Tensor] = [readable(x.tensor, 0), filled(boxes, 0)]
    if call.op == "RoiAlign":
        images = fit(call[2].tensor, 0, boxes.tensor.shape[0])
        tensors.append(inside(images, tensors[0].shape[0]))
    size = call.attribute("pooled_shape")
    size = size or [call.attribute(f"output_{side}") for side in ("height", "width")]
    return call.again(tensors, [boxes.sizes[0], x.sizes[1], *size])
