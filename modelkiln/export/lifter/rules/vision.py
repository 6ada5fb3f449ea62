"""torchvision's operators."""

from __future__ import annotations

import torch

from modelkiln.export.lifter import arrays, symbols
from modelkiln.export.lifter.rules.registry import rule
from modelkiln.export.lifter.rules.resizing import grid_sampler
from modelkiln.export.lifter.rules.shapes import diagonal, flatten, windows
from modelkiln.export.lifter.symbols import Number, static
from modelkiln.export.lifter.tensor import Tensor, emit, emit_many, ints, scalar, wrap


@rule("torchvision::nms")
def nms(boxes: Tensor, scores: Tensor, threshold: Number) -> Tensor:
    count = boxes.shape[0]
    inputs = [
        arrays.reshape(boxes.to(torch.float32), [1, count, 4]),
        arrays.reshape(scores.to(torch.float32), [1, 1, count]),
        ints([symbols.maximum(count, 1)]),
        arrays.flat(scalar(threshold, torch.float32)),
    ]
    [kept] = emit_many("NonMaxSuppression", inputs, [torch.int64])
    return arrays.take(wrap(kept, [None, 3], count), 1, 2)


@rule("torchvision::roi_align")
def roi_align(
    x: Tensor,
    regions: Tensor,
    scale: Number,
    height: Number,
    width: Number,
    samples: Number,
    aligned: Number,
) -> Tensor:
    images = arrays.take(regions, 1, 0).to(torch.int64)
    return emit(
        "RoiAlign",
        [x, arrays.narrow(regions, 1, 1, 4), images],
        x.dtype,
        [regions.shape[0], x.shape[1], static(height), static(width)],
        coordinate_transformation_mode="half_pixel" if aligned else "output_half_pixel",
        output_height=static(height),
        output_width=static(width),
        sampling_ratio=max(static(samples), 0),
        spatial_scale=float(static(scale)),
    )


@rule("torchvision::ps_roi_align")
def position_sensitive_roi_align(
    x: Tensor, regions: Tensor, scale: Number, height: Number, width: Number, samples: Number
) -> tuple[Tensor, None]:
    """Each cell of the result reads a channel of its own."""
    pooled, cells = roi_align(x, regions, scale, height, width, samples, True), height * width
    front = [pooled.shape[0], pooled.shape[1] // cells]
    own = diagonal(arrays.reshape(pooled, [*front, cells, cells]), 0, 2, 3)
    return arrays.reshape(own, [*front, height, width]), None


@rule("torchvision::roi_pool")
def roi_pool(
    x: Tensor, regions: Tensor, scale: Number, height: Number, width: Number
) -> tuple[Tensor, None]:
    sizes = [static(height), static(width)]
    shape = [regions.shape[0], x.shape[1], *sizes]
    scale = float(static(scale))
    return emit(
        "MaxRoiPool", [x, regions], x.dtype, shape, pooled_shape=sizes, spatial_scale=scale
    ), None


@rule("torchvision::deform_conv2d")
def deform_conv2d(
    x: Tensor, weight: Tensor, offsets: Tensor, mask: Tensor, bias: Tensor, *options: Number
) -> Tensor:
    """Each tap is a bilinear sample with zeros outside, and the convolution a matrix product."""
    strides, pads, dilations, (groups, offset_groups, use_mask) = (
        options[:2],
        options[2:4],
        options[4:6],
        options[6:],
    )
    (batch, channels, *sizes), kernel, out = x.shape, weight.shape[2:], offsets.shape[2:]
    front, taps, cells = batch * offset_groups, kernel[0] * kernel[1], out[0] * out[1]
    offsets = arrays.reshape(offsets, [front, *kernel, 2, *out])
    grid = []
    for axis, shape in enumerate(([kernel[0], 1, out[0], 1], [kernel[1], 1, out[1]])):
        usual = arrays.transpose(windows(out[axis], kernel[axis], strides[axis], dilations[axis]))
        places = arrays.take(offsets, 3, axis) + arrays.reshape(usual - pads[axis], shape)
        grid.append(arrays.reshape((places * 2 + 1) / sizes[axis] - 1, [front, taps, cells]))
    images = arrays.reshape(x, [front, channels // offset_groups, *sizes])
    columns = grid_sampler(images, arrays.stack(grid[::-1], -1), 0, 0, False)
    if use_mask:
        columns = columns * arrays.reshape(mask, [front, 1, taps, cells])
    columns = arrays.reshape(columns, [batch, groups, channels // groups * taps, cells])
    filters = arrays.reshape(
        flatten(weight, 1), [groups, weight.shape[0] // groups, columns.shape[2]]
    )
    result = arrays.reshape(arrays.matmul(filters, columns), [batch, weight.shape[0], *out])
    return result + arrays.along(bias, 1, 4)
