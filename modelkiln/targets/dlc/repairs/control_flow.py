"""A DLC file is one straight graph."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from modelkiln.repairs.rule import Context, Emitter, NodeRule, RepairDeclined
from modelkiln.repairs.structure.copier import Copier, condition_of, sides
from modelkiln.repairs.structure.unrolled_loop import UnrolledLoop
from modelkiln.targets.dlc.probe import fixed_shape


class EveryLoop(UnrolledLoop):
    summary = "A loop was unrolled, for the most iterations that it can take."
    order = 600
    is_loose = False

    def is_refused(self, node: ir.Node, context: Context) -> bool:
        return node.graph is context.model.graph


class BothSides(NodeRule):
    """It declines sides whose results differ in shape."""

    code = "both-sides"
    summary = "Both sides of a branch are computed, and the results of one are chosen."
    order = 610
    operators = ("If",)

    def is_refused(self, node: ir.Node, context: Context) -> bool:
        return node.graph is context.model.graph

    def rewrite(self, node: ir.Node, g: Emitter) -> Sequence[ir.Value]:
        pairs = list(zip(*(Copier(g).graph(side) for side in sides(node)), strict=True))
        if any(fixed_shape(a) is None or fixed_shape(a) != fixed_shape(b) for a, b in pairs):
            raise RepairDeclined("The two sides do not give results of one fixed shape.")
        condition = g.scalar(condition_of(node))
        return [g.Where(condition, a, b) for a, b in pairs]
