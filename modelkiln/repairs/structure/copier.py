"""Emits nodes again, on other values."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import onnx_ir as ir

from modelkiln.graph.graphs import subgraphs
from modelkiln.repairs.rule import Emitter, RepairDeclined


class Copier:
    def __init__(self, g: Emitter, known: dict[ir.Value, Any] | None = None) -> None:
        """`known` has what stands for each value. One that it lacks stands for itself."""
        self.g, self.known = g, {} if known is None else known

    def get(self, values: Iterable[ir.Value | None]) -> list[Any]:
        return [None if value is None else self.known.get(value, value) for value in values]

    def graph(self, graph: ir.Graph, inputs: Sequence[Any] = ()) -> list[Any]:
        self.known.update(zip(graph.inputs, inputs, strict=True))
        self.nodes(graph)
        return self.get(graph.outputs)

    def nodes(self, nodes: Iterable[ir.Node]) -> None:
        for node in nodes:
            with self.g.standing_for(node):
                self.known.update(zip(node.outputs, self.node(node), strict=True))

    def node(self, node: ir.Node) -> Sequence[Any]:
        if node.op_type == "If":
            return self.branch(node)
        if node.op_type == "Loop":
            return self.loop(node)
        if subgraphs(node):
            raise RepairDeclined(f"It cannot rewrite the subgraph of a {node.op_type}.", node=node)
        return self.g.like(node, self.get(node.inputs))

    def branch(self, node: ir.Node) -> Sequence[Any]:
        then, otherwise = sides(node)
        [condition] = self.get(node.inputs)
        return self.g.branch(condition, lambda: self.graph(then), lambda: self.graph(otherwise))

    def loop(self, node: ir.Node) -> Sequence[Any]:
        iterations, condition, *carried = self.get(node.inputs)
        [body] = subgraphs(node)

        def iteration(number: ir.Value, *values: ir.Value) -> list[Any]:
            loosen(values, body.inputs[2:])
            return self.graph(body, [number, self.g.const(True), *values])

        results = self.g.loop(iterations, condition, carried, iteration)
        loosen(results, node.outputs)
        return results


def sides(node: ir.Node) -> tuple[ir.Graph, ir.Graph]:
    return node.attributes["then_branch"].as_graph(), node.attributes["else_branch"].as_graph()


def condition_of(node: ir.Node) -> ir.Value:
    assert node.inputs[0] is not None
    return node.inputs[0]


def loosen(new: Iterable[ir.Value], old: Iterable[ir.Value]) -> None:
    """A carried value may change its shape, so only the sizes that were known still are."""
    for value, like in zip(new, old, strict=True):
        sizes = [size if isinstance(size, int) else None for size in like.shape or ()]
        value.shape = None if like.shape is None else ir.Shape(sizes)
