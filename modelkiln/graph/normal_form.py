"""Brings a graph into the form that rules expect."""

from __future__ import annotations

import onnx
import onnx_ir as ir
from onnx_ir.passes import common as passes
from onnxscript import version_converter

OPSET = 18
"""The oldest that rules write."""
_ASIDE = "modelkiln.aside"


def raise_opset(model: ir.Model, opset: int) -> None:
    """Changes the model in place, and keeps its nodes' origins. Raises if there is no way."""
    origins = {node.name: node.metadata_props for node in model.graph.all_nodes()}
    for node in model.graph.all_nodes():
        if is_misplaced(node, model.opset_imports[""]):  # the converter would stop at it
            node.domain, model.opset_imports[_ASIDE] = _ASIDE, 1
    version_converter.convert_version(model, opset, fallback=True)
    model.opset_imports.pop(_ASIDE, None)
    for node in model.graph.all_nodes():
        node.domain = "" if node.domain == _ASIDE else node.domain
        node.metadata_props.update(origins.get(node.name, {}))
    if model.opset_imports[""] != opset:
        raise ValueError("the converter has no rule for an operator.")


def is_misplaced(node: ir.Node, opset: int) -> bool:
    """Whether it is in ONNX's domain and not in that opset, as some of ONNX Runtime's own are."""
    return not node.domain and not onnx.defs.has(node.op_type, opset)


def prepare(model: ir.Model) -> None:
    """No functions, every constant a weight of the main graph, and every value named."""
    passes.InlinePass()(model)
    if model.opset_imports.setdefault("", OPSET) < OPSET:
        raise_opset(model, OPSET)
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
