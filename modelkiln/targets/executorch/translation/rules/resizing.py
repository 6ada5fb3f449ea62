"""Resizing, and sampling at given places."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from fractions import Fraction
from functools import reduce

import torch
from torch import Tensor
from torch.nn import functional as F

from modelkiln.targets.executorch.translation.call import Call, rule
from modelkiln.targets.executorch.translation.ranges import holds, most
from modelkiln.targets.executorch.translation.rules.shapes import now_if_fixed, padded
from modelkiln.targets.executorch.translation.values import (
    MAY_NOT_BE_FINITE,
    Size,
    Untranslatable,
    cast,
    is_fixed,
    plain,
    shape_of,
)
from modelkiln.tensors import coordinates

_FINEST = 1024
_FAR = 1e4
"""All taps are then off the image, and their places still fit the kernel's integers."""
_SAMPLING = {"linear": "bilinear", "cubic": "bicubic"}


@dataclass(frozen=True)
class _Axis:
    index: int
    old: Size
    new: Size
    factor: float | None
    """Only where it is not the ratio of the sizes."""

    @property
    def scale(self) -> Tensor:
        return _number(self.factor) if self.factor else _number(self.new) / _number(self.old)

    def sources(self, transformation: str) -> Tensor:
        """Where in the input each element of the result lies."""
        at = torch.arange(self.new).float()
        return coordinates.sources(transformation, at, self.old, self.new, self.scale, _TRACED)


def _number(number: Size) -> Tensor:
    return torch.scalar_tensor(number, dtype=torch.float32)


_TRACED = coordinates.Arithmetic(_number, most, lambda size, x: x * (_number(size) > 1))


def _axes(call: Call, sizes: list[Size]) -> list[_Axis]:
    indices = [index % len(sizes) for index in call.attribute("axes", range(len(sizes)))]
    if call.has(3):
        if call.attribute("keep_aspect_ratio_policy", "stretch") != "stretch":
            raise Untranslatable("it does not resize with a policy for the aspect ratio")
        return [
            _Axis(i, sizes[i], new, None) for i, new in zip(indices, call.sizes(3), strict=True)
        ]
    if (factors := call.constant(2)) is None:
        raise Untranslatable("its scales are computed, and must be constants")
    axes = []
    for index, factor in zip(indices, factors, strict=True):
        old, ratio = sizes[index], Fraction(float(factor))
        if not is_fixed(old) and ratio.denominator > _FINEST:
            raise Untranslatable(f"it scales a dynamic size by {factor}, which is not exact")
        new = int(factor * old) if is_fixed(old) else old * ratio.numerator // ratio.denominator
        is_ratio = holds(new * ratio.denominator == old * ratio.numerator)
        axes.append(_Axis(index, old, plain(new), None if is_ratio else float(factor)))
    return axes


@rule("Resize")
def resize(call: Call) -> Tensor:
    x, mode = call[0], call.attribute("mode")
    transformation, sizes = call.attribute("coordinate_transformation_mode"), shape_of(x)
    if transformation not in coordinates.PLACINGS:
        raise Untranslatable(f"it does not resize with {transformation}")
    axes = [axis for axis in _axes(call, sizes) if axis.factor or not holds(axis.old == axis.new)]
    if (
        mode == "linear"
        and x.ndim == 4
        and x.is_floating_point()
        and not call.attribute("antialias")
        and not call.bounds(0).may_be_infinite  # the kernels take a + (b - a) * t
        and transformation in ("half_pixel", "pytorch_half_pixel", "align_corners")
        and all(axis.index > 1 and not axis.factor for axis in axes)
        and (transformation != "pytorch_half_pixel" or all(holds(a.new > 1) for a in axes))
    ):
        for axis in axes:
            sizes[axis.index] = axis.new
        corners = transformation == "align_corners"
        resized: Tensor = torch.ops.aten.upsample_bilinear2d.vec(x, sizes[2:], corners, None)
        return resized
    if mode != "nearest" and not x.is_floating_point():
        raise Untranslatable("it interpolates only floating-point tensors")
    for axis in reversed(axes):
        along = (
            _nearest
            if mode == "nearest"
            else _filtered
            if call.attribute("antialias")
            else _blended
        )
        x = along(call, x, axis, transformation)
    return x


def _nearest(call: Call, x: Tensor, axis: _Axis, transformation: str) -> Tensor:
    if coordinates.has_open_ties(
        transformation, axis.factor, is_fixed=is_fixed(axis.old) and is_fixed(axis.new)
    ):
        raise Untranslatable(coordinates.OPEN_TIES)
    with now_if_fixed(axis.old, axis.new):
        shift, op = coordinates.ROUNDINGS[call.attribute("nearest_mode")]
        at = getattr(torch, op.lower())(axis.sources(transformation) + shift)
        at = at.long().clamp(0, axis.old - 1)
    return torch.index_select(x, axis.index, at)


def _weight(call: Call, distance: Tensor) -> Tensor:
    d, a = torch.abs(distance), call.attribute("cubic_coeff_a", -0.75)
    if call.attribute("mode") == "linear":
        return torch.relu(1 - d)
    near, far = ((a + 2) * d - (a + 3)) * d * d + 1, (((d - 5) * d + 8) * d - 4) * a
    return torch.where(d <= 1, near, far * (d < 2))


def _blended(call: Call, x: Tensor, axis: _Axis, transformation: str) -> Tensor:
    along = [-1, *[1] * (x.ndim - 1 - axis.index)]
    with now_if_fixed(axis.old, axis.new):
        sources = axis.sources(transformation)
        if (
            call.attribute("mode") == "linear"
        ):  # at the end both taps are one pixel, and neither weighs 0
            last = _number(axis.old - 1)
            sources = torch.where(sources < last, sources.clamp(min=0), last + 0.5)
        taps = [
            torch.floor(sources) + k
            for k in ((0, 1) if call.attribute("mode") == "linear" else (-1, 0, 1, 2))
        ]
        weights = [_weight(call, sources - tap) for tap in taps]
        if call.attribute("exclude_outside"):
            weights = [
                w * (t >= 0) * (t < _number(axis.old)) for w, t in zip(weights, taps, strict=True)
            ]
            total = reduce(torch.add, weights)
            weights = [weight / total for weight in weights]
        weights = [cast(weight, x.dtype).reshape(along) for weight in weights]
        taps = [tap.long().clamp(0, axis.old - 1) for tap in taps]
    parts = (torch.index_select(x, axis.index, t) * w for t, w in zip(taps, weights, strict=True))
    return reduce(torch.add, parts)


def _filtered(call: Call, x: Tensor, axis: _Axis, transformation: str) -> Tensor:
    """With antialiasing the filter widens as the result shrinks, so it is one whole matrix."""
    if not call.attribute("exclude_outside"):
        raise Untranslatable("it antialiases only with `exclude_outside`")
    if not call.bounds(0).is_finite:
        raise Untranslatable(MAY_NOT_BE_FINITE)
    with now_if_fixed(axis.old, axis.new):
        distances = axis.sources(transformation) - torch.arange(axis.old).float().unsqueeze(1)
        weights = _weight(call, distances * axis.scale.clamp(max=1))
        weights = cast(weights / weights.sum(0, True), x.dtype)
    return torch.matmul(x.transpose(axis.index, -1), weights).transpose(axis.index, -1)


@rule("GridSample")
def grid_sample(call: Call) -> Tensor:
    if call[0].ndim != 4:
        raise Untranslatable("it samples only images of two axes")
    mode = _SAMPLING.get(mode := call.attribute("mode", "linear"), mode)
    padding, corners = (
        call.attribute("padding_mode", "zeros"),
        bool(call.attribute("align_corners")),
    )
    grid = call[1]
    if mode == "bilinear" and padding != "zeros" and call.bounds(0).may_be_infinite:
        return _sampled_by_taps(call[0], grid, corners=corners, reflects=padding == "reflection")
    if mode == "bicubic" and padding != "reflection" and call.bounds(1).magnitude > _FAR:
        grid = grid.clamp(-_FAR, _FAR)
    return F.grid_sample(call[0], grid, mode, padding, corners)


def _sampled_by_taps(x: Tensor, grid: Tensor, *, corners: bool, reflects: bool) -> Tensor:
    """The kernel reads the last pixel again with a weight of 0, which makes an infinity NaN."""
    batch, channels, height, width = shape_of(x)
    points, taps = grid.flatten(1, 2).unsqueeze(1), []
    for column, size in ((1, height), (0, width)):
        span, margin = _number(size - corners), 0.0 if corners else 0.5
        at = (points.select(3, column) + 1) * span / 2
        if reflects:
            at = span - torch.abs(torch.fmod(torch.abs(at), (span * 2).clamp(min=1)) - span)
        at = torch.minimum((at - margin).clamp(min=0), _number(size - 1))
        below = torch.floor(at)
        place, share = below.long().clamp(0, size - 1), at - below
        taps.append([(place, 1 - share), (place + 1, share)])
    pixels = padded(x, [0, 0], [1, 1]).flatten(2)
    terms = (
        torch.gather(pixels, 2, (row * (width + 1) + column).expand(batch, channels, -1)) * (a * b)
        for (row, a), (column, b) in itertools.product(*taps)
    )
    return reduce(torch.add, terms).reshape(batch, channels, *grid.shape[1:3])
