"""The quantization operators that PT2E writes, whose integers are plain tensors.

With Q/DQ nodes, a value that is nearly a tie may land one step from torch's, as in `qdq.py`.
"""

from __future__ import annotations

from typing import Any

import torch

from modelkiln.tensors import arrays
from modelkiln.tensors.builder import builder
from modelkiln.tensors.operators.arithmetic import clamp
from modelkiln.tensors.operators.registry import rule
from modelkiln.tensors.tensor import Operand, Tensor, as_tensor, binary, emit, scalar

_BYTES = (torch.int8, torch.uint8)


@rule("quantized_decomposed::quantize_per_tensor")
def _quantize_whole(x: Tensor, scale: Operand, zero: Operand, *rest: Any) -> Tensor:
    return _quantize(x, _one(scale), _one(zero), 0, *rest)


@rule("quantized_decomposed::dequantize_per_tensor")
def _dequantize_whole(x: Tensor, scale: Operand, zero: Operand, *rest: Any, **more: Any) -> Tensor:
    return _dequantize(x, _one(scale), _one(zero), 0, *rest, **more)


@rule("quantized_decomposed::quantize_per_channel")
def _quantize(
    x: Tensor, scale: Tensor, zero: Tensor, dim: int, low: Any, high: Any, dtype: torch.dtype
) -> Tensor:
    x, scale, axis = x.to(torch.float32), scale.to(torch.float32), x.axis(dim)
    steps, centre = (_along(each, axis, x) for each in (scale, zero.to(torch.float32)))
    if not (_has_nodes(scale, zero, dtype) and isinstance(low, int) and isinstance(high, int)):
        return arrays.clamp((x * (1 / steps)).apply("Round") + centre, low, high).to(dtype)
    if (low, high) != (torch.iinfo(dtype).min, torch.iinfo(dtype).max):
        x = arrays.clamp(x, (low - centre) * steps, (high - centre) * steps)
    return _node("QuantizeLinear", [x, scale, zero.to(dtype)], dtype, axis)


@rule("quantized_decomposed::dequantize_per_channel")
def _dequantize(
    x: Tensor, scale: Tensor, zero: Tensor | None, dim: int, *_: Any, out_dtype: Any = None
) -> Tensor:
    scale, axis = scale.to(torch.float32), x.axis(dim)
    if _has_nodes(scale, zero, x.dtype):
        given = [x, scale, None if zero is None else zero.to(x.dtype)]
        return _node("DequantizeLinear", given, torch.float32, axis).to(out_dtype)
    centre = scalar(0) if zero is None else _along(zero, axis, x)
    centred = binary("Sub", x, centre, torch.float32)
    return (centred * _along(scale, axis, x)).to(out_dtype)


@rule("quantized_decomposed::choose_qparams")
def _choose(x: Tensor, low: int, high: int, least_scale: float, _: Any) -> tuple[Tensor, Tensor]:
    least = clamp(arrays.reduce("ReduceMin", x, None), None, 0.0)
    most = clamp(arrays.reduce("ReduceMax", x, None), 0.0, None)
    scale = clamp((most - least) / float(high - low), least_scale, None)
    zero = clamp(low - (least / scale).apply("Round"), low, high)
    # torch gives the scale as float64, and each reader of it goes back to float32.
    return arrays.reshape(scale, [1]), arrays.reshape(zero.to(torch.int64), [1])


def _one(number: Operand) -> Tensor:
    return arrays.reshape(as_tensor(number), [])


def _along(values: Tensor, axis: int, x: Tensor) -> Tensor:
    return arrays.along(values, axis, x.rank) if values.rank else values


def _has_nodes(scale: Tensor, zero: Tensor | None, dtype: torch.dtype) -> bool:
    is_fixed = scale.constant is not None and (zero is None or zero.constant is not None)
    return builder().writes_qdq and is_fixed and dtype in _BYTES


def _node(op: str, given: list[Any], dtype: torch.dtype, axis: int) -> Tensor:
    return emit(op, given, dtype, given[0].shape, **({"axis": axis} if given[1].rank else {}))
