"""An If that the inputs' sizes decide, and whose sides give different shapes.

Both sides are computed, the one that is not taken on small stand-ins. Each result is then the
elements of both in a row, with none from that side, in the shape of the other.

It declines a side with a loop that has no bound, which might not end on stand-ins.
"""

from __future__ import annotations

import onnx_ir as ir

from modelkiln.graph import nesting
from modelkiln.repairs.fault import Kind
from modelkiln.repairs.rule import Context, Emitter, NodeRule, RepairDeclined
from modelkiln.repairs.structure import size_conditions
from modelkiln.repairs.structure.copier import Copier, condition_of, sides


class BranchShapes(NodeRule):
    code = "branch-shapes"
    summary = "A branch that depends on sizes now computes both sides, and keeps one's result."
    order = 9000  # it computes both sides, so every other cure comes first
    targets = ("tensorrt",)
    cures = frozenset({Kind.BRANCH_SHAPES, Kind.SIZE_FROM_BRANCH, Kind.NESTED_DATA_SIZE})
    is_loose = True

    def matches(self, node: ir.Node, context: Context) -> bool:
        return size_conditions.follows_sizes(node, context.sizes) and all(
            isinstance(value.type, ir.TensorType | None) and context.sizes.rank(value) is not None
            for value in node.outputs
        )

    def rewrite(self, node: ir.Node, g: Emitter) -> list[ir.Value]:
        if any(n.op_type == "Loop" and n.inputs[0] is None for n in nesting.inside(node)):
            raise RepairDeclined("One side has a loop with no bound on its iterations.")
        weights, results = size_conditions.flags(g, condition_of(node)), []
        for index, side in enumerate(sides(node)):
            known = size_conditions.guarded(g, node, index, weights[index])
            results.append(Copier(g, {**known}).graph(side))
        return [size_conditions.chosen(g, weights, pair) for pair in zip(*results, strict=True)]


class UnrolledBranch(BranchShapes):
    """The same for the branches that other rules leave: TensorRT takes no size from an If."""

    code = "optional-turn"
    summary = (
        "An iteration of an unrolled loop that only some sizes reach is now always computed, and "
        "its result is kept only for those sizes."
    )
    order = 140
    preempts = True

    def matches(self, node: ir.Node, context: Context) -> bool:
        return nesting.WITHOUT_BRANCH in node.metadata_props and super().matches(node, context)
