"""What a loop stacks = the first `count` of its rows, where the loop itself counts its iterations.

TensorRT gives the stack a row for each iteration that the loop may take, even if it ends sooner. A
loop with no limit gets 1,024 rows, so that is declined.
"""

from __future__ import annotations

import onnx_ir as ir

from modelkiln.graph.inference import constant
from modelkiln.repairs.rule import Context, Emitter, RepairDeclined
from modelkiln.repairs.structure import loops
from modelkiln.repairs.structure.copier import Copier, loosen
from modelkiln.targets.tensorrt.repairs.miscomputed import Miscomputed

_CUT = "modelkiln.stack_is_cut"
_NO_LIMIT = 2**31 - 1


class StackedTurns(Miscomputed):
    """Known from the parser, and seen in RTX's layers."""

    code = "stacked-turns"
    summary = "A loop's stacked results were cut to the iterations that it really took."
    order = 2130
    fault = (
        "TensorRT stacks a row for each iteration that a loop may take, even where the loop ends "
        "sooner."
    )
    operators = ("Loop",)

    def is_refused(self, node: ir.Node, context: Context) -> bool:
        is_cut = _CUT in node.metadata_props
        return loops.stacks(node) and not is_cut and not loops.takes_every_iteration(node)

    def rewrite(self, node: ir.Node, g: Emitter) -> list[ir.Value]:
        limit, condition, *start = node.inputs
        known = constant(limit)
        if limit is None or (known is not None and known.item() >= _NO_LIMIT):
            raise RepairDeclined("The loop has no limit. Give it a maximum number of iterations.")
        body, carried = loops.body_of(node), len(start)

        def iteration(number: ir.Value, _: ir.Value, *state: ir.Value) -> list[ir.Value]:
            loosen(state, body.inputs[2:])
            going, *results = Copier(g).graph(body, [number, g.const(True), *state])
            return [going, g.Add(number, 1), *results]

        state = [g.const(0), *filter(None, start)]
        count, *results = g.loop(limit, condition or g.const(True), state, iteration)
        loosen(results[:carried], node.outputs[:carried])
        g.mark(count, _CUT)
        end = g.Reshape(count, [1])
        return [*results[:carried], *(g.Slice(rows, [0], end, [0]) for rows in results[carried:])]
