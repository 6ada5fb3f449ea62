"""Fused activations, products and normalisations."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir
import torch

from modelkiln.graph.call import NodeCall
from modelkiln.repairs.lifted import Call, Results
from modelkiln.repairs.rule import Emitter, RepairDeclined
from modelkiln.repairs.runtime.definitions import computes, defines, given
from modelkiln.tensors import arrays
from modelkiln.tensors.operators.activations import gelu
from modelkiln.tensors.operators.normalisation import layer_norm, rms_norm
from modelkiln.tensors.tensor import Tensor

_EPSILON = 1e-12
_PARAMETERS = {
    **dict.fromkeys(("Relu", "Sigmoid", "Tanh", "Softplus", "Softsign", "HardSwish"), ()),
    **dict.fromkeys(("LeakyRelu", "Elu", "ThresholdedRelu"), ("alpha",)),
    "HardSigmoid": ("alpha", "beta"),
}


def own_attributes(call: NodeCall, *left_out: str) -> dict[str, Any]:
    attributes = call.node.attributes.items()
    return {name: own.value for name, own in attributes if not name.startswith(left_out)}


def _activated(g: Emitter, call: NodeCall, x: ir.Value, numbers: Sequence[float]) -> ir.Value:
    if (name := given(call, "activation")) == "Clip":
        return g.Clip(x, *numbers)
    if name and name not in _PARAMETERS:
        raise RepairDeclined(f"The repair does not support its activation, {name}.")
    pairs = zip(_PARAMETERS.get(name, ()), numbers, strict=False)
    return g.op(name, x, **dict(pairs)) if name else x


@defines("FusedConv")
def _fused_conv(g: Emitter, call: NodeCall) -> ir.Value:
    y = g.Conv(*call.node.inputs[:3], **own_attributes(call, "activation"))
    y = g.Add(y, call.input(3)) if call.has(3) else y
    return _activated(g, call, y, given(call, "activation_params", ()))


@defines("FusedGemm")
def _fused_gemm(g: Emitter, call: NodeCall) -> ir.Value:
    y = g.Gemm(*call.node.inputs, **own_attributes(call, "activation"))
    return _activated(g, call, y, [given(call, f"activation_{n}") for n in ("alpha", "beta")])


@computes("FusedMatMul", "TransposeMatMul")
def _fused_matmul(call: Call) -> Tensor:
    factors = []
    for side, x in zip("AB", (call[0], call[1]), strict=True):
        x = arrays.move(x, 0, -2) if given(call, f"transBatch{side}") else x
        factors.append(arrays.transpose(x) if given(call, f"trans{side}") and x.rank > 1 else x)
    product, alpha = arrays.matmul(*factors), given(call, "alpha", 1.0)
    return product if alpha == 1 else product * alpha


@computes("Gelu", "BiasGelu", "FastGelu")
def _gelu(call: Call) -> Tensor:
    x = call[0].to(torch.float32)
    x = x + call[1] if call.has(1) else x
    return gelu(x, "tanh" if call.op == "FastGelu" else "none").to(call[0].dtype)


@computes("QuickGelu")
def _quick_gelu(call: Call) -> Tensor:
    return call[0] * (call[0] * float(given(call, "alpha", 1.702))).apply("Sigmoid")


@defines("GridSample")
def _grid_sample(g: Emitter, call: NodeCall) -> ir.Value:
    mode = given(call, "mode", "bilinear")
    mode = mode.removeprefix("bi") if g.context.opset >= 20 else mode
    return g.GridSample(*call.node.inputs, **own_attributes(call) | {"mode": mode})


@computes("SimplifiedLayerNormalization")
def _rms_norm(call: Call) -> Tensor:
    shape = call[0].shape[given(call, "axis", -1) :]
    return rms_norm(call[0], shape, call[1], given(call, "epsilon", 1e-5))


@computes("SkipLayerNormalization", "SkipSimplifiedLayerNormalization")
def _skip_norm(call: Call) -> Results:
    is_centred, epsilon = call.op == "SkipLayerNormalization", given(call, "epsilon", _EPSILON)
    x, scale = call[0] + call[1], call[2]
    x = x if (bias := call.optional(3 + is_centred)) is None else x + bias
    if is_centred:
        return layer_norm(x, scale.shape, scale, call.optional(3), epsilon), None, None, x
    return rms_norm(x, scale.shape, scale, epsilon), None, None, x


@computes("EmbedLayerNormalization")
def _embedding(call: Call) -> Results:
    tables = [call.optional(index) for index in range(2, 7)]
    return embedded(call, tables, call.optional(8))


def embedded(call: Call, weights: Sequence[Any], positions: Tensor | None) -> Results:
    """`weights` are the tables of words, positions and segments, and the norm's scale and bias."""
    words, places, segments, scale, bias = weights
    ids = call[0]
    x = arrays.take(words, 0, ids)
    x = x + arrays.take(places, 0, arrays.arange(ids.shape[1]) if positions is None else positions)
    x = x + arrays.take(segments, 0, call[1]) if call.has(1) else x
    mask = call.optional(7)
    kept = (
        arrays.full(ids.shape[:1], 0, ids.dtype)
        if mask is None
        else arrays.total(mask.equals(1), 1)
    )
    normal = layer_norm(x, scale.shape, scale, bias, given(call, "epsilon", _EPSILON))
    return normal, kept.to(torch.int32), x
