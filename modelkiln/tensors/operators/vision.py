"""torchvision's operators."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch

from modelkiln.tensors import arrays, symbols
from modelkiln.tensors.operators import sliding_windows
from modelkiln.tensors.operators.convolution import slides_of
from modelkiln.tensors.operators.registry import rule
from modelkiln.tensors.operators.resizing import grid_sampler
from modelkiln.tensors.operators.shapes import diagonal, windows
from modelkiln.tensors.symbols import Number, static
from modelkiln.tensors.tensor import Size, Tensor, emit, emit_many, ints, scalar, wrap
from modelkiln.tensors.windows import Slide


def _rounded_down(threshold: Number) -> Number:
    """The float32 that an overlap passes exactly if it passes this float64, as 3/10 does 0.3."""
    if not isinstance(threshold, float) or float(single := np.float32(threshold)) <= threshold:
        return threshold
    return float(np.nextafter(single, np.float32(-1)))


@rule("torchvision::nms")
def nms(boxes: Tensor, scores: Tensor, threshold: Number) -> Tensor:
    count = boxes.shape[0]
    inputs = [
        arrays.reshape(boxes.to(torch.float32), [1, count, 4]),
        arrays.reshape(scores.to(torch.float32), [1, 1, count]),
        ints([symbols.maximum(count, 1)]),
        arrays.flat(scalar(_rounded_down(threshold), torch.float32)),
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
    strides, pads, dilations = options[:2], options[2:4], options[4:6]
    groups, offset_groups, use_mask = options[6:]
    slides = slides_of(weight.shape[2:], dilations, pads, strides)
    result = deformed(x, weight, offsets, mask if use_mask else None, slides, groups, offset_groups)
    return sliding_windows.biased(result, bias)


def deformed(
    x: Tensor,
    weight: Tensor,
    offsets: Tensor,
    mask: Tensor | None,
    slides: Sequence[Slide],
    groups: Size,
    offset_groups: Size,
) -> Tensor:
    """Each tap is a bilinear sample with zeros outside, and the convolution a matrix product."""
    (batch, channels, *sizes), kernel, out = x.shape, weight.shape[2:], offsets.shape[2:]
    front, taps, cells = batch * offset_groups, kernel[0] * kernel[1], out[0] * out[1]
    offsets = arrays.reshape(offsets, [front, *kernel, 2, *out])
    grid = []
    for axis, shape in enumerate(([kernel[0], 1, out[0], 1], [kernel[1], 1, out[1]])):
        slide = slides[axis]
        usual = arrays.transpose(windows(out[axis], slide.kernel, slide.stride, slide.dilation))
        places = arrays.take(offsets, 3, axis) + arrays.reshape(usual - slide.before, shape)
        grid.append(arrays.reshape((places * 2 + 1) / sizes[axis] - 1, [front, taps, cells]))
    images = arrays.reshape(x, [front, channels // offset_groups, *sizes])
    columns = grid_sampler(images, arrays.stack(grid[::-1], -1), 0, 0, False)
    if mask is not None:
        columns = columns * arrays.reshape(mask, [front, 1, taps, cells])
    columns = arrays.reshape(columns, [batch, channels, taps, cells])
    return arrays.reshape(
        sliding_windows.filtered(columns, weight, groups), [batch, weight.shape[0], *out]
    )
