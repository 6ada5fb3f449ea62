"""Quantized tensors and layers.

The integers are held in float32, where sums of their products are exact up to 2^24, and are scaled
in the order that torch's x86 kernels use. Any other order would round some of them differently.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

import torch

from modelkiln.export.lifter import arrays
from modelkiln.export.lifter.composites import Quantized
from modelkiln.export.lifter.errors import NoRule
from modelkiln.export.lifter.rules import arithmetic
from modelkiln.export.lifter.rules.complex_numbers import MOVES
from modelkiln.export.lifter.rules.convolution import convolution
from modelkiln.export.lifter.rules.linear_algebra import linear
from modelkiln.export.lifter.rules.registry import RULES, rule
from modelkiln.export.lifter.symbols import static
from modelkiln.export.lifter.tensor import Operand, Tensor, binary, constant, item, scalar, where

_LIMITS = {torch.quint8: (0, 255), torch.qint8: (-128, 127), torch.qint32: (-(2**31), 2**31 - 1)}
_KEEP_THE_SCALE = {
    *MOVES,
    "max_pool1d",
    "max_pool2d",
    "max_pool3d",
    "dropout",
    "upsample_nearest2d",
}
_AVERAGE = {
    "adaptive_avg_pool2d",
    "avg_pool2d",
    "mean",
    "upsample_bilinear2d",
    "adaptive_avg_pool1d",
}


def _single(x: float) -> torch.Tensor:
    return torch.tensor(x, dtype=torch.float32)


def _number(x: Operand) -> Any:
    return static(item(x) if isinstance(x, Tensor) else x)


def _rounded(
    steps: Tensor,
    scale: float,
    zero_point: int,
    dtype: torch.dtype = torch.quint8,
    *,
    relu: bool = False,
) -> Quantized:
    low, high = _LIMITS[dtype]
    whole = arithmetic.clamp(steps.apply("Round") + zero_point, zero_point if relu else low, high)
    return Quantized((whole,), dtype, scale, zero_point)


@rule("quantize_per_tensor")
def quantize(
    x: Tensor,
    scale: Operand,
    zero_point: Operand,
    dtype: torch.dtype = torch.quint8,
    *,
    relu: bool = False,
) -> Quantized:
    scale, zero_point = _number(scale), int(_number(zero_point))
    return _rounded(x * constant(1 / _single(scale)), scale, zero_point, dtype, relu=relu)


def _centred(x: Quantized) -> Tensor:
    return x.parts[0] - x.zero_point


@rule("dequantize")
def dequantize(x: Quantized | Tensor) -> Tensor:
    return _centred(x) * x.scale if isinstance(x, Quantized) else x.to(torch.float32)


@rule("fake_quantize_per_tensor_affine")
def fake_quantize(x: Tensor, scale: Operand, zero_point: Operand, low: int, high: int) -> Tensor:
    scale = scale if isinstance(scale, Tensor) else scalar(scale, torch.float32)
    whole = arithmetic.clamp((x * (1 / scale)).apply("Round") + zero_point, low, high)
    return binary("Mul", whole - zero_point, scale)


@rule("fake_quantize_per_channel_affine")
def fake_quantize_channels(
    x: Tensor, scale: Tensor, zero_point: Tensor, dim: int, low: int, high: int
) -> Tensor:
    scale, zero_point = (arrays.along(t, x.axis(dim), x.rank) for t in (scale, zero_point))
    return fake_quantize(x, scale, zero_point, low, high)


def _unpack(weight: torch.Tensor) -> tuple[Tensor, torch.Tensor]:
    """Its integers less their zero points, and the scale of each output channel."""
    if weight.qscheme() == torch.per_tensor_affine:
        scales, zeros = _single(weight.q_scale()).reshape(1), _single(weight.q_zero_point())
    else:
        scales, zeros = weight.q_per_channel_scales().float(), weight.q_per_channel_zero_points()
    return constant(
        weight.int_repr().float() - zeros.reshape(-1, *[1] * (weight.dim() - 1))
    ), scales


def _requantized(
    sums: Tensor,
    axis: int,
    scales: torch.Tensor,
    bias: torch.Tensor | None,
    scale: float,
    zero_point: int,
    relu: bool,
) -> Quantized:
    def per_channel(values: torch.Tensor) -> Tensor:
        return arrays.along(constant(values), axis, sums.rank)

    sums = sums if bias is None else sums + per_channel(bias / scales)
    return _rounded(sums * per_channel(scales / _single(scale)), scale, zero_point, relu=relu)


def _linear(relu: bool, x: Quantized, packed: Any, scale: float, zero_point: int) -> Quantized:
    weight, bias = torch.ops.quantized.linear_unpack(packed)
    whole, scales = _unpack(weight)
    return _requantized(
        linear(_centred(x), whole),
        x.rank - 1,
        scales * _single(x.scale),
        bias,
        scale,
        zero_point,
        relu,
    )


def _conv(relu: bool, x: Quantized, packed: Any, scale: float, zero_point: int) -> Quantized:
    weight, bias = packed.unpack()
    (whole, scales), skip = _unpack(weight), weight.dim() - x.rank  # 1-D weights are packed as 2-D
    stride, padding, dilation, extra = (
        values[skip:]
        for values in (
            packed.stride(),
            packed.padding(),
            packed.dilation(),
            packed.output_padding(),
        )
    )
    whole = arrays.squeeze(whole, [2] * skip)
    sums = convolution(
        _centred(x),
        whole,
        None,
        stride,
        padding,
        dilation,
        packed.transpose(),
        extra,
        packed.groups(),
    )
    return _requantized(sums, 1, scales * _single(x.scale), bias, scale, zero_point, relu)


def _dynamic_linear(x: Tensor, packed: Any, reduce_range: bool = False) -> Tensor:
    """Quantizes the input to its own range, as torch does at each call."""
    weight, bias = torch.ops.quantized.linear_unpack(packed)
    offset = None if bias is None else constant(bias)
    if not weight.is_quantized:
        return linear(x, constant(weight), offset)
    (whole, scales), levels = _unpack(weight), 127 if reduce_range else 255
    low = arrays.clamp(arrays.reduce("ReduceMin", x, None), None, 0.0).to(torch.float64)
    high = arrays.clamp(arrays.reduce("ReduceMax", x, None), 0.0).to(torch.float64)
    step = where((high - low).equals(0), 0.1, arrays.clamp((high - low) / levels, 6.1e-5))
    zero = arrays.clamp(-low / step, 0.0, levels).apply("Round").to(torch.float32)
    step = step.to(torch.float32)
    centred = arithmetic.clamp((x * (1 / step) + zero).apply("Round"), 0, 255) - zero
    result = linear(centred, whole) * (step * constant(scales))
    return result if offset is None else result + offset


def _elementwise(
    op: str, relu: bool, a: Quantized, b: Quantized, scale: float, zero_point: int
) -> Quantized:
    if op == "add":
        return quantize(dequantize(a) + dequantize(b), scale, zero_point, a.dtype, relu=relu)
    gain = _single(a.scale) * _single(b.scale) * (1 / _single(scale))
    return _rounded(
        _centred(a) * _centred(b) * constant(gain), scale, zero_point, a.dtype, relu=relu
    )


def _batch_norm(relu: bool, x: Quantized, *arguments: Any) -> Quantized:
    weight, bias, mean, variance = (tensor.constant for tensor in arguments[:4])
    epsilon, scale, zero_point = arguments[4:]
    gain = weight * (1 / (variance + epsilon).sqrt())
    terms = (gain * (_single(x.scale) / scale), (bias - mean * gain) / scale)
    times, plus = (arrays.along(constant(term), 1, x.rank) for term in terms)
    return _rounded(_centred(x) * times + plus, scale, zero_point, x.dtype, relu=relu)


def _cat(
    relu: bool, parts: list[Quantized], dim: int, scale: Any = None, zero_point: Any = None
) -> Quantized:
    scale, zero_point = (
        (parts[0].scale, parts[0].zero_point) if scale is None else (scale, zero_point)
    )
    return quantize(
        arrays.cat([*map(dequantize, parts)], dim), scale, zero_point, parts[0].dtype, relu=relu
    )


def _through_floats(name: str, x: Quantized, *arguments: Any) -> Quantized:
    """The last two arguments are the result's scale and zero point."""
    *options, scale, zero_point = arguments
    return quantize(RULES[name](dequantize(x), *options), scale, zero_point, x.dtype)


for _suffix, _relu in (("", False), ("_relu", True)):
    RULES[f"quantized::linear{_suffix}"] = partial(_linear, _relu)
    RULES[f"quantized::cat{_suffix}"] = partial(_cat, _relu)
    for _op in ("add", "mul"):
        RULES[f"quantized::{_op}{_suffix}."] = partial(_elementwise, _op, _relu)
    for _n in (1, 2, 3):
        RULES[f"quantized::conv{_n}d{_suffix}"] = partial(_conv, _relu)
        RULES[f"quantized::conv_transpose{_n}d"] = partial(_conv, False)
        RULES[f"quantized::batch_norm{_n}d{_suffix}"] = partial(_batch_norm, _relu)
for _name in ("hardswish", "sigmoid", "softmax", "layer_norm", "group_norm"):
    RULES[f"quantized::{_name}"] = partial(_through_floats, _name)
RULES |= {
    "quantized::linear_dynamic": _dynamic_linear,
    "quantized::linear_dynamic_fp16": _dynamic_linear,
    "quantized::linear_relu_dynamic": lambda *arguments: _dynamic_linear(*arguments).apply("Relu"),
    "quantized::leaky_relu": lambda x, slope, _, *result: _through_floats(
        "leaky_relu", x, slope, *result
    ),
    "quantized::relu6": lambda x, _=False: _clamped(x, 0, 6),
    "quantized::dropout": lambda x, *_: x,
}


def _clamped(x: Quantized, low: float | None = None, high: float | None = None) -> Quantized:
    ends = [None if end is None else round(end / x.scale) + x.zero_point for end in (low, high)]
    return replace(x, parts=(arithmetic.clamp(x.parts[0], *ends),))


def apply(name: str, float_rule: Any, positions: list[Any], keywords: dict[str, Any]) -> Any:
    """One of torch's ordinary operators, on a quantized tensor."""
    x, *rest = positions
    if name in _KEEP_THE_SCALE:
        result = float_rule(x.parts[0], *rest, **keywords)
        return (
            [replace(x, parts=(r,)) for r in result]
            if isinstance(result, list)
            else replace(x, parts=(result,))
        )
    if name in _AVERAGE:
        return _rounded(float_rule(_centred(x), *rest, **keywords), x.scale, x.zero_point, x.dtype)
    if name in ("relu", "relu6", "hardtanh", "clamp"):
        return _clamped(x, *{"relu": (0, None), "relu6": (0, 6)}.get(name, rest))
    if name in ("sigmoid", "hardsigmoid") and x.dtype == torch.quint8:
        return quantize(float_rule(dequantize(x)), 1 / 256, 0)
    if name == "tanh" and x.dtype == torch.quint8:
        return quantize(float_rule(dequantize(x)), 1 / 128, 128)
    if name == "cat":
        return _cat(False, x, *rest)
    if name == "dequantize":
        return dequantize(x)
    if name == "int_repr":
        return x.parts[0].to(torch.uint8 if x.dtype == torch.quint8 else torch.int8)
    raise NoRule("it has no ONNX form for quantized values")
