"""Constant folding, shape inference and dead-node removal, by onnxscript and onnx-ir."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes
from onnxscript import optimizer

from modelkiln.graph.batch_norms import fold_batch_norms
from modelkiln.graph.meters import constant
from modelkiln.graph.tied_weights import share_weights


def optimized(model: ir.Model, *, keeps_weights: bool = False) -> ir.Model:
    """A simpler copy, which shares the original's weights.

    onnxscript's pattern rewrites are left out: runtimes fuse operators themselves, and some of the
    patterns match only approximately. With `keeps_weights`, which `engine.refit` sets, no large
    weight is merged with another, so that each can still be replaced by its name.
    """
    copy = model.clone()
    ir.passes.Sequential(
        passes.InlinePass(),
        passes.RemoveUnusedNodesPass(),
    )(copy)
    optimizer.fold_constants(copy, onnx_shape_inference=True)
    _vectors_as_matrices(copy)
    ir.passes.Sequential(
        passes.RemoveUnusedNodesPass(),
        passes.RemoveUnusedFunctionsPass(),
        passes.RemoveUnusedOpsetsPass(),
        passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0),
        passes.LiftSubgraphInitializersToMainGraphPass(),
        passes.DeduplicateInitializersPass(),
        passes.OutputFixPass(),
        passes.NameFixPass(),
    )(copy)
    if not keeps_weights:
        share_weights(copy)
        fold_batch_norms(copy)
    passes.ShapeInferencePass(check_type=False, strict_mode=False)(copy)
    return copy


def _vectors_as_matrices(model: ir.Model) -> None:
    """ONNX Runtime fuses a Transpose into a MatMul, wrongly if the other operand is a vector."""
    for node in [node for node in model.graph.all_nodes() if node.op_type == "MatMul"]:
        ranks = [len(value.shape) if value and value.shape else None for value in node.inputs]
        if ranks.count(1) != 1 or not any(n.op_type == "Transpose" for n in node.predecessors()):
            continue
        side, tape, result = ranks.index(1), ir.tape.Tape(), node.outputs[0]
        axis = constant(tape, [side - 2], np.int64)
        given = ([axis], {}) if model.opset_imports[""] >= 13 else ([], {"axes": [side - 2]})
        operands = list(node.inputs)
        operands[side] = tape.op("Unsqueeze", [operands[side], *given[0]], given[1])
        product = tape.op("Squeeze", [tape.op("MatMul", operands), *given[0]], given[1])
        for new in tape.nodes:
            new.metadata_props.update(node.metadata_props)
        assert node.graph is not None
        ir.convenience.replace_nodes_and_values(
            node.graph, node, [node], tape.nodes, [result], [product]
        )
