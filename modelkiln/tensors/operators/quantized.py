"""Quantized tensors and layers.

The integers are held in float32, where sums of their products are exact up to 2^24, and are scaled
in the order that torch's x86 kernels use. Any other order would round some of them differently.

Where the job wants Q/DQ nodes, layers compute on the real values that those nodes give. The
integers are then derived from them, and reach the graph only if an operator needs them.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from modelkiln.tensors import arrays
from modelkiln.tensors.builder import builder
from modelkiln.tensors.composites import Quantized
from modelkiln.tensors.errors import CannotLift, NoRule
from modelkiln.tensors.operators import arithmetic, qdq
from modelkiln.tensors.operators.complex_numbers import MOVES
from modelkiln.tensors.operators.convolution import convolution
from modelkiln.tensors.operators.linear_algebra import linear
from modelkiln.tensors.operators.quantized_weights import integers_and_scales
from modelkiln.tensors.operators.registry import RULES, rule
from modelkiln.tensors.symbols import static
from modelkiln.tensors.tensor import Operand, Tensor, as_tensor, binary, constant, item

_LIMITS = {torch.quint8: (0, 255), torch.qint8: (-128, 127), torch.qint32: (-(2**31), 2**31 - 1)}
_TIE_GRID = 2.0**13
_KEEP_THE_SCALE = {
    *MOVES,
    "max_pool1d",
    "max_pool2d",
    "max_pool3d",
    "dropout",
    "upsample_nearest2d",
    "upsample_nearest3d",
    "channel_shuffle",
}
_AVERAGE = {
    "adaptive_avg_pool2d",
    "avg_pool2d",
    "mean",
    "upsample_bilinear2d",
    "adaptive_avg_pool1d",
    "adaptive_avg_pool3d",
    "avg_pool1d",
    "avg_pool3d",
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
    if not qdq.fits(x, grid := _grid(scale, zero_point, dtype)):
        return _rounded(x * constant(1 / _single(scale)), scale, zero_point, dtype, relu=relu)
    real = qdq.snapped(x.apply("Relu") if relu else x, grid)
    result = _rounded(real / scale, scale, zero_point, dtype)
    builder().scope.made[_key(result)] = real
    return result


def _grid(scale: float, zero_point: int, dtype: torch.dtype) -> qdq.Grid:
    return qdq.Grid(_single(scale), torch.tensor(zero_point), *_LIMITS[dtype])


def _key(x: Quantized) -> Hashable:
    """Under which the builder keeps the DequantizeLinear that gives its real values."""
    return "dequantized", x.parts[0].value.meaning, x.scale, x.zero_point


def _has_nodes(x: Quantized) -> bool:
    return qdq.fits(x.parts[0], _grid(x.scale, x.zero_point, x.dtype))


def _changed(x: Quantized, change: Callable[[Tensor], Any]) -> Any:
    """Moves or picks its values, which stay on its grid. `change` may give a list."""

    def again(part: Tensor) -> Quantized:
        if _has_nodes(x):
            part = quantize(part, x.scale, x.zero_point, x.dtype).parts[0]
        return replace(x, parts=(part,))

    result = change(dequantize(x) if _has_nodes(x) else x.parts[0])
    return [*map(again, result)] if isinstance(result, list) else again(result)


def _stored_like(x: Quantized, result: Quantized) -> Quantized:
    return replace(result, channels_last=x.channels_last)


def _centred(x: Quantized) -> Tensor:
    return x.parts[0] - x.zero_point


@rule("dequantize")
def dequantize(x: Quantized | Tensor) -> Tensor:
    if not isinstance(x, Quantized):
        return x.to(torch.float32)
    if not _has_nodes(x):
        return _centred(x) * x.scale
    grid = _grid(x.scale, x.zero_point, x.dtype)
    if (whole := x.parts[0].constant) is not None:
        return qdq.dequantized(whole, grid)
    real: Tensor | None = builder().find(_key(x))
    return qdq.snapped(_centred(x) * x.scale, grid) if real is None else real


@rule("fake_quantize_per_tensor_affine")
def fake_quantize(x: Tensor, scale: Operand, zero_point: Operand, low: int, high: int) -> Tensor:
    step, zero = as_tensor(scale, torch.float32), as_tensor(zero_point)
    return _fake_quantized(x, arrays.reshape(step, []), arrays.reshape(zero, []), 0, low, high)


@rule("fake_quantize_per_channel_affine")
def _fake_quantized(
    x: Tensor, scale: Tensor, zero_point: Tensor, dim: int, low: int, high: int
) -> Tensor:
    if scale.constant is not None and zero_point.constant is not None:
        grid = qdq.Grid(scale.constant, zero_point.constant, low, high, x.axis(dim))
        if qdq.fits(x, grid):
            return qdq.snapped(x, grid)
    if scale.rank:
        scale, zero_point = (arrays.along(t, x.axis(dim), x.rank) for t in (scale, zero_point))
    whole = arithmetic.clamp((x * (1 / scale)).apply("Round") + zero_point, low, high)
    return binary("Mul", whole - zero_point, scale)


@rule("fused_moving_avg_obs_fake_quant")
def _observed(x: Tensor, *arguments: Any) -> Tensor:
    """Training's default. It takes its scales anew from the observed range at each call."""
    tensors, (_, low, high, dim, by_channel, *_) = arguments[:6], arguments[6:]
    if any(tensor.constant is None for tensor in tensors) or item(tensors[0]):
        raise CannotLift("its observer is on, so each call changes the scales")
    if not item(tensors[1]):
        return x
    state = [tensor.constant.clone() for tensor in tensors]
    shape = [size if by_channel and axis == dim else 1 for axis, size in enumerate(x.shape)]
    torch.ops.aten.fused_moving_avg_obs_fake_quant(torch.zeros(shape), *state, *arguments[6:])
    scale, zero = (constant(each if by_channel else each[0]) for each in state[4:])
    return _fake_quantized(x, scale, zero, dim if by_channel else 0, low, high)


def _layer(
    compute: Callable[[Tensor, Tensor, Tensor | None], Tensor],
    axis: int,
    x: Quantized,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    scale: float,
    zero_point: int,
    relu: bool,
) -> Quantized:
    """`compute` takes the input, the weight and the bias, and gives channels along `axis`."""
    if _has_nodes(x) and qdq.fits(x.parts[0], grid := qdq.Grid.of(weight)):
        offset = None if bias is None else constant(bias)
        real = compute(dequantize(x), qdq.dequantized(weight.int_repr(), grid), offset)
        return quantize(real, scale, zero_point, relu=relu)
    whole, scales = integers_and_scales(weight)
    sums, scales = compute(_centred(x), whole, None), scales * _single(x.scale)

    def per_channel(values: torch.Tensor) -> Tensor:
        return arrays.along(constant(values), axis, sums.rank)

    sums = sums if bias is None else sums + per_channel(bias / scales)
    return _rounded(sums * per_channel(scales / _single(scale)), scale, zero_point, relu=relu)


def _linear(relu: bool, x: Quantized, packed: Any, scale: float, zero_point: int) -> Quantized:
    weight, bias = torch.ops.quantized.linear_unpack(packed)
    return _layer(linear, x.rank - 1, x, weight, bias, scale, zero_point, relu)


def _conv(relu: bool, x: Quantized, packed: Any, scale: float, zero_point: int) -> Quantized:
    """The weights of a 1-D convolution are packed as 2-D, with a first axis to skip."""
    weight, bias = packed.unpack()
    skip = weight.dim() - x.rank
    names = ("stride", "padding", "dilation", "output_padding")
    stride, padding, dilation, extra = (getattr(packed, name)()[skip:] for name in names)
    options = (stride, padding, dilation, packed.transpose(), extra, packed.groups())

    def compute(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return convolution(x, weight, bias, *options)

    weight = weight.squeeze(2) if skip else weight
    result = _layer(compute, 1, x, weight, bias, scale, zero_point, relu)
    return replace(result, channels_last=True)


def _add_number(relu: bool, x: Quantized, number: Operand) -> Quantized:
    """Moves the zero point, and widens the scale if that would leave the type's range."""
    (low, high), steps = _LIMITS[x.dtype], round(_number(number) / x.scale)
    zero_point = min(max(wanted := x.zero_point - steps, low), high)
    scale = (high - low + abs(wanted - zero_point)) / (high - low) * x.scale
    gain = constant(_single(x.scale) * (1 / _single(scale)))
    shifted = (_centred(x) + steps) * gain
    return _stored_like(x, _rounded(shifted, scale, zero_point, x.dtype, relu=relu))


def _mul_number(relu: bool, x: Quantized, number: Operand) -> Quantized:
    if (factor := _number(number)) == 0:
        return _rounded(x.parts[0] * 0, 1.0, 0, x.dtype)
    zero_point = x.zero_point if factor > 0 else sum(_LIMITS[x.dtype]) - x.zero_point
    steps = _centred(x) if factor > 0 else -_centred(x)
    return _stored_like(x, _rounded(steps, x.scale * abs(factor), zero_point, x.dtype, relu=relu))


def _elementwise(
    op: str, relu: bool, a: Quantized, b: Quantized, scale: float, zero_point: int
) -> Quantized:
    if op == "add" or _has_nodes(a):
        real = binary(op.capitalize(), dequantize(a), dequantize(b))
        return _stored_like(a, quantize(real, scale, zero_point, a.dtype, relu=relu))
    gain = _single(a.scale) * _single(b.scale) * (1 / _single(scale))
    steps = _centred(a) * _centred(b) * constant(gain)
    return _stored_like(a, _rounded(steps, scale, zero_point, a.dtype, relu=relu))


def _batch_norm(relu: bool, x: Quantized, *arguments: Any) -> Quantized:
    weight, bias, mean, variance = (tensor.constant for tensor in arguments[:4])
    epsilon, scale, zero_point = arguments[4:]
    gain = weight * (1 / (variance + epsilon).sqrt())
    terms = (gain * (_single(x.scale) / scale), (bias - mean * gain) / scale)
    times, plus = (arrays.along(constant(term), 1, x.rank) for term in terms)
    result = _rounded(_centred(x) * times + plus, scale, zero_point, x.dtype, relu=relu)
    return replace(result, channels_last=True)


def _cat(
    relu: bool, parts: list[Quantized], dim: int, scale: Any = None, zero_point: Any = None
) -> Quantized:
    scale, zero_point = (
        (parts[0].scale, parts[0].zero_point) if scale is None else (scale, zero_point)
    )
    joined = arrays.cat([*map(dequantize, parts)], dim)
    result = quantize(joined, scale, zero_point, parts[0].dtype, relu=relu)
    return replace(result, channels_last=all(part.channels_last for part in parts))


def _through_floats(name: str, x: Quantized, *arguments: Any) -> Quantized:
    """The last two arguments are the result's scale and zero point."""
    *options, scale, zero_point = arguments
    result = RULES[name](dequantize(x), *options)
    return _stored_like(x, quantize(result, scale, zero_point, x.dtype))


for _suffix, _relu in (("", False), ("_relu", True)):
    RULES[f"quantized::linear{_suffix}"] = partial(_linear, _relu)
    RULES[f"quantized::batch_norm{_suffix}"] = partial(_batch_norm, _relu)
    RULES[f"quantized::cat{_suffix}"] = partial(_cat, _relu)
    for _op, _with_number in (("add", _add_number), ("mul", _mul_number)):
        for _name in (f"{_op}_scalar{_suffix}", f"{_op}{_suffix}.Scalar"):
            RULES[f"quantized::{_name}"] = partial(_with_number, _relu)
        RULES[f"quantized::{_op}{_suffix}."] = partial(_elementwise, _op, _relu)
    for _n in (1, 2, 3):
        RULES[f"quantized::conv{_n}d{_suffix}"] = partial(_conv, _relu)
        RULES[f"quantized::conv_transpose{_n}d"] = partial(_conv, False)
        RULES[f"quantized::batch_norm{_n}d{_suffix}"] = partial(_batch_norm, _relu)
for _name in ("hardswish", "sigmoid", "softmax", "layer_norm", "group_norm"):
    RULES[f"quantized::{_name}"] = partial(_through_floats, _name)
# quantized::prelu has no rule: torch's kernel applies the slope to positive values too.
RULES |= {
    "quantized::elu": lambda x, scale, zero_point, *options: _through_floats(
        "elu", x, *options, scale, zero_point
    ),
    "quantized::instance_norm": lambda x, weight, bias, *rest: _through_floats(
        "group_norm", x, x.shape[1], weight, bias, *rest
    ),
    "quantized::matmul": lambda a, b, *result: _through_floats("matmul", a, dequantize(b), *result),
    "quantized::leaky_relu": lambda x, slope, _, *result: _through_floats(
        "leaky_relu", x, slope, *result
    ),
    "quantized::relu6": lambda x, _=False: _clamped(x, 0, 6),
    "quantized::dropout": lambda x, *_: x,
}


def _clamped(x: Quantized, low: float | None = None, high: float | None = None) -> Quantized:
    if _has_nodes(x):
        is_relu = (low, high) == (0, None)
        change = RULES["relu"] if is_relu else partial(arithmetic.clamp, low=low, high=high)
        clamped: Quantized = _changed(x, change)
        return clamped
    ends = [None if end is None else round(end / x.scale) + x.zero_point for end in (low, high)]
    return replace(x, parts=(arithmetic.clamp(x.parts[0], *ends),))


def _averaged(name: str, x: Quantized, average: Callable[[Tensor], Tensor]) -> Quantized:
    """Ties go to even: before the zero point is added in some kernels, and after it in others."""
    before = x.channels_last or x.shape[1:2] == (1,) or name == "upsample_bilinear2d"
    # Averages that are not ties are far from one, so this removes only rounding error.
    steps = (average(_centred(x)) * _TIE_GRID).apply("Round") / _TIE_GRID
    odd = 0 if before else x.zero_point % 2
    steps = (steps + odd).apply("Round") - odd
    return _stored_like(x, _rounded(steps, x.scale, x.zero_point, x.dtype))


def apply(name: str, float_rule: Any, positions: list[Any], keywords: dict[str, Any]) -> Any:
    """One of torch's ordinary operators, on a quantized tensor."""
    x, *rest = positions
    if name in _KEEP_THE_SCALE:
        if name == "channel_shuffle" or (name in MOVES and name not in ("clone", "detach")):
            x = replace(x, channels_last=name == "channel_shuffle")
        return _changed(x, lambda part: float_rule(part, *rest, **keywords))
    if name in _AVERAGE:
        return _averaged(name, x, lambda steps: float_rule(steps, *rest, **keywords))
    if name in ("relu", "relu6", "hardtanh", "clamp"):
        return _clamped(x, *{"relu": (0, None), "relu6": (0, 6)}.get(name, rest))
    if name in ("sigmoid", "hardsigmoid") and x.dtype == torch.quint8:
        return _stored_like(x, quantize(float_rule(dequantize(x)), 1 / 256, 0))
    if name == "tanh" and x.dtype == torch.quint8:
        return _stored_like(x, quantize(float_rule(dequantize(x)), 1 / 128, 128))
    if name == "cat":
        return _cat(False, x, *rest)
    if name == "dequantize":
        return dequantize(x)
    if name == "int_repr" and x.dtype != torch.qint32:
        return x.parts[0].to(torch.uint8 if x.dtype == torch.quint8 else torch.int8)
    if name in ("pad", "constant_pad_nd", "reflection_pad1d", "reflection_pad2d"):
        return quantize(float_rule(dequantize(x), *rest), x.scale, x.zero_point, x.dtype)
    raise NoRule("it has no ONNX form for quantized values")
