"""Convolutions, and the unfolding of images into columns."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from modelkiln.tensors import arrays, symbols
from modelkiln.tensors.operators import sliding_windows
from modelkiln.tensors.operators.registry import attribute, each_axis, floats, rule
from modelkiln.tensors.operators.shapes import flatten
from modelkiln.tensors.symbols import Number
from modelkiln.tensors.tensor import Tensor, emit
from modelkiln.tensors.windows import Slide

Sizes = Sequence[Number]


def slides_of(kernel: Sizes, dilation: Sizes, padding: Sizes | str, stride: Sizes) -> list[Slide]:
    pads = [0] if isinstance(padding, str) else padding
    options = (map(symbols.simplest, each_axis(v, len(kernel))) for v in (stride, dilation, pads))
    slides = [Slide(k, s, d, p, p) for k, s, d, p in zip(kernel, *options, strict=True)]
    if padding == "same":
        return [s._replace(before=(s.reach - 1) // 2, after=s.reach // 2) for s in slides]
    return slides


@rule("convolution", "_convolution")
def convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sizes,
    padding: Sizes | str,
    dilation: Sizes,
    transposed: Number,
    extra: Sizes,
    groups: Number,
    *_: Any,
) -> Tensor:
    if x.rank < weight.rank:
        rest = (stride, padding, dilation, transposed, extra, groups)
        return arrays.squeeze(convolution(arrays.unsqueeze(x, 0), weight, bias, *rest), [0])
    count, groups = floats(x).rank - 2, symbols.simplest(groups)
    slides = slides_of([*map(symbols.simplest, weight.shape[2:])], dilation, padding, stride)
    extra = attribute(extra, count) if transposed else [0] * count
    # Runtimes take less extra than a stride, and only sizes that are fixed.
    fits = arrays.is_static(groups, *(number for slide in slides for number in slide)) and all(
        more < slide.stride for more, slide in zip(extra, slides, strict=True)
    )
    longer = [s._replace(after=s.after - more) for s, more in zip(slides, extra, strict=True)]
    if not fits:
        by_columns = sliding_windows.deconvolved if transposed else sliding_windows.convolved
        return sliding_windows.biased(by_columns(x, weight, longer, groups), bias)
    kernel, strides, dilations, before, after = map(list, zip(*slides, strict=True))
    options = {"strides": strides, "dilations": dilations, "pads": before + after, "group": groups}
    axes = list(zip(longer, x.shape[2:], strict=True))
    if not transposed:
        shape = [x.shape[0], weight.shape[0], *(slide.count(size) for slide, size in axes)]
        return emit("Conv", [x, weight, bias], x.dtype, shape, kernel_shape=kernel, **options)
    shape = [x.shape[0], weight.shape[1] * groups, *(slide.covered(size) for slide, size in axes)]
    return emit("ConvTranspose", [x, weight, bias], x.dtype, shape, output_padding=extra, **options)


@rule("conv1d", "conv2d", "conv3d", "_convolution_mode")
def conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sizes,
    padding: Sizes | str,
    dilation: Sizes,
    groups: Number,
) -> Tensor:
    return convolution(x, weight, bias, stride, padding, dilation, False, [0], groups)


@rule("conv_transpose1d", "conv_transpose2d", "conv_transpose3d")
def conv_transpose(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sizes,
    padding: Sizes,
    extra: Sizes,
    groups: Number,
    dilation: Sizes,
) -> Tensor:
    return convolution(x, weight, bias, stride, padding, dilation, True, extra, groups)


@rule("im2col")
def im2col(x: Tensor, kernel: Sizes, dilation: Sizes, padding: Sizes, stride: Sizes) -> Tensor:
    slides = slides_of(each_axis(kernel, 2), dilation, padding, stride)
    return flatten(sliding_windows.cut(x, slides), -3, -2)


@rule("col2im")
def col2im(
    x: Tensor, sizes: Sizes, kernel: Sizes, dilation: Sizes, padding: Sizes, stride: Sizes
) -> Tensor:
    return folded(
        x, slides_of(each_axis(kernel, 2), dilation, padding, stride), each_axis(sizes, 2)
    )


def folded(x: Tensor, slides: Sequence[Slide], sizes: Sizes) -> Tensor:
    """From [..., channels * taps, windows] to [..., channels, *sizes]."""
    taps = symbols.product(slide.kernel for slide in slides)
    columns = arrays.reshape(x, [*x.shape[:-2], x.shape[-2] // taps, taps, x.shape[-1]])
    return sliding_windows.overlap_add(columns, slides, sizes)
