"""Conv = the image's patches times the filters, as a matrix product.

TensorRT takes computed weights, but only of a fixed shape, and an image with a fixed number of
channels. It declines past the memory limit, since it holds every patch.
"""

from __future__ import annotations

import onnx_ir as ir

from modelkiln.repairs.fault import Kind
from modelkiln.repairs.lifted import Call, LiftedRule
from modelkiln.repairs.rule import Context
from modelkiln.tensors import windows
from modelkiln.tensors.operators import sliding_windows
from modelkiln.tensors.tensor import Tensor


def has_dynamic_weights(node: ir.Node, context: Context) -> bool:
    if (weight := node.inputs[1]) is None:
        return False
    axes = range(context.sizes.rank(weight) or 0)
    return any(context.sizes.fixed(weight, axis) is None for axis in axes)


class DynamicConvolution(LiftedRule):
    code = "free-convolution"
    summary = "A convolution whose weights have a dynamic shape became a matrix product."
    order = 1180
    targets = ("tensorrt",)
    exact = False
    cures = frozenset({Kind.DYNAMIC_FILTER})
    operators = ("Conv",)

    def is_refused(self, node: ir.Node, context: Context) -> bool:
        return has_dynamic_weights(node, context)

    def compute(self, call: Call) -> Tensor:
        x, weight = call[0], call[1]
        slides = windows.slides(call.node, weight.shape[2:], x.shape[2:])
        result = sliding_windows.convolved(x, weight, slides, call.attribute("group", 1))
        return sliding_windows.biased(result, call.optional(2))
