"""A loaded TorchScript archive, with its calls resolved.

Inlining or freezing a graph loses the chain of calls, so that a node from inside torch names only
torch's own line. Walking the calls here keeps the user's line for every node.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from modelkiln.contracts.report import Location
from modelkiln.diagnose import locations

Node = Any
Graph = Any


@dataclass(frozen=True)
class Site:
    """A node, with the calls that lead to it."""

    node: Node
    module: str
    """The path of the submodule whose code holds the node."""
    caller: Site | None = None
    attribute: str | None = None
    """For a node that reads or sets an attribute, its path from the root module."""

    def location(self) -> Location | None:
        site: Site | None = self
        while site is not None:
            frames = locations.frames(site.node.sourceRange())
            if found := locations.users_line(frames, self.module):
                return found
            site = site.caller
        return None


class ScriptProgram:
    def __init__(self, path: Path, method: str = "forward") -> None:
        unit: Any = torch._C.CompilationUnit()
        loaded = torch._C.import_ir_module(unit, str(path), torch.device("cpu"), {}, False)  # type: ignore[call-arg]
        self.module: Any = torch.jit._recursive.wrap_cpp_module(loaded)
        self.method = method
        self._functions = {function.qualified_name: function for function in unit.get_functions()}

    @property
    def entry(self) -> Any:
        return self.module._c._get_method(self.method)

    def callee(self, node: Node) -> Graph | None:
        """The graph that a call runs; None for a method of a native class or an interface."""
        name = node.inputsAt(0).type().annotation_str
        if node.kind() == "prim::CallMethod":
            name = f"{name}.{node.s('name')}"
        return self._functions[name].graph if name in self._functions else None

    @cached_property
    def sites(self) -> list[Site]:
        """Every node that the entry method can reach, once for each way of reaching it."""
        graph = self.entry.graph
        return list(self._walk(graph, {next(graph.inputs()).unique(): ""}, "", None))

    def _walk(
        self, block: Any, paths: dict[int, str], module: str, caller: Site | None
    ) -> Iterator[Site]:
        for node in block.nodes():
            kind, attribute = node.kind(), None
            if kind == "prim::Constant":
                continue
            if kind in ("prim::GetAttr", "prim::SetAttr"):
                owner = paths.get(node.inputsAt(0).unique())
                if owner is not None:
                    attribute = f"{owner}.{node.s('name')}".removeprefix(".")
                    paths.update((output.unique(), attribute) for output in node.outputs())
            yield (site := Site(node, module, caller, attribute))
            for inner in node.blocks():
                yield from self._walk(inner, paths, module, caller)
            if kind in ("prim::CallMethod", "prim::CallFunction") and (graph := self.callee(node)):
                given = [paths.get(value.unique()) for value in node.inputs()]
                is_method = kind == "prim::CallMethod"
                pairs = zip(graph.inputs(), given if is_method else given[1:], strict=False)
                passed = {value.unique(): path for value, path in pairs if path is not None}
                inside = given[0] if is_method and given[0] is not None else module
                yield from self._walk(graph, passed, inside, site)


def schema_of(node: Node) -> Any:
    text = node.schema()
    return None if text == "(no schema)" else torch._C.parse_schema(text)
