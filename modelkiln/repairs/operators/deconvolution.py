"""ConvTranspose = a matrix product that gives each pixel's patch, and the sum of the patches.

That serves one with both a stride and a dilation, and one whose weights' shape is dynamic. It
declines past the memory limit, since it holds every patch.
"""

from __future__ import annotations

import onnx_ir as ir

from modelkiln.repairs.fault import Kind
from modelkiln.repairs.lifted import Call, LiftedRule
from modelkiln.repairs.operators.dynamic_convolution import has_dynamic_weights
from modelkiln.repairs.rule import Context
from modelkiln.tensors import windows
from modelkiln.tensors.operators import sliding_windows
from modelkiln.tensors.tensor import Tensor


class Deconvolution(LiftedRule):
    code = "deconvolution"
    summary = "A transposed convolution became a matrix product and a sum of patches."
    order = 1170
    targets = ("tensorrt",)
    exact = False
    cures = frozenset({Kind.STRIDED_DILATED_DECONVOLUTION, Kind.DYNAMIC_FILTER})
    operators = ("ConvTranspose",)

    def is_refused(self, node: ir.Node, context: Context) -> bool:
        both = windows.exceeds_one(node, "strides") and windows.exceeds_one(node, "dilations")
        return both or has_dynamic_weights(node, context)

    def compute(self, call: Call) -> Tensor:
        x, weight = call[0], call[1]
        axes = windows.of_deconvolution(call.node, weight.shape[2:], x.shape[2:])
        slides = [slide._replace(after=slide.after - extra) for slide, extra in axes]
        result = sliding_windows.deconvolved(x, weight, slides, call.attribute("group", 1))
        return sliding_windows.biased(result, call.optional(2))
