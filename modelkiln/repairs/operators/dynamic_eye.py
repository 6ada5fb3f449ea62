"""EyeLike = whether each column's number less each row's is k. It never declines."""

from __future__ import annotations

import onnx_ir as ir

from modelkiln.repairs.lifted import attribute
from modelkiln.repairs.rule import Emitter, NodeRule


class DynamicEye(NodeRule):
    code = "free-eye"
    summary = "An identity matrix of a dynamic size became a comparison of row and column numbers."
    order = 1260
    targets = ("tensorrt", "dlc")
    operators = ("EyeLike",)

    def rewrite(self, node: ir.Node, g: Emitter) -> ir.Value:
        [x] = node.inputs
        assert x is not None
        rows, columns = (g.arange(g.dim(x, axis)) for axis in (0, 1))
        ones = g.Equal(g.Sub(columns, g.Unsqueeze(rows, [1])), attribute(node, "k", 0))
        return g.cast(ones, g.dtype(node.outputs[0]))
