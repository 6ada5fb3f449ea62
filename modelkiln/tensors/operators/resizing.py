"""Interpolation and sampling on a grid."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from modelkiln.tensors import arrays, symbols
from modelkiln.tensors.errors import NoRule
from modelkiln.tensors.operators.arithmetic import fmod
from modelkiln.tensors.operators.creation import linspace
from modelkiln.tensors.operators.registry import RULES, each_axis, rule
from modelkiln.tensors.symbols import Number, known, static
from modelkiln.tensors.tensor import Operand, Size, Tensor, binary, emit, ints, scalar, where

_NEAREST = 1
_ZEROS, _REFLECTION = 0, 2

Axis = tuple[Size, Size, Number]
"""The old size, the new size, and the scale factor where one is given that differs from theirs."""


def _axes(x: Tensor, sizes: Sequence[Size] | None, scales: Sequence[Any]) -> list[Axis]:
    """One overload takes a list of factors, and the other a factor for each axis."""
    count = x.rank - 2
    factors = (
        scales[0] if scales and isinstance(scales[0], list) else [*scales, *[None] * count][:count]
    )
    if sizes is None:
        sizes = [symbols.to_int(old * f) for old, f in zip(x.shape[2:], factors, strict=True)]
    rows = zip(x.shape[2:], each_axis(sizes, count), factors, strict=True)
    return [(a, b, None if f is None or known(symbols.equal(a * f, b)) else f) for a, b, f in rows]


def _step(axis: Axis, corners: bool = False) -> Tensor:
    """Input pixels for each output pixel, in float32 as torch has it."""
    old, new, factor = axis
    if corners:
        reach = scalar((old - 1) * symbols.minimum(new - 1, 1), torch.float32)
        return binary("Div", reach, symbols.maximum(new - 1, 1))
    return scalar(old, torch.float32) / new if factor is None else scalar(1 / factor, torch.float32)


def _resize(x: Tensor, axes: Sequence[Axis], mode: str, coordinates: str, **options: Any) -> Tensor:
    shape = [*x.shape[:2], *(new for _, new, _ in axes)]
    inputs = [x, None, None, ints(shape)]
    return emit(
        "Resize",
        inputs,
        x.dtype,
        shape,
        mode=mode,
        coordinate_transformation_mode=coordinates,
        **options,
    )


def _nearest(offset: float, x: Tensor, sizes: Sequence[Size] | None, *scales: Any) -> Tensor:
    axes = _axes(x, sizes, scales)
    doubled = all(
        factor is None and new in (old, 2 * old, 4 * old, 8 * old) for old, new, factor in axes
    )
    if doubled and x.is_float:
        return _resize(x, axes, "nearest", "asymmetric", nearest_mode="floor")
    # Runtimes round the source position in their own ways, so it is computed here.
    for index, (old, new, factor) in enumerate(axes, 2):
        places = ((arrays.arange(new, torch.float32) + offset) * _step((old, new, factor))).to(
            torch.int64
        )
        if not offset and x.rank == 4 and factor is not None:  # torch's shortcuts ignore the factor
            places = where(scalar(symbols.equal(new, old)), arrays.arange(new), places)
            halved = RULES["floor_divide"](arrays.arange(new), 2)
            places = where(scalar(symbols.equal(new, 2 * old)), halved, places)
        x = arrays.take(x, index, arrays.clamp(places, None, old - 1))
    return x


def triangle(distance: Tensor) -> Tensor:
    return arrays.clamp(1 - distance, 0.0)


def cubic(a: float, distance: Tensor) -> Tensor:
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = (((distance - 5) * distance + 8) * distance - 4) * a
    return where(distance < 1, near, where(distance < 2, far, 0.0))


def _lanczos(distance: Tensor) -> Tensor:
    angle = distance * math.pi
    value = angle.apply("Sin") * (angle / 3).apply("Sin") * 3 / (angle * angle)
    return where(distance < 1e-6, 1.0, where(distance < 3, value, 0.0))


def _smooth(
    mode: str, x: Tensor, sizes: Sequence[Size] | None, corners: Number, *scales: Any
) -> Tensor:
    axes = _axes(_floats(x), sizes, scales)
    if corners or all(factor is None for _, _, factor in axes):
        return _resize(x, axes, mode, "align_corners" if corners else "half_pixel")
    return interpolated(mode, x, axes, False)


def interpolated(mode: str, x: Tensor, axes: Sequence[Axis], corners: bool) -> Tensor:
    """Gathers and weighs each result's neighbours along each axis in turn, as torch does."""
    kernel, taps = (
        (triangle, (0, 1)) if mode == "linear" else (partial(cubic, -0.75), (-1, 0, 1, 2))
    )
    for index, (old, new, factor) in reversed(list(enumerate(axes, 2))):
        step, places = _step((old, new, factor), corners), arrays.arange(new, torch.float32)
        source = places * step if corners else (places + 0.5) * step - 0.5
        spacing: Operand = 1
        if mode == "linear":  # on an axis that keeps its size, both taps are the pixel itself
            is_kept = scalar(symbols.equal(old, new))
            source, spacing = where(is_kept, places, arrays.clamp(source, 0.0)), ~is_kept
        parts = []
        for tap in taps:
            below = source.apply("Floor")
            weight = arrays.along(kernel(abs(source - (below + tap))), index, x.rank).to(x.dtype)
            place = below.to(torch.int64) + binary("Mul", spacing, tap)
            parts.append(arrays.take(x, index, arrays.clamp(place, 0, old - 1)) * weight)
        x = sum(parts[1:], parts[0])
    return x


def _antialiased(
    kernel: Callable[[Tensor], Tensor],
    reach: int,
    x: Tensor,
    sizes: Sequence[Size] | None,
    corners: Number,
    *scales: Any,
) -> Tensor:
    """The kernel is `reach` pixels wide to either side, and is stretched by the shrinking."""
    for index, (old, new, factor) in reversed(list(enumerate(_axes(_floats(x), sizes, scales), 2))):
        if old == new:
            continue
        step = _step((old, new, factor), bool(corners))
        centres, stretch = (arrays.arange(new, torch.float32) + 0.5) * step, arrays.clamp(step, 1.0)
        starts, ends = (
            arrays.clamp((centres + stretch * side + 0.5).to(torch.int64), 0, old)
            for side in (-reach, reach)
        )
        widest = symbols.ceil_divide(reach * old, symbols.maximum(new - bool(corners), 1))
        most = symbols.minimum(2 * symbols.maximum(widest, reach) + 1, old)
        places = starts + arrays.unsqueeze(arrays.arange(most), 1)
        weights = where(places < ends, kernel(abs(places - centres + 0.5) / stretch), 0.0)
        total = arrays.total(weights, 0, True)
        weights = (weights / where(total.equals(0), 1.0, total)).to(x.dtype)
        weights = arrays.reshape(weights, [most, new, *[1] * (x.rank - index - 1)])
        x = arrays.total(arrays.taps(x, index, starts, ends, most) * weights, index)
    return x


def _floats(x: Tensor) -> Tensor:
    if not x.is_float:
        raise NoRule("it interpolates integers, which torch does in fixed point")
    return x


for _n, _linear in ((1, "linear"), (2, "bilinear"), (3, "trilinear")):
    RULES[f"upsample_nearest{_n}d"] = partial(_nearest, 0.0)
    RULES[f"_upsample_nearest_exact{_n}d"] = partial(_nearest, 0.5)
    RULES[f"upsample_{_linear}{_n}d"] = partial(_smooth, "linear")
RULES |= {
    "upsample_bicubic2d": partial(_smooth, "cubic"),
    "_upsample_bilinear2d_aa": partial(_antialiased, triangle, 1),
    "_upsample_bicubic2d_aa": partial(_antialiased, partial(cubic, -0.5), 2),
    "_upsample_lanczos2d_aa": partial(_antialiased, _lanczos, 3),
}


def _voxel(place: Tensor, size: Size, padding: int, corners: bool) -> Tensor:
    """From the grid's -1 to 1, to a position along an axis."""
    low, span = (0.0, size - 1) if corners else (-0.5, size)
    place = (place + 1) / 2 * span if corners else ((place + 1) * span - 1) / 2
    if padding == _REFLECTION:
        turned = fmod(abs(place - low), 2 * symbols.maximum(span, 1))
        place = span - abs(span - turned) + low
    least, most = (-2, size) if padding == _ZEROS else (0, size - 1)
    return where(place > least, arrays.clamp(place, None, most), least)  # the least for NaN too


def sampled(x: Tensor, grid: Tensor, mode: int, padding: int, corners: bool) -> Tensor:
    """Gathers each point's neighbours and weighs them. Opset 18 has no operator for volumes."""
    points = arrays.reshape(grid, [grid.shape[0], 1, symbols.product(grid.shape[1:-1]), x.rank - 2])
    taps, count = [(scalar(0), scalar(1, x.dtype))], symbols.product(x.shape[2:])
    for axis, size in enumerate(x.shape[2:]):
        place = _voxel(arrays.take(points, -1, -1 - axis), size, padding, corners)
        nearest, sides = place.apply("Round" if mode == _NEAREST else "Floor"), []
        for side in [nearest] if mode == _NEAREST else [nearest, nearest + 1]:
            share = 1.0 if mode == _NEAREST else 1 - abs(place - side)
            is_inside = (side >= 0) & (side < size)
            step = where(is_inside, side.to(torch.int64), count)
            sides.append((step, where(is_inside, share, 0.0, x.dtype)))
        taps = [
            (arrays.clamp(at * size + step, None, count), weight * share)
            for at, weight in taps
            for step, share in sides
        ]
    # A tap that is outside reads one more element, which is 0.
    voxels, shape = arrays.pad(RULES["flatten"](x, 2), [(0, 1)]), [*x.shape[:2], points.shape[2]]
    parts = [arrays.gather(voxels, 2, arrays.expand(at, shape)) * weight for at, weight in taps]
    return arrays.reshape(sum(parts[1:], parts[0]), [*x.shape[:2], *grid.shape[1:-1]])


@rule("grid_sampler", "grid_sampler_2d", "grid_sampler_3d")
def grid_sampler(x: Tensor, grid: Tensor, mode: Number, padding: Number, corners: Number) -> Tensor:
    if x.rank != 4:
        return sampled(x, grid, static(mode), static(padding), bool(corners))
    return emit(
        "GridSample",
        [x, grid],
        x.dtype,
        [*x.shape[:2], *grid.shape[1:3]],
        mode=("bilinear", "nearest", "bicubic")[static(mode)],
        padding_mode=("zeros", "border", "reflection")[static(padding)],
        align_corners=int(bool(corners)),
    )


@rule("affine_grid_generator")
def affine_grid(theta: Tensor, shape: Sequence[Size], corners: Number) -> Tensor:
    sizes, lines = shape[2:], []
    for axis, size in enumerate(sizes):
        reach = symbols.to_float(symbols.minimum(size - 1, 1)) if corners else (size - 1) / size
        lines.append(arrays.along(linspace(-reach, reach, size, theta.dtype), axis, len(sizes)))
    points = arrays.stack(arrays.broadcast(*reversed(lines), scalar(1, theta.dtype)), -1)
    points = arrays.reshape(points, [symbols.product(sizes), len(sizes) + 1])
    return arrays.reshape(
        arrays.matmul(points, arrays.transpose(theta)), [shape[0], *sizes, len(sizes)]
    )
