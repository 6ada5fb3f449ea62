"""The maximum or the minimum of booleans is that of 0 and 1. It never declines."""

from __future__ import annotations

import onnx_ir as ir

from modelkiln.repairs.rule import Context, Emitter, NodeRule


class BooleanExtreme(NodeRule):
    code = "boolean-extreme"
    summary = "A maximum or a minimum of booleans is now computed on integers."
    order = 1290
    operators = ("ReduceMax", "ReduceMin")

    def is_refused(self, node: ir.Node, context: Context) -> bool:
        return context.sizes.dtype(node.outputs[0]) == ir.DataType.BOOL

    def rewrite(self, node: ir.Node, g: Emitter) -> ir.Value:
        x, *axes = node.inputs
        assert x is not None
        [extreme] = g.like(node, [g.cast(x, ir.DataType.INT32), *axes])
        return g.Greater(extreme, 0)  # the maximum of nothing is the least integer
