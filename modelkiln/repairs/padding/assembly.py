"""Turns what the walk emitted into the model's graph, without what no output needs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress

import onnx_ir as ir

from modelkiln.graph import graphs
from modelkiln.graph.origins import REPLACES
from modelkiln.repairs.emitter import fresh
from modelkiln.repairs.padding.call import Site
from modelkiln.tensors.builder import Node, Scope, Value
from modelkiln.tensors.number_nodes import onnx_type


class Rebuilder:
    def __init__(self, originals: Mapping[Value, ir.Value], opset: int) -> None:
        self._originals, self._opset = originals, opset
        self._values: dict[Value, ir.Value] = {}
        self._live: set[Value] = set()
        self._weights: list[ir.Value] = []
        self.added: defaultdict[ir.Node, list[ir.Node]] = defaultdict(list)
        """The new nodes, by the source that they are put down to."""

    def main(self, root: Scope, old: ir.Graph) -> ir.Graph:
        self._mark(root)
        graph = self._graph(root)
        graph.name, graph.doc_string = old.name, old.doc_string
        graph.opset_imports.update(old.opset_imports)
        graph.metadata_props.update(old.metadata_props)
        for weight in self._weights:
            if weight.name in graph.initializers:  # each subgraph had names of its own
                weight.name = fresh("constant")
            graph.register_initializer(weight)
        return graph

    def _mark(self, scope: Scope) -> None:
        self._live.update(scope.outputs)
        for node in reversed(scope.nodes):
            if not self._live.isdisjoint(node.outputs):
                self._live.update(value for value in node.inputs if value is not None)
                for attribute in node.attributes.values():
                    if isinstance(attribute, Scope):
                        self._mark(attribute)

    def _graph(self, scope: Scope) -> ir.Graph:
        inputs = [*map(self._value, scope.inputs)]
        nodes = [self._node(n) for n in scope.nodes if not self._live.isdisjoint(n.outputs)]
        outputs = []
        for value in scope.outputs:
            made = self._value(value)
            outputs.append(ir.Value(name=fresh("result"), type=made.type, shape=made.shape))
            nodes.append(ir.node("Identity", [made], outputs=outputs[-1:], name=fresh("Identity")))
            if (origin := made.producer()) is not None:
                nodes[-1].metadata_props.update(origin.metadata_props)
        return ir.Graph(inputs, outputs, nodes=nodes, name=fresh("body"))

    def _node(self, node: Node) -> ir.Node:
        site: Site = node.site
        old = site.node
        attributes = {
            key: self._graph(value) if isinstance(value, Scope) else value
            for key, value in node.attributes.items()
        }
        inputs = [None if value is None else self._value(value) for value in node.inputs]
        outputs = [*map(self._value, node.outputs)]
        if site.is_copy:
            attributes = attributes if graphs.subgraphs(old) else dict(old.attributes)
            for new, given in zip(outputs, old.outputs, strict=True):
                new.type = given.type or new.type
                new.name = "" if not given.name else new.name
        is_same = site.is_copy and site.source is None
        name = old.name if is_same else fresh(node.op)
        domain = old.domain if site.is_copy else ""
        made = ir.node(node.op, inputs, attributes, domain=domain, outputs=outputs, name=name)
        made.version = old.version if domain else self._opset
        made.metadata_props.update(old.metadata_props)
        if not is_same:
            made.metadata_props.setdefault(REPLACES, old.name or "")
        if site.source is not None:
            self.added[site.source].append(made)
        return made

    def _value(self, value: Value) -> ir.Value:
        if value not in self._values:
            self._values[value] = made = self._new_value(value)
            if made.const_value is not None:
                made.dtype, made.shape = (
                    made.const_value.dtype,
                    ir.Shape(made.const_value.shape.numpy()),
                )
                self._weights.append(made)
        return self._values[value]

    def _new_value(self, value: Value) -> ir.Value:
        if value in self._originals:
            old = self._originals[value]
            return ir.Value(
                name=old.name, type=old.type, shape=old.shape, const_value=old.const_value
            )
        if value.constant is not None:
            name = fresh("constant")
            return ir.val(name, const_value=ir.tensor(value.constant.numpy(), name=name))
        made = ir.Value(name=fresh("value"))
        with suppress(TypeError):  # a type that torch lacks, which a copied node notes itself
            element = ir.TensorType(onnx_type(value.dtype))
            made.type = ir.SequenceType(element) if value.is_sequence else element
        made.shape = None if value.rank is None else ir.Shape([None] * value.rank)
        return made
