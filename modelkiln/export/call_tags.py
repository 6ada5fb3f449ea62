"""Lets the deprecated exporter's nodes and errors name the whole chain of calls behind them.

That exporter inlines calls and keeps only each node's own line, which is often inside a library.
So the calls are inlined here first, and each node's line is replaced by a tag: line N of a dummy
function, for the Nth site of the program. The exporter hands the tags on.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import onnx_ir as ir
import torch

from modelkiln.graph import origins
from modelkiln.sources.script_program import Graph, Node, ScriptProgram, Site

_TAG = re.compile(r'File "<string>", line (\d+)\n(?:.*\n)*?.*<--- HERE\n(?:  torch\.neg.*\n)*')
_FIRST_LINE = 2
# The exporter looks for calls of this function by name, and has a lowering of its own for them.
_KEPT_AS_A_CALL = re.compile(r"torch\.nn\.functional\..*interpolate")


class Tags:
    def __init__(self, program: ScriptProgram) -> None:
        self._program, self._sites = program, program.sites
        dummy = "def tags(x):\n" + "  torch.neg_(x)\n" * len(self._sites)
        self._dummy = torch.jit.CompilationUnit(dummy).tags.graph
        self._callees: dict[Site | None, list[tuple[Site, Node]]] = defaultdict(list)
        for site, tag in zip(self._sites, self._dummy.findAllNodes("aten::neg_"), strict=True):
            self._callees[site.caller].append((site, tag))

    def insert_call(self, graph: Graph, arguments: Sequence[Any]) -> Any:
        """Inserts the program's entry method before the graph's return, and gives its result."""
        return self._inline(graph, self._program.entry.graph, arguments, graph.return_node(), None)

    def inlined(self) -> Graph:
        """A copy of the entry method with no calls, which takes the module first."""
        graph: Graph = torch._C.Graph()
        given = [graph.addInput().setType(v.type()) for v in self._program.entry.graph.inputs()]
        graph.registerOutput(self.insert_call(graph, given))
        return graph

    def site_in(self, text: str) -> Site | None:
        found = _TAG.search(text)
        index = int(found[1]) - _FIRST_LINE if found else -1
        return self._sites[index] if 0 <= index < len(self._sites) else None

    def restored(self, text: str) -> str:
        """An error's text, with the real lines in place of the tags."""

        def real(match: re.Match[str]) -> str:
            site = self.site_in(match[0])
            return match[0] if site is None else str(site.node.sourceRange())

        return _TAG.sub(real, text)

    def note_origins(self, model: ir.Model) -> None:
        for node in model.graph.all_nodes():
            if site := self.site_in(node.doc_string or ""):
                node.metadata_props.update(origins.notes(site.chain, site.module, site.node.kind()))
            node.doc_string = None

    def _inline(
        self, graph: Graph, callee: Graph, arguments: Sequence[Any], before: Node, call: Site | None
    ) -> Any:
        values = dict(zip((value.unique() for value in callee.inputs()), arguments, strict=True))
        copies: list[Node] = []
        for node in callee.nodes():
            copy = graph.createClone(node, lambda value: values[value.unique()])
            copies += _with_inner(copy.insertBefore(before))
            values.update(zip((v.unique() for v in node.outputs()), copy.outputs(), strict=True))
        # Inlining a call replaces its value, so the result is followed through a use of it.
        result = values[next(callee.outputs()).unique()]
        holder = graph.create("prim::TupleConstruct", [result], 0).insertBefore(before)
        for node, (site, tag) in zip(copies, self._callees[call], strict=True):
            node.copyMetadata(tag)
            is_method = node.kind() == "prim::CallMethod"
            if not (is_method or node.kind() == "prim::CallFunction"):
                continue
            inner, given = self._program.callee(site.node), list(node.inputs())
            if inner is not None and not _KEPT_AS_A_CALL.search(given[0].type().annotation_str):
                inlined = self._inline(graph, inner, given if is_method else given[1:], node, site)
                node.output().replaceAllUsesWith(inlined)
                node.destroy()
        result = holder.inputsAt(0)
        holder.destroy()
        return result


def _with_inner(node: Node) -> Iterator[Node]:
    """In the order of ScriptProgram.sites."""
    if node.kind() != "prim::Constant":
        yield node
    for block in node.blocks():
        for inner in block.nodes():
            yield from _with_inner(inner)
