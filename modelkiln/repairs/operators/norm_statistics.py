"""A layer norm's mean and inverse deviation are computed beside it. It never declines.

ONNX's own body takes the variance as a difference of squares, which loses it at a large offset.
"""

from __future__ import annotations

import onnx_ir as ir
import torch

from modelkiln.repairs.lifted import Call, LiftedRule, Results
from modelkiln.repairs.rule import Context
from modelkiln.tensors.operators.normalisation import native_layer_norm


class NormStatistics(LiftedRule):
    code = "norm-statistics"
    summary = (
        "A layer norm's mean and deviation, which the graph also uses, are now computed by "
        "separate nodes."
    )
    order = 1300
    exact = False
    operators = ("LayerNormalization",)

    def is_refused(self, node: ir.Node, context: Context) -> bool:
        return len(node.outputs) > 1

    def compute(self, call: Call) -> Results:
        shape = call[0].shape[call.attribute("axis") :]
        given = (call[1], call.optional(2), call.attribute("epsilon"))
        y, *statistics = native_layer_norm(call[0], shape, *given)
        return y, *(each.to(torch.float32) for each in statistics)
