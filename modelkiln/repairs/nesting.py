"""How graphs lie inside one another."""

from __future__ import annotations

import onnx_ir as ir

from modelkiln.graphs import subgraphs

_OWNER = "modelkiln.owner"


def link(model: ir.Model) -> None:
    for node in model.graph.all_nodes():
        adopt(node)


def adopt(node: ir.Node) -> None:
    """Notes on each subgraph the node that holds it, which onnx-ir does not keep."""
    for graph in subgraphs(node):
        graph.meta[_OWNER] = node


def owner_of(graph: ir.Graph | ir.Function | None) -> ir.Node | None:
    return graph.meta.get(_OWNER) if isinstance(graph, ir.Graph) else None


def is_within(node: ir.Node, model: ir.Model) -> bool:
    while owner := owner_of(node.graph):
        node = owner
    return node.graph is model.graph


def inside(node: ir.Node) -> list[ir.Node]:
    return [inner for graph in subgraphs(node) for inner in graph.all_nodes()]


def captured(graph: ir.Graph) -> list[ir.Value]:
    """The values from outside that it reads, at any depth."""
    own = set(graph.inputs)
    read = [value for node in graph for value in reads(node)]
    own.update(value for node in graph for value in node.outputs)
    return [value for value in dict.fromkeys(read) if value not in own]


def reads(node: ir.Node) -> list[ir.Value]:
    inner = (value for graph in subgraphs(node) for value in captured(graph))
    return [value for value in (*node.inputs, *inner) if value is not None]
