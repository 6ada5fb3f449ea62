"""A tensor of more than 8 axes that is only reshaped, permuted and reshaped again.

Any permutation is a series of steps that each move one axis to the end, and such a step is a
transpose of three axes: those before it, itself, and those after it.
"""

from __future__ import annotations

import onnx_ir as ir

from modelkiln.repairs.rule import Context, Decline, Emitter, NodeRule


class WideTranspose(NodeRule):
    code = "high-rank"
    summary = "A permutation of more than 8 axes is made in steps of fewer."
    complaint = "MAX_DIMS"

    def matches(self, node: ir.Node, context: Context) -> bool:
        source = node.inputs[0] if node.op_type == "Reshape" else None
        maker = source and source.producer()
        if not (maker and maker.op_type == "Transpose"):
            return False
        return len(maker.attributes.get_ints("perm", ())) > 8

    def rewrite(self, node: ir.Node, g: Emitter) -> ir.Value:
        transpose = node.inputs[0].producer()
        split = transpose.inputs[0].producer()
        if split is None or split.op_type != "Reshape" or transpose.inputs[0].shape is None:
            raise Decline("The tensor of more than 8 axes does not come from a reshape.")
        sizes, x = list(transpose.inputs[0].shape), split.inputs[0]
        order = list(range(len(sizes)))
        for axis in transpose.attributes["perm"].as_ints():
            before = 1
            for other in order[: order.index(axis)]:
                before *= sizes[other]
            x = g.Transpose(g.Reshape(x, [before, sizes[axis], -1]), perm=[0, 2, 1])
            order.append(order.pop(order.index(axis)))
        return g.Reshape(x, node.inputs[1])
