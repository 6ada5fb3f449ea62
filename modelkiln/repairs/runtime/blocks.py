"""Weights of a few bits, with one scale for each block of them."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import onnx_ir as ir

from modelkiln.graph import inference, nesting, normal_form
from modelkiln.graph.call import NodeCall
from modelkiln.graph.feeds import Array
from modelkiln.repairs.lifted import operand
from modelkiln.repairs.rule import Context, Emitter, RepairDeclined
from modelkiln.repairs.runtime.definitions import decline_any, defines, given

_INT4_SINCE = 21


def keep_their_bits(nodes: Sequence[ir.Node], context: Context) -> bool:
    """Raises the graph to the opset that has int4, if it may. Tells whether its nodes are new."""
    is_wanted = any(node.op_type == "MatMulNBits" for node in nodes) and context.spec.opset is None
    if is_wanted and context.opset < _INT4_SINCE:
        with suppress(ValueError):
            normal_form.raise_opset(context.model, _INT4_SINCE)
        nesting.link(context.model)
    return is_wanted


def _stored(call: NodeCall, index: int) -> Array:
    if (array := inference.constant(operand(call.node, index))) is None:
        raise RepairDeclined("Its weights or its scales are computed at run time.")
    return array


def _unpacked(packed: Array, bits: int, count: int) -> Array:
    """Gives the first `count` numbers along the last axis, each byte's low bits first."""
    parts = packed[..., None] >> np.arange(0, 8, bits, dtype=np.uint8) & np.uint8(2**bits - 1)
    return np.asarray(parts.reshape(*packed.shape[:-1], -1)[..., :count])


@defines("MatMulNBits")
def _product(g: Emitter, call: NodeCall) -> ir.Value:
    """Symmetric weights of 4 bits stay so, behind a DequantizeLinear. Any others become floats."""
    decline_any(call, [4], "weight_prepacked")
    rows, columns, bits = given(call, "K"), given(call, "N"), given(call, "bits", 4)
    block = given(call, "block_size")
    scales = _stored(call, 2).reshape(columns, -1)
    zeros = _stored(call, 3).reshape(columns, -1) if call.has(3) else np.array(2.0 ** (bits - 1))
    if zeros.dtype == np.uint8:
        zeros = _unpacked(zeros, bits, scales.shape[1])
    whole = _unpacked(_stored(call, 1).reshape(columns, -1), bits, rows)

    def spread(by_block: Array) -> Array:
        return np.repeat(np.broadcast_to(by_block, scales.shape), block, 1)[:, :rows]

    if bits == 4 and g.context.opset >= _INT4_SINCE and (zeros == 8).all():
        centred = (whole.astype(np.int8) - 8).T.astype(ir.DataType.INT4.numpy(), order="C")
        weight = g.DequantizeLinear(centred, scales.T.copy(), axis=0, block_size=block)
        return _applied(g, call, weight)
    real = (whole.astype(np.float32) - spread(zeros.astype(np.float32))) * spread(scales).astype(
        np.float32
    )
    return _applied(g, call, g.const(real.T.astype(scales.dtype, order="C")))


def _applied(g: Emitter, call: NodeCall, weight: ir.Value) -> ir.Value:
    y = g.MatMul(call.input(0), weight)
    return g.Add(y, call.input(5)) if call.has(5) else y


@defines("GatherBlockQuantized")
def _table(g: Emitter, call: NodeCall) -> ir.Value:
    whole, scales, bits = _stored(call, 0), _stored(call, 2), given(call, "bits", 4)
    axis, block = given(call, "quantize_axis", 1), given(call, "block_size", 128)
    zeros = _stored(call, 3) if call.has(3) else np.array(0.0)
    if whole.dtype == np.uint8:
        zeros = _unpacked(zeros, bits, scales.shape[-1]) if call.has(3) else zeros + 2 ** (bits - 1)
        whole = _unpacked(whole, bits, whole.shape[-1] * 8 // bits)
    blocks = np.arange(whole.shape[axis]) // block
    zero, scale = (np.broadcast_to(x.astype(np.float32), scales.shape) for x in (zeros, scales))
    real = (whole.astype(np.float32) - zero.take(blocks, axis)) * scale.take(blocks, axis)
    return g.Gather(real.astype(scales.dtype), call.input(1), axis=given(call, "gather_axis", 0))
