"""A loop gives the same with a limit of `n` iterations, unless it would have gone on.

That lets a list which it fills become a tensor, where the data gives the iterations. The limit
follows from the inputs' `low` and `high`, or is `pad_to`, and an output tells when it was passed.
It declines if the spec gives neither, and leaves a loop inside a branch or another loop.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import onnx_ir as ir

from modelkiln.graph import nesting
from modelkiln.repairs.emitter import BOOL, INT64, fresh
from modelkiln.repairs.padding.propagation import assumed_iteration_limits, unused
from modelkiln.repairs.rule import Change, Context, Emitter, RepairDeclined, Rule
from modelkiln.repairs.structure import loops


class AssumedIterationLimit(Rule):
    code = "assumed-turn-limit"
    summary = "A loop that fills a list was limited to the most iterations that the spec allows."
    order = 520
    targets = ("tensorrt", "dlc")
    changes_interface = True

    def matches(self, node: ir.Node, context: Context) -> bool:
        return (
            node.op_type == "Loop"
            and node.graph is context.model.graph
            and any(inner.op_type == "SequenceInsert" for inner in nesting.inside(node))
            and loops.most_iterations(node, context.sizes) is None
        )

    def apply(self, nodes: Sequence[ir.Node], context: Context) -> None:
        limits = assumed_iteration_limits(context)
        for node in (node for node in nodes if node in limits):
            if math.isinf(limit := min(limits[node], context.spec.pad_to or math.inf)):
                reason = (
                    "The number of iterations of this loop depends on the data, and nothing bounds "
                    "it. Give `low` and `high` for the inputs that it depends on, or set `pad_to`."
                )
                raise RepairDeclined(reason, setting="pad_to", node=node)
            before, g = str(node), Emitter(context, node)
            limited, would_go_on = _limited(node, max(int(limit), 1), g)
            _flag(would_go_on, context, g)
            g.substitute(list(zip(node.outputs, limited, strict=True)))
            added = g.insert()
            nesting.remove(node)
            context.model.graph.sort()
            summary = (
                f"{self.summary} '{context.overflow}' is true when the loop was stopped at that "
                "limit."
            )
            context.changes.append(Change(node, before, added, summary=summary))


def _limited(node: ir.Node, limit: int, g: Emitter) -> tuple[list[ir.Value], ir.Value]:
    """The loop's results, and its last condition. Its own number of iterations joins that."""
    trips, going, *carried = node.inputs
    body = loops.body_of(node)
    iteration, go_on = body.inputs[0], body.outputs[0]
    iteration.dtype, has_condition = INT64, going is not None
    going = g.scalar(going) if going else g.const(True)
    if trips:
        going = g.And(going, g.Greater(trips := g.scalar(trips), 0))
    with g.aside() as ending:
        go_on = g.scalar(go_on) if has_condition else g.const(True)
        if trips:
            go_on = g.And(go_on, g.Less(g.Add(g.scalar(iteration), 1), trips))
        again = g.Identity(go_on)
    body.extend(ending)
    body.outputs[0] = go_on
    body.inputs.insert(2, ir.val(fresh("going"), BOOL, []))
    body.outputs.insert(1, again)
    del node.attributes["body"]
    count = 1 + len(node.outputs)
    last, *results = g.multi("Loop", count, limit, going, going, *carried, body=body)
    last.dtype, last.shape = BOOL, ir.Shape([])
    return results, last


def _flag(is_past: ir.Value, context: Context, g: Emitter) -> None:
    """As after any overflow, each count becomes one more than its output has capacity for."""
    graph = context.model.graph
    outputs = {value.name: value for value in graph.outputs}

    def put(name: str, value: ir.Value) -> None:
        old = outputs[name]
        value.name, old.name = name, fresh("replaced")
        graph.outputs[graph.outputs.index(old)] = outputs[name] = value

    for value, output in zip([*graph.outputs], context.outputs, strict=False):
        if count := output.count:
            past = g.Add(g.scalar(g.dim(value, count.axis)), 1)
            put(count.output, g.Where(is_past, past, outputs[count.output]))
    if context.overflow:
        put(context.overflow, g.Or(outputs[context.overflow], is_past))
    else:
        graph.outputs.append(flag := g.Identity(is_past))
        flag.name = context.overflow = unused(
            "overflow", {*outputs, *(v.name for v in graph.inputs)}
        )
