"""Activations, and dropout in eval mode."""

from __future__ import annotations

import math
from typing import Any

import torch

from modelkiln.tensors import arrays
from modelkiln.tensors.errors import Draws
from modelkiln.tensors.operators.arithmetic import clamp, expm1
from modelkiln.tensors.operators.registry import RULES, rule
from modelkiln.tensors.symbols import Number, static, to_int
from modelkiln.tensors.tensor import Tensor, where

RULES |= {
    "relu": lambda x: x.apply("Relu") if x.is_float else arrays.clamp(x, 0),
    "relu6": lambda x: clamp(x, 0, 6),
    "leaky_relu": lambda x, slope=0.01: x.apply("LeakyRelu", alpha=float(static(slope))),
    "silu": lambda x: x * x.apply("Sigmoid"),
    "selu": lambda x: x.apply("Selu"),
    "mish": lambda x: x * x.apply("Softplus").apply("Tanh"),
    "hardsigmoid": lambda x: x.apply("HardSigmoid", alpha=1 / 6, beta=0.5),
    "hardswish": lambda x: x * x.apply("HardSigmoid", alpha=1 / 6, beta=0.5),
    "log_sigmoid": lambda x: -(-x).apply("Softplus"),
    "threshold": lambda x, limit, value: where(x <= limit, value, x, x.dtype),
}


@rule("hardtanh")
def hardtanh(x: Tensor, low: Number = -1, high: Number = 1) -> Tensor:
    return clamp(x, low, high) if x.is_float else clamp(x, to_int(low), to_int(high))


@rule("glu")
def glu(x: Tensor, dim: Number = -1) -> Tensor:
    half = x.shape[x.axis(dim)] // 2
    return arrays.narrow(x, dim, 0, half) * arrays.narrow(x, dim, half, half).apply("Sigmoid")


@rule("gelu")
def gelu(x: Tensor, approximate: str = "none") -> Tensor:
    if approximate == "tanh":
        return x * (1 + ((x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)).apply("Tanh")) * 0.5
    return x * ((x / math.sqrt(2)).apply("Erf") + 1) * 0.5


@rule("elu")
def elu(x: Tensor, alpha: Number = 1, scale: Number = 1, input_scale: Number = 1) -> Tensor:
    if scale == input_scale == 1:
        return x.apply("Elu", alpha=float(static(alpha)))
    return where(x > 0, x * scale, expm1(x * input_scale) * (alpha * scale))


@rule("softplus")
def softplus(x: Tensor, beta: Number = 1, threshold: Number = 20) -> Tensor:
    return where(x * beta > threshold, x, (x * beta).apply("Softplus") / beta)


@rule("prelu")
def prelu(x: Tensor, weight: Tensor) -> Tensor:
    slope = arrays.along(weight, 1, x.rank) if x.rank > 1 else arrays.reshape(weight, [])
    return where(x > 0, x, x * slope)


@rule("softmax", "special_softmax")
def softmax(x: Tensor, dim: Number, dtype: torch.dtype | None = None) -> Tensor:
    return _over_axis("Softmax", x.to(dtype), dim)


@rule("log_softmax", "special_log_softmax")
def log_softmax(x: Tensor, dim: Number, dtype: torch.dtype | None = None) -> Tensor:
    return _over_axis("LogSoftmax", x.to(dtype), dim)


RULES["_softmax"] = lambda x, dim, _: softmax(x, dim)
RULES["_log_softmax"] = lambda x, dim, _: log_softmax(x, dim)


def _over_axis(op: str, x: Tensor, dim: Number) -> Tensor:
    return arrays.reshape((x if x.rank else arrays.flat(x)).apply(op, axis=x.axis(dim)), x.shape)


@rule("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout")
def dropout(x: Any, probability: Number, train: Number) -> Any:
    if train and probability:
        raise Draws("it draws random numbers")
    return x


@rule("rrelu")
def rrelu(
    x: Tensor, lower: Number, upper: Number, training: Number, generator: Any = None
) -> Tensor:
    return where(x > 0, x, dropout(x, 1, training) * ((lower + upper) / 2))
