"""Quantize(x) = clip(round(x / scale) + zero), and Dequantize(q) = (q - zero) * scale, in floats.

TensorRT has these only in pairs, for 8 bits or fewer, with a zero point of 0. The engine then
computes the same values in floats, with no gain in speed. Weights are dequantized in advance, of
whatever type. It declines to quantize to types of fewer than 8 bits, and to 8-bit floats.
"""

from __future__ import annotations

from typing import ClassVar

import numpy as np
import onnx_ir as ir
import torch
from onnx_ir.tensor_adapters import to_torch_dtype

from modelkiln.graph import inference
from modelkiln.graph.origins import REFUSED
from modelkiln.repairs.lifted import Call, LiftedRule, Results, operand
from modelkiln.repairs.rule import Context, RepairDeclined
from modelkiln.tensors import arrays
from modelkiln.tensors.operators.arithmetic import clamp
from modelkiln.tensors.tensor import Tensor, binary, constant, scalar, where

LOSES_INT8 = (
    "The target does not take this model's integer kernels, so a repair computes their values in "
    "floats, with none of int8's speed. For that speed, convert the float model with "
    '"precision": "int8", or quantize it symmetrically, as Q/DQ nodes.'
)
_INTEGERS = ("INT8", "UINT8", "INT16", "UINT16", "INT32")


class Quantization(LiftedRule):
    code = "asymmetric-quantization"
    summary = "Quantization with a zero point became the same arithmetic in floats."
    order = 1230
    slows = LOSES_INT8
    operators: ClassVar[tuple[str, ...]] = (
        "QuantizeLinear",
        "DequantizeLinear",
        "DynamicQuantizeLinear",
    )

    def is_refused(self, node: ir.Node, context: Context) -> bool:
        if node.op_type == "DynamicQuantizeLinear":
            return True
        if (zero := operand(node, 2)) is not None:
            points = inference.constant(zero)
            if points is None or points.any():
                return True
        is_wide = (kind := _whole(node).dtype) is not None and kind.itemsize > 1
        if is_wide or inference.constant(node.inputs[1]) is None:
            return True
        if node.op_type == "QuantizeLinear":
            return any(user.op_type != "DequantizeLinear" for user in node.outputs[0].consumers())
        maker = node.inputs[0].producer() if node.inputs[0] else None
        if maker is not None and maker.op_type == "QuantizeLinear":
            return self.is_refused(maker, context)
        return maker is not None and maker.op_type != "Constant"

    def compute(self, call: Call) -> Results:
        if call.op == "DynamicQuantizeLinear":
            return _by_own_range(call[0])
        kind, is_weight = call.g.dtype(_whole(call.node)), _is_weight(call.node)
        if kind.name not in _INTEGERS and not is_weight:
            raise RepairDeclined(f"It cannot rewrite quantization to {kind.name.lower()}.")
        x, scale, zero = (_as_floats(call, index) for index in range(3))
        assert x is not None
        assert scale is not None
        zero = scalar(0, torch.float32) if zero is None else zero.to(torch.float32)
        steps, zero = (_spread(call, each, x) for each in (scale.to(torch.float32), zero))
        if call.op == "QuantizeLinear":
            return quantized(x.to(torch.float32) / steps, zero, to_torch_dtype(kind))
        dtype, x = to_torch_dtype(call.g.dtype(call.node.outputs[0])), x.to(torch.float32)
        if x.constant is not None and zero.constant is not None and steps.constant is not None:
            return constant(((x.constant - zero.constant) * steps.constant).to(dtype))
        return ((x - zero) * steps).to(dtype)


class DequantizedWeights(Quantization):
    """For weights in a type or in blocks that the target has refused."""

    code = "dequantized-weights"
    summary = "Quantized weights were dequantized, and are stored as floats."
    order = 2800
    is_loose = True
    slows = (
        "The target does not take this model's quantized weights, so a repair stores them as "
        "floats. The result is several times as large, and has none of their speed."
    )
    operators = ("DequantizeLinear",)

    def is_refused(self, node: ir.Node, context: Context) -> bool:
        return _is_weight(node) and (
            REFUSED in node.metadata_props or "block_size" in node.attributes
        )


def _is_weight(node: ir.Node) -> bool:
    given = filter(None, node.inputs)
    return node.op_type == "DequantizeLinear" and all(
        ir.convenience.get_const_tensor(value) is not None for value in given
    )


def _as_floats(call: Call, index: int) -> Tensor | None:
    """torch lacks some of the types in which weights are stored."""
    if call.has(index) and (stored := inference.constant(call.input(index))) is not None:
        return constant(torch.tensor(stored.astype(np.float32)))
    return call.optional(index)


def _whole(node: ir.Node) -> ir.Value:
    value = node.outputs[0] if node.op_type == "QuantizeLinear" else node.inputs[0]
    assert value is not None
    return value


def quantized(steps: Tensor, zero: Tensor, dtype: torch.dtype) -> Tensor:
    limits = torch.iinfo(dtype)
    return clamp(steps.apply("Round") + zero, limits.min, limits.max).to(dtype)


def _spread(call: Call, values: Tensor, x: Tensor) -> Tensor:
    """One for the tensor, one for each index of an axis, or one for each block along it."""
    if values.numel == 1:
        return arrays.reshape(values, [])
    axis = x.axis(call.attribute("axis", 1))
    if block := call.attribute("block_size"):
        places = arrays.arange(x.shape[axis])
        if places.constant is not None:
            return arrays.take(values, axis, constant(places.constant // block))
        return arrays.take(values, axis, binary("Div", places, block))
    return arrays.along(values, axis, x.rank)


def _by_own_range(x: Tensor) -> Results:
    with_zero = arrays.pad(arrays.flat(x), [(0, 1)])
    least, most = (arrays.reduce(op, with_zero, None) for op in ("ReduceMin", "ReduceMax"))
    scale = where(most.equals(least), 1.0, (most - least) / 255)
    zero = clamp(-least / scale, 0, 255).apply("Round")
    return quantized(x / scale, zero, torch.uint8), scale, zero.to(torch.uint8)
