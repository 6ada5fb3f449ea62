"""A gather from an axis that may be empty, in a loop or a branch that is then not entered.

TensorRT checks it all the same. An empty axis gets one element, which is never read.
"""

from __future__ import annotations

import onnx_ir as ir

from modelkiln.graph import nesting
from modelkiln.repairs.fault import Kind
from modelkiln.repairs.rule import Context, Emitter, NodeRule


class EmptyGather(NodeRule):
    code = "empty-gather"
    summary = "An axis that is gathered from now gets one unused element when it is empty."
    order = 180
    targets = ("tensorrt",)
    cures = frozenset({Kind.EMPTY_GATHER})
    is_loose = True
    operators = ("Gather", "GatherElements")

    def is_refused(self, node: ir.Node, context: Context) -> bool:
        if not nesting.owner_of(node.graph):
            return False
        data, axis = node.inputs[0], node.attributes.get_int("axis", 0)
        maker = data and data.producer()
        is_done = maker is not None and _FILLED in maker.metadata_props
        return data is not None and not is_done and not context.sizes.least(data, axis)

    def rewrite(self, node: ir.Node, g: Emitter) -> list[ir.Value]:
        data, indices = filter(None, node.inputs)
        rank = g.rank(data)
        axis = node.attributes.get_int("axis", 0) % rank
        missing = g.Max(g.Sub(1, g.dim(data, axis)), 0)
        filled = g.Pad(data, g.shape(*[0] * (rank + axis), missing, *[0] * (rank - axis - 1)))
        g.mark(filled, _FILLED)
        return g.like(node, [filled, indices])


_FILLED = "modelkiln.filled"
