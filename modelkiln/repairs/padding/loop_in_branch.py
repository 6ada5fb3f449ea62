"""An If is a select between what its two sides give, if neither can fail where it is not wanted.

TensorRT's builder asserts on many an If that holds a Loop. The padding pass runs both sides with
their indices kept in range. It declines if the sides differ in rank, or if an output would change.
"""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from modelkiln.graph import graphs
from modelkiln.repairs.fault import Kind
from modelkiln.repairs.padding.propagation import pad
from modelkiln.repairs.rule import Context, Rule


class LoopInBranch(Rule):
    code = "loop-in-branch"
    summary = "A branch that holds a loop now computes both sides, and selects one's result."
    order = 230
    targets = ("tensorrt",)
    cures = frozenset({Kind.LOOP_IN_BRANCH})
    is_loose = True

    def matches(self, node: ir.Node, context: Context) -> bool:
        sides = graphs.subgraphs(node) if node.op_type == "If" else []
        return any(inner.op_type == "Loop" for side in sides for inner in side.all_nodes())

    def apply(self, nodes: Sequence[ir.Node], context: Context) -> None:
        pad(context, may_change_outputs=False, opened=set(nodes))
