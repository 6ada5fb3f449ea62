"""Turns the builder's records into an ONNX model, leaving out whatever no output needs."""

from __future__ import annotations

import itertools
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir.tensor_adapters import TorchTensor

from modelkiln.graph import origins
from modelkiln.tensors.builder import Node, Scope, Value
from modelkiln.tensors.number_nodes import onnx_type

OPSET = 18
_IR_VERSION = 10


def to_model(root: Scope) -> ir.Model:
    finisher = _Finisher()
    graph = finisher.graph(root, needed(root, set()), "main")
    graph.opset_imports.update(dict.fromkeys(sorted(finisher.domains), 1) | {"": OPSET})
    for value in finisher.weights:
        graph.register_initializer(value)
    return ir.Model(graph, ir_version=_IR_VERSION, producer_name="modelkiln")


def needed(scope: Scope, live: set[Value]) -> set[Value]:
    live.update(scope.outputs)
    for node in reversed(scope.nodes):
        if live.isdisjoint(node.outputs):
            continue
        if node.op == "If":
            kept = [index for index, value in enumerate(node.outputs) if value in live]
            for holder in (node, *node.attributes.values()):
                holder.outputs = [holder.outputs[index] for index in kept]
        live.update(value for value in node.inputs if value is not None)
        for attribute in node.attributes.values():
            if isinstance(attribute, Scope):
                needed(attribute, live)
    return live


class _Finisher:
    def __init__(self) -> None:
        self._values: dict[Value, ir.Value] = {}
        self._numbers = itertools.count()
        self._names: set[str] = set()
        self._origins: dict[Any, dict[str, str]] = {}
        self.weights: list[ir.Value] = []
        self.domains: set[str] = set()

    def graph(self, scope: Scope, live: set[Value], name: str) -> ir.Graph:
        inputs = [self._value(value) for value in scope.inputs]
        for value, made in zip(scope.inputs, inputs, strict=True):
            made.shape = _shape(value)
        nodes = [self._node(n, live) for n in scope.nodes if not live.isdisjoint(n.outputs)]
        own = {value for node in nodes for value in node.outputs}
        outputs = []
        for value in scope.outputs:
            if (made := self._value(value)) not in own:  # it must be made here, and named once
                copy = ir.Value(name=self._name("copy"), type=made.type)
                nodes.append(ir.node("Identity", [made], outputs=[copy], name=copy.name))
                made = copy
            own.discard(made)
            made.shape = _shape(value)
            outputs.append(made)
        return ir.Graph(inputs, outputs, nodes=nodes, name=name)

    def _node(self, node: Node, live: set[Value]) -> ir.Node:
        module = node.site.module if node.site else ""
        domain, _, op = node.op.rpartition("::")
        self.domains.add(domain)
        name = self._name(f"{module}/{op}".removeprefix("/"))
        inputs = [None if value is None else self._value(value) for value in node.inputs]
        attributes = {
            key: self.graph(value, live, f"{name}/{key}") if isinstance(value, Scope) else value
            for key, value in node.attributes.items()
        }
        outputs = [self._value(value, f"{name}:{i}") for i, value in enumerate(node.outputs)]
        if domain or op in ("If", "Loop"):  # ONNX's own inference often loses the rank here
            for value, output in zip(node.outputs, outputs, strict=True):
                output.shape = _shape(value)
        made = ir.node(op, inputs, attributes, domain=domain, outputs=outputs, name=name)
        if node.site is not None:
            if node.site not in self._origins:
                self._origins[node.site] = origins.notes(
                    node.site.chain(), module, node.site.node.kind()
                )
            made.metadata_props.update(self._origins[node.site])
        return made

    def _value(self, value: Value, name: str | None = None) -> ir.Value:
        if value not in self._values:
            element = ir.TensorType(onnx_type(value.dtype))
            made = ir.Value(type=ir.SequenceType(element) if value.is_sequence else element)
            name = name or value.name
            made.name = name if name and name not in self._names else self._name(name or "value")
            self._names.add(made.name)
            if value.constant is not None:
                made.const_value = _tensor(value.constant, made.name)
                made.shape = ir.Shape(value.constant.shape)
                self.weights.append(made)
            self._values[value] = made
        return self._values[value]

    def _name(self, stem: str) -> str:
        return f"{stem}_{next(self._numbers)}"


def _shape(value: Value) -> ir.Shape | None:
    rank = value.rank if value.constant is None else value.constant.dim()
    return None if rank is None else ir.Shape([None] * rank)


def _tensor(tensor: torch.Tensor, name: str) -> ir.TensorProtocol:
    if tensor.dtype == torch.bfloat16:
        return TorchTensor(tensor, name)
    return ir.Tensor(tensor.resolve_neg().numpy(), name=name)
