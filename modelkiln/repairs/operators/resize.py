"""A resize = along each axis in turn, a weighted sum of the pixels near each source position.

With antialiasing the filter is stretched by the factor of shrinking, which for a linear filter is
an average over the area. It also takes the axes and the ways of placing pixels that TensorRT lacks.
It declines to interpolate integers, which runtimes round in their own ways.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial, reduce
from typing import NamedTuple

import onnx_ir as ir
import torch

from modelkiln.repairs.lifted import Call, LiftedRule, attribute
from modelkiln.repairs.rule import Context, RepairDeclined
from modelkiln.tensors import arrays, coordinates, symbols
from modelkiln.tensors.operators.resizing import cubic, triangle
from modelkiln.tensors.tensor import Size, Tensor, binary, scalar, where

_PLACING = "coordinate_transformation_mode"
_POLICY = "keep_aspect_ratio_policy"
_CROP = "tf_crop_and_resize"


class _Axis(NamedTuple):
    axis: int
    entry: int
    """Its place in the node's scales, sizes and region."""
    old: Size
    new: Size
    scale: Tensor


class Resize(LiftedRule):
    code = "resize"
    summary = (
        "A resize with antialiasing or an unusual coordinate mode became weighted sums along each "
        "axis."
    )
    order = 1130
    exact = False
    operators = ("Resize",)

    def is_refused(self, node: ir.Node, context: Context) -> bool:
        return bool(
            attribute(node, "antialias")
            or attribute(node, _PLACING) in ("half_pixel_symmetric", _CROP)
            or attribute(node, _POLICY, "stretch") != "stretch"
            or _interpolates_outer_axes(node, context)
        )

    def compute(self, call: Call) -> Tensor:
        x, is_nearest = call[0], call.attribute("mode", "nearest") == "nearest"
        if not x.is_float and not is_nearest:
            raise RepairDeclined(
                "It interpolates integers, which runtimes round in their own ways."
            )
        outside = []
        for axis in reversed(list(_axes(call, x))):
            source = _source(call, axis)
            if is_nearest:
                x = arrays.take(x, axis.axis, _inside(_nearest(call, axis, source), axis))
            else:
                x = _filtered(call, x, axis, source)
            if call.attribute(_PLACING) == _CROP:
                outside += [arrays.along((source < 0) | (source > axis.old - 1), axis.axis, x.rank)]
        for mask in outside:
            x = where(mask, call.attribute("extrapolation_value", 0.0), x, x.dtype)
        return x


def _single(size: Size) -> Tensor:
    return scalar(size, torch.float32)


def _times(size: Size, scale: Tensor, plus: float = 0.0) -> Size:
    if scale.constant is not None and arrays.is_static(size):
        return int(scale.constant * size + plus)
    whole = (_single(size) * scale + plus).to(torch.int64)
    return symbols.make("item", int, whole.value, bounds=(0, float("inf")))


def _axes(call: Call, x: Tensor) -> Iterator[_Axis]:
    """Those that change."""
    axes = [x.axis(axis) for axis in call.attribute("axes", range(x.rank))]
    olds, factors = [x.shape[axis] for axis in axes], call.optional(2)
    if factors is not None and factors.numel != 0:
        scales = [arrays.take(factors, 0, entry) for entry in range(len(axes))]
        news = [*map(_times, olds, scales)]
    else:
        news = call.sizes(3)
        scales = [_single(new) / _single(old) for old, new in zip(olds, news, strict=True)]
        if op := {"not_larger": "Min", "not_smaller": "Max"}.get(call.attribute(_POLICY)):
            scales = [reduce(partial(binary, op), scales)] * len(axes)
            news = [*map(_times, olds, scales, [0.5] * len(axes))]
    for entry, (axis, old, new, scale) in enumerate(zip(axes, olds, news, scales, strict=True)):
        if call.attribute(_PLACING) == _CROP:
            yield _Axis(axis, entry, old, new, scale)
        elif scale.constant is not None:
            yield from [] if scale.constant == 1 else [_Axis(axis, entry, old, new, scale)]
        elif old != new and not (
            axis < min(2, x.rank - 2) and _keeps_size(call.node, call.g.context, axis)
        ):
            yield _Axis(axis, entry, old, new, scale)


def _sizes(node: ir.Node, context: Context, axis: int) -> list[list[int | None]]:
    ends = [value for value in (node.inputs[0], node.outputs[0]) if value]
    return [[at.outline(value).size(axis) for value in ends] for at in context.sizes.points]


def _keeps_size(node: ir.Node, context: Context, axis: int) -> bool:
    return all(old is not None and old == new for old, new in _sizes(node, context, axis))


def _interpolates_outer_axes(node: ir.Node, context: Context) -> bool:
    inner = {"linear": 3, "cubic": 2}.get(attribute(node, "mode"))
    outer = range((context.sizes.rank(node.outputs[0]) or 0) - inner if inner else 0)
    pairs = (pair for axis in outer for pair in _sizes(node, context, axis))
    return any(None not in pair and pair[0] != pair[1] for pair in pairs)


def _source(call: Call, axis: _Axis) -> Tensor:
    """Where each new pixel lies among the old ones."""
    placing, (_, entry, old, new, scale) = call.attribute(_PLACING), axis
    places = arrays.arange(new, torch.float32)
    if placing != _CROP:
        return coordinates.sources(placing, places, old, new, scale)
    region, gaps = call[1].to(torch.float32), symbols.maximum(new - 1, 1)
    start, end = (arrays.take(region, 0, at) for at in (entry, entry + region.numel // 2))
    spaced = start * (old - 1) + places * (end - start) * (old - 1) / gaps
    return where(scalar(new > 1), spaced, (start + end) * 0.5 * (old - 1))


def _nearest(call: Call, axis: _Axis, source: Tensor) -> Tensor:
    factor = None if axis.scale.constant is None else float(axis.scale.constant)
    is_fixed = factor is not None and arrays.is_static(axis.old)
    if coordinates.has_open_ties(call.attribute(_PLACING), factor, is_fixed=is_fixed):
        raise RepairDeclined(f"{coordinates.OPEN_TIES.capitalize()}.")
    shift, op = coordinates.ROUNDINGS[call.attribute("nearest_mode")]
    return (source + shift).apply(op)


def _inside(places: Tensor, axis: _Axis) -> Tensor:
    return arrays.clamp(places.to(torch.int64), 0, axis.old - 1)


def _filtered(call: Call, x: Tensor, axis: _Axis, source: Tensor) -> Tensor:
    curve, reach = triangle, 1
    if call.attribute("mode") == "cubic":
        curve, reach = partial(cubic, call.attribute("cubic_coeff_a", -0.75)), 2
    squeeze = scalar(1.0, torch.float32)
    if call.attribute("antialias"):
        squeeze = arrays.clamp(axis.scale, None, 1.0)
        halves = 2 * axis.new - (call.attribute(_POLICY, "stretch") != "stretch")  # rounded up
        stretched = symbols.ceil_divide(2 * reach * axis.old, symbols.maximum(halves, 1))
        reach = symbols.maximum(stretched, reach)
    source = arrays.unsqueeze(source, 1)
    taps = source.apply("Floor") + (arrays.arange(2 * reach, torch.float32) - (reach - 1))
    weights = curve(abs(taps - source) * squeeze)
    if call.attribute("exclude_outside"):
        weights = where((taps >= 0) & (taps < axis.old), weights, 0.0)
    total = arrays.total(weights, 1, True)
    weights = (weights / where(total.equals(0), 1.0, total)).to(x.dtype)
    weights = arrays.reshape(weights, [*weights.shape, *[1] * (x.rank - axis.axis - 1)])
    near = arrays.take(x, axis.axis, _inside(taps, axis))
    return arrays.total(where(weights.equals(0), 0.0, near) * weights, axis.axis + 1)
