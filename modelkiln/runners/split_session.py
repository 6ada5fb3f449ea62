"""Runs a graph that has custom operators: torch runs those, and ONNX Runtime all between.

Each part is given to ONNX Runtime as one protobuf message, so the graph must be under 2 GB.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import onnx_ir as ir
import onnxruntime
import torch

from modelkiln.extensions import libraries
from modelkiln.extensions.operators import CustomOperator, nodes_of
from modelkiln.graph import graphs

_Step = Callable[[dict[str, Any]], Mapping[str, Any]]


def open_session(path: Path, options: Any) -> Any:
    """ONNX Runtime's session, or one that behaves like it."""
    if any(library.operators for library in libraries.installed()):
        model = ir.load(path, format="protobuf")
        # One inside an If or a Loop is left for ONNX Runtime to refuse.
        if (nodes := nodes_of(model)) and all(node.graph is model.graph for node in nodes):
            return SplitSession(model, nodes, options)
    return onnxruntime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])


class SplitSession:
    def __init__(self, model: ir.Model, custom: Sequence[ir.Node], options: Any) -> None:
        self.in_torch = sorted({f"{node.domain}::{node.op_type}" for node in custom})
        self._model, self._options = model, options
        self._sessions: dict[object, Any] = {}
        ir.external_data.load_to_model(model)
        model.graph.sort()
        self._steps: list[_Step] = []
        stretch: list[ir.Node] = []
        for node in (*model.graph, None):
            if node is not None and node not in custom:
                stretch.append(node)
                continue
            if stretch:
                self._steps.append(self._in_the_runtime(stretch))
            if node is not None:
                self._steps.append(partial(_in_torch, node))
            stretch = []

    def get_outputs(self) -> Sequence[ir.Value]:
        return self._model.graph.outputs

    def run(self, _names: None, feed: Mapping[str, Any]) -> list[Any]:
        values = dict(feed)
        for step in self._steps:
            values |= step(values)
        return [_array(value, values) for value in self.get_outputs()]

    def _in_the_runtime(self, nodes: Sequence[ir.Node]) -> _Step:
        inside = [inner for node in nodes for inner in (node, *_nested(node))]
        own, top = set(inside), self._model.graph
        read = dict.fromkeys(v for node in inside for v in node.inputs if v is not None)
        outer = [value for value in read if value.graph is top and value.producer() not in own]
        weights = [value for value in outer if value.is_initializer()]
        inputs = [value for value in outer if not value.is_initializer()]
        outputs = [
            value
            for node in nodes
            for value in node.outputs
            if value.is_graph_output() or not own.issuperset(value.consumers())
        ]

        def step(values: dict[str, Any]) -> dict[str, Any]:
            if not outputs:
                return {}
            feed = {str(value.name): values[str(value.name)] for value in inputs}
            if step not in self._sessions:  # only now is each input's type sure to be known
                for value in inputs:
                    value.type = value.type or _type_of(feed[str(value.name)])
                view = ir.GraphView(inputs, outputs, nodes=nodes, initializers=weights, name="part")
                self._sessions[step] = self._session(view)
            results = self._sessions[step].run(None, feed)
            return {str(v.name): result for v, result in zip(outputs, results, strict=True)}

        return step

    def _session(self, view: ir.GraphView) -> Any:
        whole = self._model
        proto = ir.serde.serialize_model(
            ir.Model(
                ir.Graph([], [], nodes=[], opset_imports=dict(whole.opset_imports)),
                ir_version=whole.ir_version,
                functions=list(whole.functions.values()),
            )
        )
        ir.serde.serialize_graph_into(proto.graph, view)  # type: ignore[arg-type]
        return onnxruntime.InferenceSession(
            proto.SerializeToString(), self._options, providers=["CPUExecutionProvider"]
        )


def _nested(node: ir.Node) -> list[ir.Node]:
    return [inner for graph in graphs.subgraphs(node) for inner in graph.all_nodes()]


def _type_of(array: Any) -> ir.TensorType:
    return ir.TensorType(ir.DataType.from_numpy(array.dtype))


def _array(value: ir.Value, values: Mapping[str, Any]) -> Any:
    if value.name in values or value.const_value is None:
        return values[str(value.name)]
    return value.const_value.numpy()


def _in_torch(node: ir.Node, values: Mapping[str, Any]) -> dict[str, Any]:
    operator = CustomOperator.of(node)
    assert operator is not None
    inputs = [torch.from_numpy(_array(v, values).copy()) for v in node.inputs if v is not None]
    results = operator.call(inputs, {name: a.value for name, a in node.attributes.items()})
    return {
        str(value.name): result.contiguous().numpy()
        for value, result in zip(node.outputs, results, strict=False)
    }
