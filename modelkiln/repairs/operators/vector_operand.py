"""Along a vector = along the rows of a matrix with one column, for an argmax or a softmax.

TensorRT has these only for two axes or more. It never declines.
"""

from __future__ import annotations

import onnx_ir as ir

from modelkiln.repairs.lifted import attribute
from modelkiln.repairs.rule import Context, Emitter, NodeRule

_KEEP_THE_SHAPE = ("Softmax", "LogSoftmax", "Hardmax")


class VectorOperand(NodeRule):
    code = "vector-operand"
    summary = "An argmax or a softmax of a vector became that of a matrix with one column."
    order = 1040
    targets = ("tensorrt",)
    operators = ("ArgMax", "ArgMin", *_KEEP_THE_SHAPE)

    def is_refused(self, node: ir.Node, context: Context) -> bool:
        return (x := node.inputs[0]) is not None and context.sizes.rank(x) == 1

    def rewrite(self, node: ir.Node, g: Emitter) -> ir.Value:
        column = g.Unsqueeze(node.inputs[0], [1])
        if node.op_type in _KEEP_THE_SHAPE:
            return g.Squeeze(g.op(node.op_type, column, axis=0), [1])
        last = attribute(node, "select_last_index")
        found = g.op(node.op_type, column, axis=0, keepdims=0, select_last_index=last)
        return found if attribute(node, "keepdims", 1) else g.scalar(found)
