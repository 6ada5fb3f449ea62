"""Convolutions, and the unfolding of images into columns."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from modelkiln.export.lifter import arrays, symbols
from modelkiln.export.lifter.rules.registry import RULES, attribute, each_axis, floats, rule
from modelkiln.export.lifter.rules.shapes import windows
from modelkiln.export.lifter.symbols import Number, static
from modelkiln.export.lifter.tensor import Size, Tensor, emit

Sizes = Sequence[Number]


def window_count(size: Size, kernel: Size, stride: Size, padding: Size, dilation: Size = 1) -> Size:
    """`padding` is that of both ends together."""
    return (size + padding - dilation * (kernel - 1) - 1) // stride + 1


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
    count, groups = floats(x).rank - 2, static(groups)
    stride, dilation, kernel = (attribute(v, count) for v in (stride, dilation, weight.shape[2:]))
    reach = [step * (size - 1) for step, size in zip(dilation, kernel, strict=True)]
    if isinstance(padding, str):
        before = [span // 2 * (padding == "same") for span in reach]
        after = [(span - span // 2) * (padding == "same") for span in reach]
    else:
        before = after = attribute(padding, count)
    options = {"strides": stride, "dilations": dilation, "pads": before + after, "group": groups}
    pads = [a + b for a, b in zip(before, after, strict=True)]
    axes = list(zip(x.shape[2:], kernel, stride, pads, dilation, strict=True))
    if not transposed:
        shape = [x.shape[0], weight.shape[0], *(window_count(*axis) for axis in axes)]
        return emit("Conv", [x, weight, bias], x.dtype, shape, kernel_shape=kernel, **options)
    extra = attribute(extra, count)
    if any(more >= step for more, step in zip(extra, stride, strict=True)):
        # Runtimes take less extra than a stride, so all of it is computed and then cut to size.
        whole = convolution(x, weight, None, stride, [0], dilation, True, [0], groups)
        whole = arrays.pad(whole, [(0, more) for more in extra])
        whole = arrays.pad(whole, [(-cut, -cut) for cut in before])
        return whole if bias is None else whole + arrays.along(bias, 1, x.rank)
    sizes = [
        (n - 1) * s - p + d * (k - 1) + 1 + e
        for (n, k, s, p, d), e in zip(axes, extra, strict=True)
    ]
    shape = [x.shape[0], weight.shape[1] * groups, *sizes]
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


def _patch_places(
    sizes: Sizes, kernel: Sizes, dilation: Sizes, padding: Sizes, stride: Sizes
) -> Tensor:
    """Where each element of each patch lies in the flattened padded image: [kernel, patches]."""
    kernel, dilation, padding, stride = (
        each_axis(v, 2) for v in (kernel, dilation, padding, stride)
    )
    rows, columns = (
        arrays.transpose(windows(window_count(n, k, s, 2 * p, d), k, s, d))
        for n, k, d, p, s in zip(sizes, kernel, dilation, padding, stride, strict=True)
    )
    rows = arrays.reshape(rows, [kernel[0], 1, rows.shape[1], 1]) * (sizes[1] + 2 * padding[1])
    places = rows + arrays.reshape(columns, [kernel[1], 1, columns.shape[1]])
    return arrays.reshape(places, [kernel[0] * kernel[1], symbols.product(places.shape[2:])])


@rule("im2col")
def im2col(x: Tensor, kernel: Sizes, dilation: Sizes, padding: Sizes, stride: Sizes) -> Tensor:
    places = _patch_places(x.shape[-2:], kernel, dilation, padding, stride)
    padded = RULES["flatten"](arrays.pad(x, [(p, p) for p in each_axis(padding, 2)]), -2)
    shape = [*x.shape[:-3], x.shape[-3] * places.shape[0], places.shape[1]]
    return arrays.reshape(arrays.take(padded, -1, places), shape)


@rule("col2im")
def col2im(
    x: Tensor, sizes: Sizes, kernel: Sizes, dilation: Sizes, padding: Sizes, stride: Sizes
) -> Tensor:
    sizes, padding = each_axis(sizes, 2), each_axis(padding, 2)
    places = _patch_places(sizes, kernel, dilation, padding, stride)
    front = [*x.shape[:-2], x.shape[-2] // places.shape[0]]
    padded = [size + 2 * pad for size, pad in zip(sizes, padding, strict=True)]
    canvas = arrays.full([*front, padded[0] * padded[1]], 0, x.dtype)
    canvas = arrays.put(
        canvas, -1, arrays.flat(places), arrays.reshape(x, [*front, places.numel]), "add"
    )
    canvas = arrays.narrow(arrays.reshape(canvas, [*front, *padded]), -2, padding[0], sizes[0])
    return arrays.narrow(canvas, -1, padding[1], sizes[1])
