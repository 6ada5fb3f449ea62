"""QNN fuses a layer norm that is written out, and its x86 back end rounds that to float16."""

from __future__ import annotations

import onnx_ir as ir

from modelkiln.repairs.rule import Context, Emitter
from modelkiln.targets.dlc.repairs.fixed import FixedRule, given


class Unfused(FixedRule):
    code = "unfused"
    summary = "The division of a written-out layer norm became a product with the reciprocal."
    order = 2110
    exact = False
    operators = ("Div",)
    preempts = True

    def is_refused(self, node: ir.Node, context: Context) -> bool:
        makers = (given(node, index).producer() for index in (0, 1))
        return [maker and maker.op_type for maker in makers] == ["Sub", "Sqrt"]

    def rewrite(self, node: ir.Node, g: Emitter) -> ir.Value:
        return g.Mul(given(node), g.Reciprocal(given(node, 1)))
