"""Joins nodes that XNNPACK runs as one step."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass


def fuse(model: ir.Model) -> None:
    for node in [node for node in model.graph if node.op_type == "BatchNormalization"]:
        _fold_into_convolution(node, model.graph)
    for node in [node for node in model.graph.all_nodes() if node.op_type == "Mul"]:
        for op, find in (("HardSwish", _hardswish), ("Gelu", _gelu)):
            if (x := find(node)) is not None:
                node.op_type = op
                node.resize_inputs(1)
                node.replace_input_with(0, x)
                break
    RemoveUnusedNodesPass()(model)


def _fold_into_convolution(norm: ir.Node, graph: ir.Graph) -> None:
    """ExecuTorch would do it too, but each weight that it is given slows all of its passes."""
    conv = _made_by(x := norm.inputs[0], "Conv")
    if conv is None or x is None or len(x.uses()) > 1 or x.is_graph_output():
        return
    given = [value.const_value for value in (*norm.inputs[1:], *conv.inputs[1:]) if value]
    arrays = [tensor.numpy() for tensor in given if tensor is not None]
    if len(arrays) < len(given) or norm.attributes.get_int("training_mode"):
        return
    scale, shift, mean, variance, weight, *bias = arrays
    factor = scale / np.sqrt(variance + norm.attributes.get_float("epsilon", 1e-5))
    folded = (
        weight * factor.reshape(-1, *[1] * (weight.ndim - 1)),
        (sum(bias) - mean) * factor + shift,
    )
    conv.resize_inputs(3)
    for index, array in enumerate(folded, 1):
        tensor = ir.tensor(array.astype(weight.dtype))
        graph.register_initializer(value := ir.val(f"{x.name} folded {index}", const_value=tensor))
        conv.replace_input_with(index, value)
    norm.op_type = "Identity"
    norm.resize_inputs(1)


def _hardswish(product: ir.Node) -> ir.Value | None:
    """x * HardSigmoid(x)."""
    for x, other in _orders(product):
        if (
            (gate := _made_by(other, "HardSigmoid"))
            and gate.inputs[0] is x
            and math.isclose(gate.attributes.get_float("alpha", 0.2), 1 / 6, rel_tol=1e-6)
            and gate.attributes.get_float("beta", 0.5) == 0.5
        ):
            return x
    return None


def _gelu(product: ir.Node) -> ir.Value | None:
    """x * (Erf(x / sqrt 2) + 1) * 0.5, with the three factors in any order."""
    for outer, other in _orders(product):
        for a, b in _orders(_made_by(other, "Mul")):
            for x, half, step in ((a, outer, b), (outer, a, b), (a, b, outer)):
                if _is(half, 0.5) and _erf_step_of(step) is x:
                    return x
    return None


def _erf_step_of(value: ir.Value | None) -> ir.Value | None:
    for one, other in _orders(_made_by(value, "Add")):
        erf = _made_by(other, "Erf")
        scaled = _made_by(erf.inputs[0], "Div") if erf and _is(one, 1) else None
        if scaled and _is(scaled.inputs[1], math.sqrt(2)):
            return scaled.inputs[0]
    return None


def _orders(node: ir.Node | None) -> Iterator[tuple[ir.Value | None, ir.Value | None]]:
    if node is not None:
        yield node.inputs[0], node.inputs[1]
        yield node.inputs[1], node.inputs[0]


def _made_by(value: ir.Value | None, op: str) -> ir.Node | None:
    node = value and value.producer()
    return node if node and node.op_type == op else None


def _is(value: ir.Value | None, number: float) -> bool:
    tensor = value.const_value if value else None
    if tensor is None or tensor.shape.rank():
        return False
    return math.isclose(float(tensor.numpy()), number, rel_tol=1e-6)
