"""Runs a graph on Qualcomm's x86 back end."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir
from onnxruntime import InferenceSession

from modelkiln.contracts.complaint import GraphRejected
from modelkiln.graph.feeds import Array
from modelkiln.targets.dlc.provider import Provider

_FIRST_LENGTH = 16


@dataclass
class Simulation:
    name: str
    pieces: Sequence[InferenceSession]
    outputs: Sequence[str]

    def run(self, feed: Mapping[str, Array]) -> dict[str, Array]:
        values = dict(feed)
        for piece in self.pieces:
            results = piece.run(None, {read.name: values[read.name] for read in piece.get_inputs()})
            values.update(zip((made.name for made in piece.get_outputs()), results, strict=True))
        return {name: values[name] for name in self.outputs}


def in_pieces(provider: Provider, model: ir.Model) -> Iterator[InferenceSession]:
    """Consecutive parts of the graph, each as long as a few tries find.

    In float32 the back end fails to place the tensors between some operators that it runs well.
    """
    nodes, length = [node for node in model.graph if node.op_type != "Constant"], _FIRST_LENGTH
    while nodes:
        try:
            yield provider.simulate(excerpt(nodes[:length], model))
        except GraphRejected:
            if length == 1:
                raise
            length = max(min(length, len(nodes)) // 2, 1)
        else:
            nodes, length = nodes[length:], 2 * length


def excerpt(nodes: Sequence[ir.Node], model: ir.Model) -> bytes:
    """A model of those nodes, which returns what the rest of the graph needs of them."""
    twins: dict[ir.Value, ir.Value] = {}

    def twin(value: ir.Value) -> ir.Value:
        if value not in twins:
            twins[value] = ir.Value(name=value.name, type=value.type, shape=value.shape)
            twins[value].const_value = ir.convenience.get_const_tensor(value)
        return twins[value]

    own = set(nodes)
    reads = dict.fromkeys(twin(v) for n in nodes for v in n.inputs if v and v.producer() not in own)
    copies = [
        ir.Node(
            node.domain,
            node.op_type,
            [value and twin(value) for value in node.inputs],
            node.attributes.values(),
            outputs=[*map(twin, node.outputs)],
            name=node.name,
        )
        for node in nodes
    ]
    results = [
        twin(value)
        for node in nodes
        for value in node.outputs
        if value.is_graph_output() or not own.issuperset(value.consumers())
    ]
    graph = ir.Graph(
        [value for value in reads if value.const_value is None],
        results,
        nodes=copies,
        initializers=[value for value in reads if value.const_value is not None],
        opset_imports=dict(model.opset_imports),
        name="excerpt",
    )
    functions = list(model.functions.values())
    part = ir.Model(graph, ir_version=max(model.ir_version, 4), functions=functions)
    serialized: bytes = ir.to_proto(part).SerializeToString()
    return serialized
