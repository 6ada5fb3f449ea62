"""Normalisation layers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from modelkiln.tensors import arrays, symbols
from modelkiln.tensors.errors import CannotLift
from modelkiln.tensors.operators.registry import rule
from modelkiln.tensors.symbols import Number, static
from modelkiln.tensors.tensor import Size, Tensor, emit

Weight = Tensor | None


def _standardised(x: Tensor, axes: Sequence[int], epsilon: Number) -> Tensor:
    centred = x - arrays.mean(x, axes, True)
    variance: Tensor = arrays.mean(centred * centred, axes, True) + epsilon
    return centred / variance.apply("Sqrt")


def _per_channel(x: Tensor, weight: Weight, bias: Weight) -> Tensor:
    x = x if weight is None else x * arrays.along(weight, 1, x.rank)
    return x if bias is None else x + arrays.along(bias, 1, x.rank)


def _or_filled(weight: Weight, shape: Sequence[Size], value: int, like: Tensor) -> Tensor:
    return arrays.full(shape, value, like.dtype) if weight is None else weight.to(like.dtype)


@rule("batch_norm")
def batch_norm(
    x: Tensor,
    weight: Weight,
    bias: Weight,
    mean: Weight,
    variance: Weight,
    training: Number,
    _momentum: Any,
    epsilon: Number,
    *_: Any,
) -> Tensor:
    if mean is None or variance is None:
        return _per_channel(_standardised(x, [0, *range(2, x.rank)], epsilon), weight, bias)
    if training:
        raise CannotLift("it updates its running statistics")
    given = zip((weight, bias, mean, variance), (1, 0, 0, 1), strict=True)
    inputs = [x, *(_or_filled(tensor, mean.shape, value, x) for tensor, value in given)]
    return emit("BatchNormalization", inputs, x.dtype, x.shape, epsilon=float(static(epsilon)))


@rule("instance_norm")
def instance_norm(
    x: Tensor,
    weight: Weight,
    bias: Weight,
    mean: Weight,
    variance: Weight,
    own_statistics: Number,
    *rest: Any,
) -> Tensor:
    if own_statistics and mean is None:
        return _per_channel(_standardised(x, range(2, x.rank), rest[1]), weight, bias)
    return batch_norm(x, weight, bias, mean, variance, own_statistics, *rest)


@rule("group_norm")
def group_norm(
    x: Tensor, groups: Size, weight: Weight, bias: Weight, epsilon: Number, *_: Any
) -> Tensor:
    grouped = arrays.reshape(x, [x.shape[0], groups, symbols.product(x.shape[1:]) // groups])
    return _per_channel(arrays.reshape(_standardised(grouped, [2], epsilon), x.shape), weight, bias)


@rule("layer_norm")
def layer_norm(
    x: Tensor, shape: Sequence[Size], weight: Weight, bias: Weight, epsilon: Number, *_: Any
) -> Tensor:
    inputs = [x, _or_filled(weight, shape, 1, x), _or_filled(bias, shape, 0, x)]
    epsilon = float(static(epsilon))
    return emit("LayerNormalization", inputs, x.dtype, x.shape, axis=-len(shape), epsilon=epsilon)


@rule("rms_norm")
def rms_norm(
    x: Tensor, shape: Sequence[Size], weight: Weight = None, epsilon: Number = None
) -> Tensor:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    power = arrays.mean(wide * wide, range(-len(shape), 0), True)
    wide = wide / (power + (torch.finfo(wide.dtype).eps if epsilon is None else epsilon)).apply(
        "Sqrt"
    )
    return (wide if weight is None else wide * weight).to(x.dtype)


def _statistics(x: Tensor, axes: Sequence[int], epsilon: Number) -> tuple[Tensor, Tensor]:
    centre = arrays.mean(x, axes, True)
    variance: Tensor = arrays.mean((x - centre) * (x - centre), axes, True) + epsilon
    return centre, 1 / variance.apply("Sqrt")


@rule("native_layer_norm")
def native_layer_norm(
    x: Tensor, shape: Sequence[Size], weight: Weight, bias: Weight, epsilon: Number
) -> tuple[Tensor, ...]:
    statistics = _statistics(x, range(-len(shape), 0), epsilon)
    return layer_norm(x, shape, weight, bias, epsilon), *statistics


@rule("native_group_norm")
def native_group_norm(x: Tensor, weight: Weight, bias: Weight, *rest: Any) -> tuple[Tensor, ...]:
    *_, groups, epsilon = rest
    grouped = arrays.reshape(x, [x.shape[0], groups, symbols.product(x.shape[1:]) // groups])
    statistics = (arrays.squeeze(each, [2]) for each in _statistics(grouped, [2], epsilon))
    return group_norm(x, groups, weight, bias, epsilon), *statistics
