"""Convolution and pooling. XNNPACK has them over two axes, so three are done in slices."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import reduce

import torch
from torch import Tensor
from torch.nn import functional as F

from modelkiln.targets.executorch.translation.call import Call, rule
from modelkiln.targets.executorch.translation.ranges import ceil_divided, holds, is_below, most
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


@dataclass(frozen=True)
class _Slide:
    """A window's way along one axis."""

    total: Size
    kernel: int
    stride: int
    dilation: int
    before: Size
    after: Size

    @property
    def reach(self) -> int:
        return (self.kernel - 1) * self.dilation + 1

    @property
    def count(self) -> Size:
        return plain((self.total + self.before + self.after - self.reach) // self.stride + 1)

    @property
    def is_even(self) -> bool:
        return is_fixed(self.before, self.after) and self.before == self.after

    def rounded_up(self) -> _Slide:
        """With capacity for a last window that hangs over, if it starts within the tensor."""
        last = ceil_divided(self.total + self.before + self.after - self.reach, self.stride)
        last -= 1 - is_below(last * self.stride, self.total + self.before)
        needed = last * self.stride + self.reach - self.total - self.before
        return replace(self, after=most(plain(needed), self.after))

    def taps(self, x: Tensor, axis: int) -> Iterator[Tensor]:
        """What each element of the window sees of a padded tensor."""
        for tap in range(self.kernel):
            yield narrowed(x, axis, tap * self.dilation, self.count, self.stride)


def _slides(call: Call, kernel: list[int]) -> list[_Slide]:
    count, automatic = len(kernel), call.get("auto_pad", "NOTSET")
    if count > 3 or not is_fixed(*kernel):
        raise Untranslatable("its window must have a fixed size, over at most three axes")
    pads, ones = call.get("pads", [0] * 2 * count), [1] * count
    columns = kernel, call.get("strides", ones), call.get("dilations", ones), pads, pads[count:]
    slides = [_Slide(*row) for row in zip(shape_of(call[0])[2:], *columns, strict=False)]
    for index, slide in enumerate(slides if automatic.startswith("SAME") else ()):
        steps = ceil_divided(slide.total, slide.stride) - 1
        capacity = most(plain(steps * slide.stride + slide.reach - slide.total), 0)
        before = plain((capacity + (automatic == "SAME_LOWER")) // 2)
        slides[index] = replace(slide, before=before, after=plain(capacity - before))
    return slides


def _padded(x: Tensor, slides: list[_Slide], fill: float = 0) -> Tensor:
    return padded(x, [s.before for s in slides], [s.after for s in slides], fill)


def _by_plane(x: Tensor, step: Callable[[Tensor], Tensor]) -> Tensor:
    batch, channels, depth, *plane = shape_of(x)
    result = step(x.transpose(1, 2).reshape(batch * depth, channels, *plane))
    return result.reshape(batch, depth, *result.shape[1:]).transpose(1, 2)


def _convolved(
    x: Tensor, weight: Tensor, bias: Tensor | None, slides: list[_Slide], groups: int
) -> Tensor:
    is_even = all(slide.is_even for slide in slides)
    convolve = F.conv1d if len(slides) == 1 else F.conv2d
    strides, dilations = [s.stride for s in slides], [s.dilation for s in slides]
    pads = [s.before if is_even else 0 for s in slides]
    return convolve(
        x if is_even else _padded(x, slides), weight, bias, strides, pads, dilations, groups
    )


def _volume_convolved(
    call: Call, x: Tensor, weight: Constant | Tensor, slides: list[_Slide]
) -> Tensor:
    """The planes that a window spans become channels."""
    depth, *plane = slides
    x = padded(x, [depth.before, 0, 0], [depth.after, 0, 0])
    stacked = torch.stack(list(depth.taps(x, 2)), 2).flatten(1, 2)
    if isinstance(weight, Constant):
        shape = weight.array.shape
        flat = Constant(weight.array.reshape(shape[0], -1, *shape[3:])).tensor
    else:
        flat = weight.flatten(1, 2)
    bias, groups = call.optional(2), call.get("group", 1)
    return _by_plane(stacked, lambda planes: _convolved(planes, flat, bias, plane, groups))


@rule("Conv")
def conv(call: Call) -> Tensor:
    x, weight, known = call[0], call[1], call.constant(1)
    slides = _slides(call, shape_of(weight)[2:])
    if len(slides) == 3:
        return _volume_convolved(call, x, weight if known is None else Constant(known), slides)
    return _convolved(x, weight, call.optional(2), slides, call.get("group", 1))


@rule("ConvTranspose")
def conv_transpose(call: Call) -> Tensor:
    x, weight, groups = call[0], call[1], call.get("group", 1)
    if call.get("output_shape") or call.get("auto_pad", "NOTSET").startswith("SAME"):
        raise Untranslatable("its padding follows from the shape of its result")
    slides = _slides(call, shape_of(weight)[2:])
    extras = call.get("output_padding", [0] * len(slides))
    if len(slides) == 3:
        return _volume_spread(call, slides, extras)
    convolve = F.conv_transpose1d if len(slides) == 1 else F.conv_transpose2d
    strides, dilations = [s.stride for s in slides], [s.dilation for s in slides]
    pads = [min(s.before, s.after) for s in slides]
    x = convolve(x, weight, call.optional(2), strides, pads, extras, groups, dilations)
    cuts = [(pad - s.before, pad - s.after) for pad, s in zip(pads, slides, strict=True)]
    return padded(x, [low for low, _ in cuts], [high for _, high in cuts])


def _volume_spread(call: Call, slides: list[_Slide], extras: list[int]) -> Tensor:
    """A plain convolution by the mirrored weights, over the input with zeros put between."""
    x, groups, plain_slides = call[0], call.get("group", 1), []
    for axis, (slide, extra) in enumerate(zip(slides, extras, strict=True), 2):
        spaced = padded(x.movedim(axis, -1).unsqueeze(-1), [0], [slide.stride - 1]).flatten(-2)
        ends = slide.reach - 1 - slide.before, slide.reach - slide.stride - slide.after + extra
        x = padded(spaced, ends[:1], ends[1:]).movedim(-1, axis)
        plain_slides.append(replace(slide, total=plain(x.shape[axis]), stride=1, before=0, after=0))
    is_known = call.constant(1) is not None
    with eagerly() if is_known else nullcontext():
        weight = call[1].flip(2, 3, 4).unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1)
    return _volume_convolved(call, x, constant_of(weight) if is_known else weight, plain_slides)


def _pooled(x: Tensor, slides: list[_Slide], *, mean: bool) -> Tensor:
    """Of a tensor that is padded already."""
    join = torch.add if mean else torch.maximum
    if not x.is_floating_point() or len(slides) == 3 or any(s.dilation > 1 for s in slides):
        for axis, slide in enumerate(slides, 2):
            x = reduce(join, slide.taps(x, axis))
        return x / math.prod(slide.kernel for slide in slides) if mean else x
    if len(slides) == 1:
        return _pooled(x.unsqueeze(3), [*slides, _Slide(1, 1, 1, 1, 0, 0)], mean=mean).squeeze(3)
    pool = F.avg_pool2d if mean else F.max_pool2d
    return pool(x, [s.kernel for s in slides], [s.stride for s in slides])


def _is_native(x: Tensor, slides: list[_Slide]) -> bool:
    fits = (s.is_even and s.dilation == 1 and s.before <= s.kernel // 2 for s in slides)
    return len(slides) == 2 and x.is_floating_point() and all(fits)


@rule("MaxPool")
def max_pool(call: Call) -> Tensor:
    x, slides = call[0], _slides(call, kernel := call.get("kernel_shape"))
    slides = [slide.rounded_up() for slide in slides] if call.get("ceil_mode") else slides
    if _is_native(x, slides):
        return F.max_pool2d(x, kernel, [s.stride for s in slides], [s.before for s in slides])
    lowest = -math.inf if x.is_floating_point() else torch.iinfo(x.dtype).min
    return _pooled(_padded(x, slides, lowest), slides, mean=False)


@rule("AveragePool")
def average_pool(call: Call) -> Tensor:
    x, given = call[0], _slides(call, kernel := call.get("kernel_shape"))
    slides = [slide.rounded_up() for slide in given] if call.get("ceil_mode") else given
    counts_pads = bool(call.get("count_include_pad"))
    if _is_native(x, slides) and _is_native(x, given) and not counts_pads:
        strides, pads = [s.stride for s in slides], [s.before for s in slides]
        return F.avg_pool2d(x, kernel, strides, pads, count_include_pad=False)
    means = _pooled(_padded(x, slides), slides, mean=True)
    for axis, (slide, own) in enumerate(zip(slides, given, strict=True), 2):
        low, high = (-own.before, own.total + own.after) if counts_pads else (0, own.total)
        if holds(low == -slide.before) and holds(high == slide.total + slide.after):
            continue
        with now_if_fixed(slide.count, slide.before, low, high):
            starts = torch.arange(slide.count).unsqueeze(1) * slide.stride - slide.before
            at = starts + torch.arange(slide.kernel) * slide.dilation
            share = torch.logical_and(at >= low, at < high).to(x.dtype).mean(1)
            share = share.reshape(-1, *[1] * (x.ndim - 1 - axis))
        means = means / share
    return means
