"""A while loop that cannot run more than `n` iterations is the same with a limit of `n`.

That lets a list which it fills become a tensor. A loop for which iteration_bound.py finds no bound
is left.
"""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from modelkiln.repairs.padding.propagation import iteration_limits
from modelkiln.repairs.rule import Change, Context, Emitter, Rule


class IterationLimit(Rule):
    code = "turn-limit"
    summary = "A while loop that fills a list was given a limit: the most iterations it can run."
    order = 220
    targets = ("tensorrt", "dlc")

    def matches(self, node: ir.Node, context: Context) -> bool:
        if node.op_type != "Loop" or node.inputs[0] is not None:
            return False
        return any(isinstance(value.type, ir.SequenceType) for value in node.outputs)

    def apply(self, nodes: Sequence[ir.Node], context: Context) -> None:
        limits = iteration_limits(context)
        for node in (node for node in nodes if node in limits):
            g, before = Emitter(context, node), str(node)
            limit = g.const(limits[node])
            g.insert()
            node.replace_input_with(0, limit)
            context.changes.append(Change(node, before, [node]))
