"""ArgMax(v) = ArgMax of v as a matrix of one column, and the same for ArgMin. It never declines."""

from __future__ import annotations

import onnx_ir as ir

from modelkiln.repairs.operators.lifted import attribute
from modelkiln.repairs.rule import Context, Emitter, NodeRule


class VectorArgMax(NodeRule):
    code = "vector-argmax"
    summary = "An argmax or argmin of a vector became that of a matrix with one column."

    def matches(self, node: ir.Node, context: Context) -> bool:
        if node.op_type not in ("ArgMax", "ArgMin") or (x := node.inputs[0]) is None:
            return False
        return context.sizes.rank(x) == 1

    def rewrite(self, node: ir.Node, g: Emitter) -> ir.Value:
        column, last = g.Unsqueeze(node.inputs[0], [1]), attribute(node, "select_last_index")
        found = g.op(node.op_type, column, axis=0, keepdims=0, select_last_index=last)
        return found if attribute(node, "keepdims", 1) else g.scalar(found)
