"""Constant folding, shape inference and dead-node removal, by onnxscript and onnx-ir."""

from __future__ import annotations

import onnx_ir as ir
from onnx_ir.passes import common as passes
from onnxscript import optimizer


def optimized(model: ir.Model) -> ir.Model:
    """A simpler copy, which shares the original's weights.

    onnxscript's pattern rewrites are left out: runtimes fuse operators themselves, and some of
    the patterns match only approximately.
    """
    copy = model.clone()
    ir.passes.Sequential(
        passes.InlinePass(),
        passes.RemoveUnusedNodesPass(),
    )(copy)
    optimizer.fold_constants(copy, onnx_shape_inference=True)
    ir.passes.Sequential(
        passes.RemoveUnusedNodesPass(),
        passes.RemoveUnusedFunctionsPass(),
        passes.RemoveUnusedOpsetsPass(),
        passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0),
        passes.LiftSubgraphInitializersToMainGraphPass(),
        passes.DeduplicateInitializersPass(),
        passes.OutputFixPass(),
        passes.NameFixPass(),
        passes.ShapeInferencePass(check_type=False, strict_mode=False),
    )(copy)
    return copy
