"""Arithmetic, logic, activations and casts."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from modelkiln.targets.executorch.translation.call import RULES, Call, Rule, rule
from modelkiln.targets.executorch.translation.values import Untranslatable, cast


def softplus(x: Tensor) -> Tensor:
    return torch.relu(x) + torch.log1p(torch.exp(-torch.abs(x)))


def _same(function: Callable[..., Tensor]) -> Rule:
    return lambda call: function(*call.tensors())


def _chained(function: Callable[[Tensor, Tensor], Tensor]) -> Rule:
    return lambda call: reduce(function, call.tensors())


_NAMESAKES = "Abs Neg Exp Log Sqrt Reciprocal Floor Ceil Round Sign Erf Sigmoid Sin Cos Tan Asin"
_NAMESAKES += " Acos Atan Sinh Cosh Tanh Asinh Acosh Atanh IsNaN Add Sub Mul Where"
RULES |= {op: _same(getattr(torch, op.lower())) for op in _NAMESAKES.split()}
RULES |= {
    "Identity": lambda call: call.value(0),
    "Dropout": lambda call: call.value(0),
    "Equal": _same(torch.eq),
    "Less": _same(torch.lt),
    "LessOrEqual": _same(torch.le),
    "Greater": _same(torch.gt),
    "GreaterOrEqual": _same(torch.ge),
    "Not": _same(torch.logical_not),
    "And": _same(torch.logical_and),
    "Or": _same(torch.logical_or),
    "Xor": _same(torch.logical_xor),
    "BitwiseNot": _same(torch.bitwise_not),
    "BitwiseAnd": _same(torch.bitwise_and),
    "BitwiseOr": _same(torch.bitwise_or),
    "BitwiseXor": _same(torch.bitwise_xor),
    "Min": _chained(torch.minimum),
    "Max": _chained(torch.maximum),
    "Sum": _chained(torch.add),
    "Mean": lambda call: reduce(torch.add, call.tensors()) / len(call.node.inputs),
    "Cast": lambda call: cast(call[0], call.type("to")),
    "CastLike": lambda call: cast(call[0], call[1].dtype),
    "Relu": _same(torch.relu),
    "HardSwish": _same(F.hardswish),
    "Softplus": _same(softplus),
    "Softsign": _same(lambda x: x / (torch.abs(x) + 1)),
    "Mish": _same(lambda x: x * torch.tanh(softplus(x))),
    "Swish": lambda call: call[0] * torch.sigmoid(call[0] * call.attribute("alpha")),
    "PRelu": _same(lambda x, slope: torch.relu(x) - torch.relu(-x) * slope),
    "LeakyRelu": lambda call: F.leaky_relu(call[0], call.attribute("alpha")),
    "Elu": lambda call: F.elu(call[0], call.attribute("alpha")),
    "Celu": lambda call: F.elu(call[0] / call.attribute("alpha")) * call.attribute("alpha"),
    "Selu": lambda call: F.elu(call[0], call.attribute("alpha")) * call.attribute("gamma"),
    "HardSigmoid": lambda call: F.hardtanh(
        call[0] * call.attribute("alpha") + call.attribute("beta"), 0.0, 1.0
    ),
    "ThresholdedRelu": lambda call: call[0].masked_fill(
        torch.logical_not(call[0] > call.attribute("alpha")), 0
    ),
}


def _truncated(a: Tensor, b: Tensor) -> Tensor:
    """The kernel's own goes through float64, which does not hold every int64."""
    if a.dtype != torch.int64:
        return torch.div(a, b, rounding_mode="trunc")
    floor = torch.div(a, b, rounding_mode="floor")
    return floor + torch.logical_and(floor < 0, floor * b != a).to(a.dtype)


@rule("Div")
def div(call: Call) -> Tensor:
    a, b = call.tensors()
    return a / b if a.is_floating_point() else _truncated(a, b)


@rule("Mod")
def mod(call: Call) -> Tensor:
    a, b = call.tensors()
    if a.is_floating_point():
        return torch.fmod(a, b) if call.attribute("fmod") else torch.remainder(a, b)
    # For integers, one kernel has the wrong sign and the other goes through floating point.
    is_truncated = call.attribute("fmod")
    return a - (_truncated(a, b) if is_truncated else torch.div(a, b, rounding_mode="floor")) * b


@rule("Pow")
def power(call: Call) -> Tensor:
    x, exponent = call[0], call.constant(1)
    if exponent is not None and exponent.size == 1 and exponent.ndim <= x.ndim:
        if (n := exponent.item()) == 2 or (not x.is_floating_point() and n in range(1, 64)):
            return reduce(torch.mul, [x] * int(n))  # the kernel's integers go through float64
        return cast(torch.pow(x, exponent.item()), x.dtype)
    return cast(torch.pow(x, call[1]), x.dtype)


@rule("BitShift")
def bit_shift(call: Call) -> Tensor:
    is_left = call.attribute("direction") == "LEFT"
    return (torch.bitwise_left_shift if is_left else torch.bitwise_right_shift)(call[0], call[1])


@rule("IsInf")
def is_inf(call: Call) -> Tensor:
    above, below = call[0] == math.inf, call[0] == -math.inf
    above = above if call.attribute("detect_positive") else torch.zeros_like(above)
    return torch.logical_or(above, below) if call.attribute("detect_negative") else above


@rule("Clip")
def clip(call: Call) -> Tensor:
    x, low, high = call[0], call.constant(1), call.constant(2)
    if x.is_floating_point() and low is not None and high is not None and low <= high:
        return F.hardtanh(x, low.item(), high.item())  # XNNPACK fuses it into the step before
    if not (call.has(1) and call.has(2)) and call.bounds(0).may_be_infinite:
        limits = torch.finfo(x.dtype)  # which ONNX takes for a limit that is left out
        x = x.clamp(None if call.has(1) else limits.min, None if call.has(2) else limits.max)
    x = torch.maximum(x, call[1]) if call.has(1) else x
    return torch.minimum(x, call[2]) if call.has(2) else x


@rule("Gelu")
def gelu(call: Call) -> Tensor:
    x = call[0]
    if call.attribute("approximate") == "none":
        return F.gelu(x)
    # XNNPACK would take torch's own, and compute the exact one.
    return x * (torch.tanh((x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)) + 1) * 0.5


def _per_axis(call: Call, index: int, rank: int) -> Any:
    if call.attribute("block_size"):
        raise Untranslatable("it is quantized in blocks")
    if not call.has(index):
        return 0
    x = cast(call[index], call[1].dtype)
    return x.reshape(-1, *[1] * (rank - 1 - call.attribute("axis") % rank)) if x.ndim else x


@rule("QuantizeLinear")
def quantize(call: Call) -> Tensor:
    x, dtype = call[0], call[2].dtype if call.has(2) else call.type("output_dtype", torch.uint8)
    steps = torch.round(x / _per_axis(call, 1, x.ndim)) + _per_axis(call, 2, x.ndim)
    return torch.clamp(steps, torch.iinfo(dtype).min, torch.iinfo(dtype).max).to(dtype)


@rule("DequantizeLinear")
def dequantize(call: Call) -> Tensor:
    x = cast(call[0], call[1].dtype)
    result: Tensor = (x - _per_axis(call, 2, x.ndim)) * _per_axis(call, 1, x.ndim)
    return result
