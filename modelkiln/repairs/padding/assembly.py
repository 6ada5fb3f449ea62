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
from modelkiln.tensors.onnx_model import GraphWriter, declared, prune, shape_of


class Rebuilder(GraphWriter):
    def __init__(self, originals: Mapping[Value, ir.Value], opset: int) -> None:
        super().__init__()
        self._originals, self._opset = originals, opset
        self.added: defaultdict[ir.Node, list[ir.Node]] = defaultdict(list)
        """The new nodes, by the source that they are put down to."""

    def main(self, root: Scope, old: ir.Graph) -> ir.Graph:
        prune(root, set())
        graph = self.graph(root, "main")
        graph.name, graph.doc_string = old.name, old.doc_string
        graph.opset_imports.update(old.opset_imports)
        graph.metadata_props.update(old.metadata_props)
        for weight in self.weights:
            if weight.name in graph.initializers:  # each subgraph had names of its own
                weight.name = fresh("constant")
            graph.register_initializer(weight)
        return graph

    def graph(self, scope: Scope, name: str) -> ir.Graph:
        inputs, nodes, outputs = (
            [*map(self.value, scope.inputs)],
            [*map(self.node, scope.nodes)],
            [],
        )
        for made in map(self.value, scope.outputs):
            outputs.append(ir.Value(name=fresh("result"), type=made.type, shape=made.shape))
            nodes.append(ir.node("Identity", [made], outputs=outputs[-1:], name=fresh("Identity")))
            if (origin := made.producer()) is not None:
                nodes[-1].metadata_props.update(origin.metadata_props)
        return ir.Graph(inputs, outputs, nodes=nodes, name=fresh("body"))

    def node(self, record: Node) -> ir.Node:
        site: Site = record.site
        old, name = site.node, fresh(record.op)
        is_flat = site.is_copy and not graphs.subgraphs(old)
        attributes = dict(old.attributes) if is_flat else self.attributes(record, name)
        made = self.plain_node(record, name, attributes)
        if site.is_copy:
            made.domain = old.domain
            for new, given in zip(made.outputs, old.outputs, strict=True):
                new.type = given.type or new.type
                new.name = "" if not given.name else new.name
        made.version = old.version if made.domain else self._opset
        made.metadata_props.update(old.metadata_props)
        if site.is_copy and site.source is None:
            made.name = old.name
        else:
            made.metadata_props.setdefault(REPLACES, old.name or "")
        if site.source is not None:
            self.added[site.source].append(made)
        return made

    def new_value(self, value: Value, name: str | None) -> ir.Value:
        if (old := self._originals.get(value)) is not None:
            return ir.Value(
                name=old.name, type=old.type, shape=old.shape, const_value=old.const_value
            )
        made = ir.Value(name=(name := fresh("value" if value.constant is None else "constant")))
        with suppress(TypeError):  # a type that torch lacks, which a copied node notes itself
            made = declared(value, name)
        made.shape = shape_of(value)
        return made
