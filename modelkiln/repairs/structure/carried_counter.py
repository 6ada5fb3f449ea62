"""The number of a loop's iteration = a carried integer that starts at 0, and grows by 1 in each.

TensorRT's parser makes a counter only for a loop that has a limit. It never declines.
"""

from __future__ import annotations

import onnx_ir as ir

from modelkiln.repairs.fault import Kind
from modelkiln.repairs.rule import Context, Emitter, NodeRule
from modelkiln.repairs.structure import loops
from modelkiln.repairs.structure.copier import Copier, loosen


class CarriedCounter(NodeRule):
    code = "carried-counter"
    summary = "A loop with no limit now counts its iterations in a value that it carries."
    order = 260
    targets = ("tensorrt",)
    cures = frozenset({Kind.UNLIMITED_COUNTER})
    operators = ("Loop",)

    def is_refused(self, node: ir.Node, context: Context) -> bool:
        return loops.counts_without_a_limit(node)

    def rewrite(self, node: ir.Node, g: Emitter) -> list[ir.Value]:
        limit, condition, *start = node.inputs
        body = loops.body_of(node)

        def iteration(_: ir.Value, number: ir.Value, *state: ir.Value) -> list[ir.Value]:
            loosen(state, body.inputs[2:])
            going, *results = Copier(g).graph(body, [number, g.const(True), *state])
            return [going, g.Add(number, 1), *results]

        _, *results = g.loop(limit, condition, [g.const(0), *filter(None, start)], iteration)
        loosen(results, node.outputs)
        return results
