"""TopK(x, k) = the first k of TopK(x, all), for a k that is computed from the data.

What is left is a slice of a computed length, which the rules about such sizes take from there. It
never declines.
"""

from __future__ import annotations

import onnx_ir as ir

from modelkiln.repairs.lifted import attribute
from modelkiln.repairs.rule import Context, Emitter, NodeRule


class ComputedTopK(NodeRule):
    code = "computed-top-k"
    summary = "A top-k whose k is computed from the data became a sort and a slice."
    order = 1000
    targets = ("tensorrt", "dlc")
    operators = ("TopK",)

    def is_refused(self, node: ir.Node, context: Context) -> bool:
        if (x := node.inputs[0]) is None:
            return False
        return context.sizes.follows_data(node.outputs[0]) and not context.sizes.follows_data(x)

    def rewrite(self, node: ir.Node, g: Emitter) -> list[ir.Value]:
        (x, count), axis = node.inputs, attribute(node, "axis", -1)
        assert x is not None
        largest = attribute(node, "largest", 1)
        whole = g.multi("TopK", 2, x, g.dim(x, axis), axis=axis, largest=largest)
        return [g.Slice(part, [0], count, [axis]) for part in whole]
