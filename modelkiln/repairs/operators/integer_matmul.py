"""A matrix product of integers = the sum of the products of a row's and a column's elements.

Runtimes sum int64 in float64, so the high and the low bits of large products are summed apart. It
declines past the memory limit, since it holds every product.
"""

from __future__ import annotations

import onnx_ir as ir

from modelkiln.repairs.lifted import Call, LiftedRule
from modelkiln.repairs.rule import Context
from modelkiln.tensors import arrays
from modelkiln.tensors.tensor import Tensor, binary

_EXACT_IN_FLOAT64, _LOW_PART = 2**53, 2**32


class IntegerMatMul(LiftedRule):
    code = "integer-matmul"
    summary = "A matrix product of integers became products and a sum."
    order = 1240
    operators = ("MatMul",)

    def is_refused(self, node: ir.Node, context: Context) -> bool:
        return (dtype := context.sizes.dtype(node.outputs[0])) is not None and dtype.is_integer()

    def compute(self, call: Call) -> Tensor:
        a, b = call[0], call[1]
        if b.rank == 1:
            products, axis = a * b, -1
        else:
            b = arrays.unsqueeze(b, -3) if a.rank > 1 else b
            products, axis = arrays.unsqueeze(a, -1) * b, -2
        if call.g.context.bounds.of(call.node.outputs[0]).magnitude <= _EXACT_IN_FLOAT64:
            return arrays.reduce("ReduceSum", products, axis)
        high = binary("Div", products, _LOW_PART)
        low = products - high * _LOW_PART
        return arrays.total(high, axis) * _LOW_PART + arrays.total(low, axis)
