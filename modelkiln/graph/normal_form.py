"""Brings a graph into the form that rules expect."""

from __future__ import annotations

import onnx_ir as ir
from onnx_ir.passes import common as passes
from onnxscript import version_converter

OPSET = 18
"""The oldest that rules write."""


def prepare(model: ir.Model) -> None:
    """No functions, every constant a weight of the main graph, and every value named."""
    passes.InlinePass()(model)
    if model.opset_imports.setdefault("", OPSET) < OPSET:
        origins = {node.name: node.metadata_props for node in model.graph.all_nodes()}
        version_converter.convert_version(model, OPSET, fallback=True)
        if model.opset_imports[""] != OPSET:
            raise ValueError("the converter has no rule for an operator.")
        for node in model.graph.all_nodes():
            node.metadata_props.update(origins.get(node.name, {}))
    for graph in model.graph.subgraphs():
        for index, value in enumerate(graph.outputs):
            if value.is_initializer():  # which could not be moved
                graph.append(copy := ir.node("Identity", [value]))
                graph.outputs[index] = copy.outputs[0]
                copy.outputs[0].type, copy.outputs[0].shape = value.type, value.shape
    ir.passes.Sequential(
        passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0),
        passes.LiftSubgraphInitializersToMainGraphPass(),
        passes.NameFixPass(),
        passes.ShapeInferencePass(check_type=False, strict_mode=False),
    )(model)
