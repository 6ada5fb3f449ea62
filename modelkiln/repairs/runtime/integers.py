"""Integer kernels, as standard integer products, or as a float operator between DQ and Q."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import onnx_ir as ir
import torch

from modelkiln.graph import inference
from modelkiln.graph.call import NodeCall
from modelkiln.repairs.lifted import Call, Results, emitted, operand
from modelkiln.repairs.rule import Emitter
from modelkiln.repairs.runtime import attention, layers
from modelkiln.repairs.runtime.definitions import DEFINITIONS, computes, decline_any, defines, given
from modelkiln.repairs.runtime.layers import own_attributes
from modelkiln.tensors.tensor import Tensor, constant

FLOAT = ir.DataType.FLOAT


def _real(g: Emitter, call: NodeCall, first: int) -> ir.Value:
    """Dequantizes the input whose scale and zero point follow it."""
    return g.DequantizeLinear(*call.node.inputs[first : first + 3])


def _quantized(g: Emitter, x: ir.Value, scale: Any, zero: Any, like: ir.Value) -> ir.Value:
    return g.QuantizeLinear(x, scale, zero or g.const(0, g.dtype(like)))


def _between(op: str, operands: int, g: Emitter, call: NodeCall) -> ir.Value:
    """For operators whose inputs are tensors in threes, and the result's scale and zero."""
    decline_any(call, (), "channels_last")
    reals = [_real(g, call, 3 * index) for index in range(operands)]
    result = g.op(op, *reals, **own_attributes(call, "channels_last"))
    scale, zero = (operand(call.node, 3 * operands + index) for index in (0, 1))
    return _quantized(g, result, scale, zero, call.input(0))


for _op in ("Add", "Mul"):
    DEFINITIONS[f"QLinear{_op}"] = partial(_between, _op, 2)
for _op in ("Sigmoid", "LeakyRelu", "AveragePool", "GlobalAveragePool"):
    DEFINITIONS[f"QLinear{_op}"] = partial(_between, _op, 1)


@defines("QuantizeLinear", "DequantizeLinear")
def _with_the_standard_name(g: Emitter, call: NodeCall) -> ir.Value:
    """The runtime had these for 16 and 4 bits before ONNX did."""
    return g.op(call.op, *call.node.inputs, **own_attributes(call))


@defines("QLinearSoftmax")
def _softmax(g: Emitter, call: NodeCall) -> ir.Value:
    x, axis = _real(g, call, 0), given(call, "axis", -1)
    if given(call, "opset") < 13:  # which took all axes from that one on as one
        result = g.Reshape(g.Softmax(g.Flatten(x, axis=axis), axis=1), g.Shape(x))
    else:
        result = g.Softmax(x, axis=axis)
    return _quantized(g, result, call.input(3), operand(call.node, 4), call.input(0))


@defines("QLinearConcat")
def _concat(g: Emitter, call: NodeCall) -> ir.Value:
    parts = [_real(g, call, first) for first in range(2, len(call.node.inputs), 3)]
    return g.QuantizeLinear(g.Concat(*parts, axis=given(call, "axis")), *call.node.inputs[:2])


@defines("QLinearWhere")
def _where(g: Emitter, call: NodeCall) -> ir.Value:
    chosen = g.Where(call.input(0), _real(g, call, 1), _real(g, call, 4))
    return g.QuantizeLinear(chosen, *call.node.inputs[7:])


def _transposed(g: Emitter, x: ir.Value) -> ir.Value:
    weight = inference.constant(x)
    return g.Transpose(x) if weight is None else g.const(weight.T.copy())


@defines("QGemm")
def _gemm(g: Emitter, call: NodeCall) -> ir.Value:
    a, a_scale, a_zero, b, b_scale, b_zero = map(call.input, range(6))
    a = _transposed(g, a) if given(call, "transA") else a
    b = _transposed(g, b) if given(call, "transB") else b
    sums = g.MatMulInteger(a, b, a_zero, b_zero)
    sums = g.cast(g.Add(sums, call.input(6)) if call.has(6) else sums, FLOAT)
    gain = g.Mul(g.Mul(a_scale, given(call, "alpha", 1.0)), b_scale)
    if not call.has(7):
        return g.Mul(sums, gain)
    steps = g.Mul(sums, g.Div(gain, call.input(7)))
    return _quantized(g, steps, g.const(1.0), operand(call.node, 8), a)


def _product(g: Emitter, a: Sequence[Any], b: Sequence[Any], bias: ir.Value | None) -> ir.Value:
    """Each factor is its integers, its scale and its zero point."""
    y = g.Mul(g.cast(g.MatMulInteger(a[0], b[0], a[2], b[2]), FLOAT), g.Mul(a[1], b[1]))
    return y if bias is None else g.Add(y, bias)


def _operands(call: NodeCall) -> Callable[..., list[ir.Value | None]]:
    return lambda *places: [operand(call.node, place) for place in places]


@defines("MatMulIntegerToFloat")
def _to_float(g: Emitter, call: NodeCall) -> ir.Value:
    at = _operands(call)
    return _product(g, at(0, 2, 4), at(1, 3, 5), *at(6))


@defines("DynamicQuantizeMatMul")
def _dynamic(g: Emitter, call: NodeCall) -> ir.Value:
    at = _operands(call)
    return _product(g, g.multi("DynamicQuantizeLinear", 3, call.input(0)), at(1, 2, 3), *at(4))


@defines("QAttention")
def _attention(g: Emitter, call: NodeCall) -> Sequence[ir.Value | None]:
    at = _operands(call)
    projected = _product(g, at(0, 3, 6), at(1, 4, 7), *at(2))

    def attend(own: Call) -> Results:
        mask, past = own.optional(5), own.optional(8)
        return attention.self_attention(own, own.lift(projected), mask, past, None)

    return emitted(attend, g)


@computes("QEmbedLayerNormalization")
def _embedding(call: Call) -> Results:
    def real(index: int) -> Tensor | None:
        if not call.has(index):
            return None
        whole, scale, zero = (call[index + step].to(torch.float32) for step in (0, 6, 11))
        if whole.constant is None or scale.constant is None or zero.constant is None:
            return (whole - zero) * scale
        return constant((whole.constant - zero.constant) * scale.constant)

    return layers.embedded(call, [*map(real, range(2, 7))], None)
