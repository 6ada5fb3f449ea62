"""How graphs lie inside one another."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from modelkiln.graph.graphs import subgraphs

WITHOUT_BRANCH = "modelkiln.without_branch"
"""Marks an If that a repair made, whose results may be needed as sizes."""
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


def with_owners(nodes: Sequence[ir.Node]) -> list[ir.Node]:
    """The nodes, and then the branches and loops that they lie in, from the inside outwards."""
    found = list(nodes)
    for node in found:
        found += filter(None, [owner_of(node.graph)])
    return found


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


def prune(graph: ir.Graph) -> None:
    """Removes what no output needs. onnx-ir's pass keeps what a removed subgraph had read."""
    for node in reversed(graph):
        if any(value.uses() or value.is_graph_output() for value in node.outputs):
            for inner in subgraphs(node):
                prune(inner)
        else:
            remove(node)


def remove(node: ir.Node) -> None:
    assert node.graph is not None
    for each in (node, *inside(node)):
        detach(each)
    node.graph.remove(node)


def detach(node: ir.Node) -> None:
    for index in range(len(node.inputs)):
        node.replace_input_with(index, None)
