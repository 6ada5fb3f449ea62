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

from modelkiln.archive.torchscript import code_files
from modelkiln.contracts import frames
from modelkiln.contracts.frames import Frame
from modelkiln.contracts.report import Location
from modelkiln.sources.script_types import register_types

Node = Any
Graph = Any


@dataclass(frozen=True, eq=False)
class Site:
    """A node, with the calls that lead to it."""

    node: Node
    module: str
    """The path of the submodule whose code holds the node."""
    caller: Site | None = None
    attribute: str | None = None
    """For a node that reads or sets an attribute, its path from the root module."""

    @property
    def operator(self) -> str:
        return str(self.node.kind())

    @cached_property
    def chain(self) -> list[Frame]:
        """The node's own line, and those of the calls that lead to it, innermost first."""
        own = frames_of(self.node)
        if own and own[0].source is None:
            # A traced node has its whole stack, but no text other than the archive's own code.
            in_archive = str(self.node.sourceRange()).rpartition("\nSerialized")[2]
            return [*frames.archived_frames(in_archive)[:1], *own]
        return own if self.caller is None else own + self.caller.chain

    def location(self) -> Location | None:
        return frames.locate(self.chain, self.module)


def frames_of(node: Node) -> list[Frame]:
    own, is_call = frames.frames(node.sourceRange()), node.kind() == "prim::CallFunction"
    if _is_in_a_file(own) or not (is_call or (own and own[0].file == frames.NO_FILE)):
        return own
    # Loading loses the line of a call whose function has a short name, and `2 * x` has the line of
    # one of torch's built-in functions. What is computed for it, or from it, in the same expression
    # still has the user's line.
    uses = [use.user for output in node.outputs() for use in output.uses()]
    code = _serialized_line(node)
    for other in (*(value.node() for value in node.inputs()), *uses):
        found = frames.frames(other.sourceRange()) if _serialized_line(other) == code else []
        if _is_in_a_file(found):
            first = _spanning_call(found[0], node) if is_call else found[0]._replace(span=None)
            return [first, *found[1:]]
    return own


def _is_in_a_file(chain: list[Frame]) -> bool:
    return bool(chain) and not chain[0].archived and chain[0].file != frames.NO_FILE


def _spanning_call(frame: Frame, call: Node) -> Frame:
    name = call.inputsAt(0).type().annotation_str.rpartition(".")[2]
    start = (frame.source or "").find(f"{name}(")
    return frame._replace(span=(start, start + len(name)) if start >= 0 else None)


def _serialized_line(node: Node) -> str:
    return str(node.sourceRange()).partition('File "code/')[2].partition("\n")[0]


class ScriptProgram:
    def __init__(self, path: Path, method: str = "forward") -> None:
        self.types = register_types(code_files(path))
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
        return self.function(name)

    def function(self, name: str) -> Graph | None:
        return self._functions[name].graph if name in self._functions else None

    def graphs(self) -> list[Graph]:
        return [function.graph for function in self._functions.values()]

    @cached_property
    def sites(self) -> list[Site]:
        """Every node that the entry method can reach, once for each way of reaching it."""
        graph = self.entry.graph
        return list(self._walk(graph, {next(graph.inputs()).unique(): ""}, "", None))

    def site_of(self, error: Exception) -> Site | None:
        """The node at which the interpreter raised this."""
        text = str(error).partition("Traceback of TorchScript, original")[0]
        if not (wanted := frames.archived_frames(text)):
            return None

        def fits(site: Site | None, chain: list[Frame]) -> bool:
            if site is None or not chain:
                return True
            own = frames.archived_frames(site.node.sourceRange())
            return own[:1] in ([], chain[:1]) and fits(site.caller, chain[1:])

        same_line = (s for s in self.sites if f"line {wanted[0].line}\n" in s.node.sourceRange())
        return next((site for site in same_line if fits(site, wanted)), None)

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


def argument_for(value: Any, call: Site) -> Any:
    """Gives what the call passes for a parameter of its callee, and None for any other value."""
    maker = value.node()
    if maker.kind() != "prim::Param" or maker.owningBlock().owningNode() is not None:
        return None
    return call.node.inputsAt(value.offset() + (call.node.kind() == "prim::CallFunction"))


def place_of(node: Node) -> Location | None:
    """Locates a node by its own source range, without the calls that lead to it."""
    return frames.locate(frames.frames(node.sourceRange()))


def schema_of(node: Node) -> Any:
    text = node.schema()
    return None if text == "(no schema)" else torch._C.parse_schema(text)


def nodes_in(block: Any) -> Iterator[Node]:
    """Those of its branches and loops too."""
    for node in block.nodes():
        yield node
        for inner in node.blocks():
            yield from nodes_in(inner)
