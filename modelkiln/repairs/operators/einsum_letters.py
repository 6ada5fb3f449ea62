"""An Einsum means the same with other letters, and TensorRT reads only lower case.

It never declines.
"""

from __future__ import annotations

import onnx_ir as ir

from modelkiln.repairs.lifted import Call, LiftedRule, attribute
from modelkiln.repairs.rule import Context
from modelkiln.tensors.operators.linear_algebra import einsum
from modelkiln.tensors.tensor import Tensor


class EinsumLetters(LiftedRule):
    code = "einsum-letters"
    summary = "An einsum with capital letters was spelt in lower case."
    order = 1250
    targets = ("tensorrt",)
    operators = ("Einsum",)

    def is_refused(self, node: ir.Node, context: Context) -> bool:
        return any(map(str.isupper, attribute(node, "equation")))

    def compute(self, call: Call) -> Tensor:
        return einsum(call.attribute("equation"), [call[at] for at in range(len(call.node.inputs))])
