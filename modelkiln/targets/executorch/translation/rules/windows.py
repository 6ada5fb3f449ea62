"""Convolution and pooling. XNNPACK has them over two axes, so three are done in slices."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import reduce

import torch
from torch import Tensor
from torch.nn import functional as F

from modelkiln.targets.executorch.translation.call import Call, rule
from modelkiln.targets.executorch.translation.ranges import holds, least, most
from modelkiln.targets.executorch.translation.rules.shapes import narrowed, now_if_fixed, padded
from modelkiln.targets.executorch.translation.values import (
    Constant,
    Size,
    Untranslatable,
    constant_of,
    eagerly,
    is_fixed,
    plain,
    shape_of,
)
from modelkiln.tensors import windows
from modelkiln.tensors.windows import Slide


def _slides(call: Call, kernel: list[int]) -> list[Slide]:
    if len(kernel) > 3 or not is_fixed(*kernel):
        raise Untranslatable("its window must have a fixed size, over at most three axes")
    slides = windows.slides(call.node, kernel, shape_of(call[0])[2:], most)
    return [Slide(*map(plain, slide)) for slide in slides]


def _rounded(call: Call, slides: list[Slide]) -> list[Slide]:
    """With `ceil_mode`, there is padding for a last window that hangs over."""

    def longer(slide: Slide, size: Size) -> Slide:
        overhang = slide.overhang(slide.count_rounded_up(size, least), size, most)
        return slide._replace(after=plain(most(overhang, slide.after)))

    return [*map(longer, slides, shape_of(call[0])[2:])] if call.attribute("ceil_mode") else slides


def _is_even(slide: Slide) -> bool:
    return is_fixed(slide.before, slide.after) and slide.before == slide.after


def _taps(x: Tensor, axis: int, slide: Slide) -> Iterator[Tensor]:
    """What each element of the window sees of a tensor that is padded already."""
    count = plain(slide._replace(before=0, after=0).count(x.shape[axis]))
    for tap in range(slide.kernel):
        yield narrowed(x, axis, tap * slide.dilation, count, slide.stride)


def _padded(x: Tensor, slides: list[Slide], fill: float = 0) -> Tensor:
    return padded(x, [s.before for s in slides], [s.after for s in slides], fill)


def _by_plane(x: Tensor, step: Callable[[Tensor], Tensor]) -> Tensor:
    batch, channels, depth, *plane = shape_of(x)
    result = step(x.transpose(1, 2).reshape(batch * depth, channels, *plane))
    return result.reshape(batch, depth, *result.shape[1:]).transpose(1, 2)


def _convolved(
    x: Tensor, weight: Tensor, bias: Tensor | None, slides: list[Slide], groups: int
) -> Tensor:
    is_even = all(map(_is_even, slides))
    convolve = F.conv1d if len(slides) == 1 else F.conv2d
    strides, dilations = [s.stride for s in slides], [s.dilation for s in slides]
    pads = [s.before if is_even else 0 for s in slides]
    return convolve(
        x if is_even else _padded(x, slides), weight, bias, strides, pads, dilations, groups
    )


def _volume_convolved(
    call: Call, x: Tensor, weight: Constant | Tensor, slides: list[Slide]
) -> Tensor:
    """The planes that a window spans become channels."""
    depth, *plane = slides
    x = padded(x, [depth.before, 0, 0], [depth.after, 0, 0])
    stacked = torch.stack(list(_taps(x, 2, depth)), 2).flatten(1, 2)
    if isinstance(weight, Constant):
        shape = weight.array.shape
        flat = Constant(weight.array.reshape(shape[0], -1, *shape[3:])).tensor
    else:
        flat = weight.flatten(1, 2)
    bias, groups = call.optional(2), call.attribute("group", 1)
    return _by_plane(stacked, lambda planes: _convolved(planes, flat, bias, plane, groups))


@rule("Conv")
def conv(call: Call) -> Tensor:
    x, weight, known = call[0], call[1], call.constant(1)
    slides = _slides(call, shape_of(weight)[2:])
    if len(slides) == 3:
        return _volume_convolved(call, x, weight if known is None else Constant(known), slides)
    return _convolved(x, weight, call.optional(2), slides, call.attribute("group", 1))


@rule("ConvTranspose")
def conv_transpose(call: Call) -> Tensor:
    x, weight, groups = call[0], call[1], call.attribute("group", 1)
    kernel, slides, extras = [s.kernel for s in _slides(call, shape_of(weight)[2:])], [], []
    for slide, extra in windows.of_deconvolution(call.node, kernel, shape_of(x)[2:], most):
        slides.append(slide := Slide(*map(plain, slide)))
        extras.append(extra := plain(extra))
        if not is_fixed(*slide, extra) or extra >= max(slide.stride, slide.dilation):
            raise Untranslatable("its padding follows from the shape of its result")
    if len(slides) == 3:
        return _volume_spread(call, slides, extras)
    convolve = F.conv_transpose1d if len(slides) == 1 else F.conv_transpose2d
    strides, dilations = [s.stride for s in slides], [s.dilation for s in slides]
    pads = [min(s.before, s.after) for s in slides]
    x = convolve(x, weight, call.optional(2), strides, pads, extras, groups, dilations)
    cuts = [(pad - s.before, pad - s.after) for pad, s in zip(pads, slides, strict=True)]
    return padded(x, [low for low, _ in cuts], [high for _, high in cuts])


def _volume_spread(call: Call, slides: list[Slide], extras: list[int]) -> Tensor:
    """A plain convolution by the mirrored weights, over the input with zeros put between."""
    x, groups, plain_slides = call[0], call.attribute("group", 1), []
    for axis, (slide, extra) in enumerate(zip(slides, extras, strict=True), 2):
        spaced = padded(x.movedim(axis, -1).unsqueeze(-1), [0], [slide.stride - 1]).flatten(-2)
        ends = slide.reach - 1 - slide.before, slide.reach - slide.stride - slide.after + extra
        x = padded(spaced, ends[:1], ends[1:]).movedim(-1, axis)
        plain_slides.append(Slide(slide.kernel, dilation=slide.dilation))
    is_known = call.constant(1) is not None
    with eagerly() if is_known else nullcontext():
        weight = call[1].flip(2, 3, 4).unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1)
    return _volume_convolved(call, x, constant_of(weight) if is_known else weight, plain_slides)


def _pooled(x: Tensor, slides: list[Slide], *, mean: bool) -> Tensor:
    """Of a tensor that is padded already."""
    join = torch.add if mean else torch.maximum
    if not x.is_floating_point() or len(slides) == 3 or any(s.dilation > 1 for s in slides):
        for axis, slide in enumerate(slides, 2):
            x = reduce(join, _taps(x, axis, slide))
        return x / math.prod(slide.kernel for slide in slides) if mean else x
    if len(slides) == 1:
        return _pooled(x.unsqueeze(3), [*slides, Slide(1)], mean=mean).squeeze(3)
    pool = F.avg_pool2d if mean else F.max_pool2d
    return pool(x, [s.kernel for s in slides], [s.stride for s in slides])


def _is_native(x: Tensor, slides: list[Slide]) -> bool:
    fits = (_is_even(s) and s.dilation == 1 and s.before <= s.kernel // 2 for s in slides)
    return len(slides) == 2 and x.is_floating_point() and all(fits)


@rule("MaxPool")
def max_pool(call: Call) -> Tensor:
    x, slides = call[0], _rounded(call, _slides(call, kernel := call.attribute("kernel_shape")))
    if _is_native(x, slides):
        return F.max_pool2d(x, kernel, [s.stride for s in slides], [s.before for s in slides])
    lowest = -math.inf if x.is_floating_point() else torch.iinfo(x.dtype).min
    return _pooled(_padded(x, slides, lowest), slides, mean=False)


@rule("AveragePool")
def average_pool(call: Call) -> Tensor:
    x, given = call[0], _slides(call, kernel := call.attribute("kernel_shape"))
    slides, counts_pads = _rounded(call, given), bool(call.attribute("count_include_pad"))
    if _is_native(x, slides) and _is_native(x, given) and not counts_pads:
        strides, pads = [s.stride for s in slides], [s.before for s in slides]
        return F.avg_pool2d(x, kernel, strides, pads, count_include_pad=False)
    means = _pooled(_padded(x, slides), slides, mean=True)
    for axis, (slide, own) in enumerate(zip(slides, given, strict=True), 2):
        count = plain(slide.count(size := plain(x.shape[axis])))
        low, high = (-own.before, size + own.after) if counts_pads else (0, size)
        if holds(low == -slide.before) and holds(high == size + slide.after):
            continue
        with now_if_fixed(count, slide.before, low, high):
            starts = torch.arange(count).unsqueeze(1) * slide.stride - slide.before
            at = starts + torch.arange(slide.kernel) * slide.dilation
            share = torch.logical_and(at >= low, at < high).to(x.dtype).mean(1)
            share = share.reshape(-1, *[1] * (x.ndim - 1 - axis))
        means = means / share
    return means
