"""Cuts parts out of an ONNX graph. Nodes and values go by their names, which are unique."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes

from modelkiln.graph import graphs, nesting
from modelkiln.graph.feeds import Array

STAND_IN = "stand_in_"


@dataclass(frozen=True)
class Seen:
    """A tensor at the smallest, the usual and the largest input."""

    dtype: np.dtype[Any]
    shapes: list[list[int]]
    arrays: list[Array] | None = None

    @property
    def dynamic_axes(self) -> list[bool]:
        return [len(set(sizes)) > 1 for sizes in zip(*self.shapes, strict=True)]


def reads(node: ir.Node) -> Iterator[ir.Value]:
    """Its inputs, and what its bodies take from around it."""
    yield from filter(None, node.inputs)
    for body in graphs.subgraphs(node):
        yield from (v for inner in body for v in reads(inner) if v.graph is not body)


def ancestors(values: Iterable[ir.Value], steps: float = float("inf")) -> set[str]:
    """The nodes of the values' own graph that they come from, in at most so many steps."""
    found: set[str] = set()
    wave = list(values)
    while wave and steps > 0:
        nodes = {n for value in wave if (n := value.producer()) and n.name not in found}
        found.update(str(node.name) for node in nodes)
        wave, steps = [value for node in nodes for value in reads(node)], steps - 1
    return found


def names(nodes: Iterable[ir.Node]) -> set[str]:
    return {str(node.name) for node in nodes}


def find(model: ir.Model, name: str | None) -> ir.Node | None:
    return next((node for node in model.graph.all_nodes() if node.name == name), None)


def containers(model: ir.Model, node: ir.Node) -> list[ir.Node]:
    """The If and Loop nodes around it, outermost first. It links the model's graphs."""
    nesting.link(model)
    return nesting.with_owners([node])[:0:-1]


def surviving(model: ir.Model, keep: Collection[str], seen: Collection[str]) -> list[ir.Node]:
    """Of `keep`, those whose operands are made by the others or can be stood in for."""
    kept: dict[ir.Node | None, None] = {}
    for node in model.graph:
        wanted = node.name in keep or node.op_type == "Constant"
        if wanted and all(
            v.producer() is None or v.producer() in kept or v.name in seen for v in reads(node)
        ):
            kept[node] = None
    return [node for node in kept if node is not None]


def cut(model: ir.Model, keep: Collection[str], seen: Mapping[str, Seen]) -> dict[str, Seen]:
    """Leaves only those nodes, in place, and gives the inputs that the graph then has."""
    graph, nodes = model.graph, surviving(model, keep, seen)
    kept, results = set(nodes), set(graph.outputs)
    results |= {value for node in graph for value in reads(node)}
    needed = dict.fromkeys(value for node in nodes for value in reads(node))
    inputs = {value: seen[str(value.name)] for value in graph.inputs if value in needed}
    for index, value in enumerate(v for v in needed if v.producer() and v.producer() not in kept):
        stand_in = _stand_in(f"{STAND_IN}{index}", seen[str(value.name)])
        inputs[stand_in] = seen[str(value.name)]
        for user, place in list(value.uses()):
            user.replace_input_with(place, stand_in)
    last = set(graph.outputs) | (results - needed.keys())
    outputs = [v for n in nodes for v in n.outputs if v in last and n.op_type != "Constant"]
    for value in outputs:
        if value.type is None and value.name in seen:
            value.dtype = ir.DataType.from_numpy(seen[str(value.name)].dtype)
    graph.inputs[:], graph.outputs[:] = list(inputs), outputs
    graph.remove([node for node in graph if node not in kept])
    graph.remove([n for n in nodes if n.op_type == "Constant" and n.outputs[0] not in needed])
    for name in [name for name, value in graph.initializers.items() if value not in needed]:
        del graph.initializers[name]
    for node in graph.all_nodes():
        for value in node.outputs:
            value.shape = None  # it may name the dimensions of inputs that are gone
    passes.RemoveUnusedFunctionsPass()(model)
    return {str(value.name): found for value, found in inputs.items()}


def _stand_in(name: str, seen: Seen) -> ir.Value:
    sizes = zip(seen.shapes[1], seen.dynamic_axes, strict=True)
    shape = ir.Shape([None if is_dynamic else size for size, is_dynamic in sizes])
    return ir.Value(name=name, shape=shape, type=ir.TensorType(ir.DataType.from_numpy(seen.dtype)))


def can_open(node: ir.Node) -> bool:
    return node.op_type == "If" or (
        node.op_type == "Loop" and len(node.outputs) == len(node.inputs) - 2
    )


def open_up(node: ir.Node, body: ir.Graph) -> None:
    """Replaces an If with one of its branches, or a Loop with its first iteration, in place."""
    graph, inner, results = node.graph, list(body), list(body.outputs)
    assert graph is not None
    given: dict[ir.Value, ir.Value | None] = {}
    if node.op_type == "Loop":
        start = [ir.node("Constant", [], {"value": ir.tensor(np.array(x))}) for x in (0, True)]
        for index, constant in enumerate(start):
            constant.name = constant.outputs[0].name = f"{node.name}/start_{index}"
        graph.insert_before(node, start)
        operands = [*(constant.outputs[0] for constant in start), *node.inputs[2:]]
        given, results = dict(zip(body.inputs, operands, strict=True)), results[1:]
    body.outputs.clear()
    body.remove(inner)
    graph.insert_before(node, inner)
    for name in list(body.initializers):
        graph.register_initializer(body.initializers.pop(name))
    for value, operand in given.items():
        for user, place in list(value.uses()):
            user.replace_input_with(place, operand)
    for value, result in zip(node.outputs, results, strict=True):
        # An Identity gives the result the name that it had, and the line of the If or the Loop.
        copy = ir.node("Identity", [given.get(result, result)], name=f"{value.name}/result")
        copy.metadata_props.update(node.metadata_props)
        graph.insert_before(node, copy)
        copy.outputs[0].name, copy.outputs[0].type = value.name, value.type
        value.replace_all_uses_with(copy.outputs[0], replace_graph_outputs=True)
    graph.remove(node, safe=True)


def exposed(model: ir.Model, name: str) -> tuple[ir.Model, ir.Node]:
    """A copy with that node's containers opened, and the top-level node that is or holds it."""
    model = model.clone()
    while True:
        node = find(model, name)
        assert node is not None
        top, *within = [*containers(model, node), node]
        if not within or not can_open(top):
            return model, top
        assert isinstance(within[0].graph, ir.Graph)
        open_up(top, within[0].graph)
