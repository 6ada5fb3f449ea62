"""A matrix product of integers = the sum of the products of a row's and a column's elements.

It declines past the memory limit, since it holds every product.
"""

from __future__ import annotations

import onnx_ir as ir

from modelkiln.export.lifter import arrays
from modelkiln.export.lifter.tensor import Tensor
from modelkiln.repairs.operators.lifted import Call, LiftedRule
from modelkiln.repairs.rule import Context


class IntegerMatMul(LiftedRule):
    code = "integer-matmul"
    summary = "A matrix product of integers became products and a sum."
    operators = ("MatMul",)

    def is_refused(self, node: ir.Node, context: Context) -> bool:
        return (dtype := context.sizes.dtype(node.outputs[0])) is not None and dtype.is_integer()

    def compute(self, call: Call) -> Tensor:
        a, b = call[0], call[1]
        if b.rank == 1:
            return arrays.reduce("ReduceSum", a * b, -1)
        b = arrays.unsqueeze(b, -3) if a.rank > 1 else b
        return arrays.reduce("ReduceSum", arrays.unsqueeze(a, -1) * b, -2)
