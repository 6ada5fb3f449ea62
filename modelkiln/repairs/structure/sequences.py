"""Finds a graph's sequences, and has a copier rewrite the nodes that touch them."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from typing import Any

import onnx_ir as ir

from modelkiln.graph import nesting
from modelkiln.graph.graphs import subgraphs
from modelkiln.repairs.rule import Context, Emitter
from modelkiln.repairs.structure.copier import Copier


def is_sequence(value: ir.Value | None) -> bool:
    return value is not None and isinstance(value.type, ir.SequenceType)


def is_about_sequences(node: ir.Node) -> bool:
    return "Sequence" in node.op_type and node.op_type != "ReverseSequence"


def families(model: ir.Model) -> list[set[ir.Value]]:
    """The sequences, with those together that are one list of the model at different times."""
    family: dict[ir.Value, set[ir.Value]] = {}
    for node in model.graph.all_nodes():
        for group in _links(node):
            if members := [value for value in group if value and is_sequence(value)]:
                known = sorted((family.get(v, {v}) for v in members), key=len)
                for smaller in known[:-1]:
                    known[-1] |= smaller
                    family |= dict.fromkeys(smaller, known[-1])
                family |= dict.fromkeys(members, known[-1])
    return list({id(values): values for values in family.values()}.values())


def _links(node: ir.Node) -> Iterable[Iterable[ir.Value | None]]:
    inner = subgraphs(node)
    if node.op_type == "If":
        return zip(node.outputs, *(side.outputs for side in inner), strict=True)
    if node.op_type == "Loop":
        ends = (node.inputs[2:], inner[0].inputs[2:], inner[0].outputs[1:], node.outputs)
        return zip(*ends, strict=False)
    return [[*node.inputs, *node.outputs]]


def rewrite(
    context: Context,
    values: Collection[ir.Value],
    copier: Callable[[Emitter, dict[ir.Value, Any]], Copier],
) -> None:
    known: dict[ir.Value, Any] = {}
    for node in list(context.model.graph):
        nodes = (node, *nesting.inside(node))
        if not any(v in values for each in nodes for v in (*each.inputs, *each.outputs)):
            continue
        g = Emitter(context, node)
        copier(g, known).nodes([node])
        results = [None if value in values else known.pop(value) for value in node.outputs]
        if any(results) or subgraphs(node):
            g.replace(results)
        else:
            g.insert()
