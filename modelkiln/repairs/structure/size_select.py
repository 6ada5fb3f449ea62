"""where(c, a, b) = c * a + (1 - c) * b, on the integers that give the size of an If's result.

TensorRT-RTX crashes when it compares the shapes of an If's two sides and meets a select there.
"""

from __future__ import annotations

import onnx_ir as ir

from modelkiln.graph.graphs import subgraphs
from modelkiln.repairs.rule import Context, Emitter, NodeRule
from modelkiln.repairs.structure.copier import sides
from modelkiln.repairs.structure.size_conditions import INT64, blend

_FIRST_SIZE_OPERAND = {"ConstantOfShape": 0, "Range": 0} | dict.fromkeys(
    ("Expand", "OneHot", "Pad", "Reshape", "Resize", "Slice", "Split", "Tile", "TopK"), 1
)


class SizeSelect(NodeRule):
    code = "size-select"
    summary = "A select between two sizes that shapes a branch's result became arithmetic."
    order = 100
    targets = ("tensorrt",)
    preempts = True
    operators = ("Where",)

    def is_refused(self, node: ir.Node, context: Context) -> bool:
        return node in context.once(_selects_of_sizes)

    def rewrite(self, node: ir.Node, g: Emitter) -> ir.Value:
        condition, a, b = filter(None, node.inputs)
        taken = g.cast(condition, INT64)
        return blend(g, [taken, g.Sub(1, taken)], [a, b])


def _selects_of_sizes(context: Context) -> set[ir.Node]:
    """Walks back from each result whose sides may differ, noting which values are used as sizes."""
    waiting = [
        (value, False)
        for node in context.model.graph.all_nodes()
        if node.op_type == "If"
        for pair in zip(*(side.outputs for side in sides(node)), strict=True)
        if not all(value.shape is not None and value.shape.is_static() for value in pair)
        for value in pair
    ]
    seen, found = set(waiting), set()
    while waiting:
        value, is_size = waiting.pop()
        if (node := value.producer()) is None:
            continue
        if is_size and node.op_type == "Where":
            dtype = context.sizes.dtype(value)
            found |= {node} if dtype and not dtype.is_floating_point() else set()
        is_size &= node.op_type not in ("Shape", "Size")
        first = _FIRST_SIZE_OPERAND.get(node.op_type, len(node.inputs))
        earlier = {(v, is_size or n >= first) for n, v in enumerate(node.inputs) if v is not None}
        earlier |= {(v, is_size) for graph in subgraphs(node) for v in graph.outputs}
        waiting += earlier - seen
        seen |= earlier
    return found
