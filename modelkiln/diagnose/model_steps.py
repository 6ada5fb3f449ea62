"""Runs the model so that each of its steps can be seen. Only for use in an experiment."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch

from modelkiln.contracts import frames
from modelkiln.diagnose import graph_values
from modelkiln.export.call_tags import Tags
from modelkiln.graph import cuts, origins
from modelkiln.graph.feeds import Array, Feed
from modelkiln.sources.arrays import array_of
from modelkiln.sources.base import Source
from modelkiln.sources.exported import ExportedSource
from modelkiln.sources.onnx_file import OnnxSource
from modelkiln.sources.operator_watch import Watcher
from modelkiln.sources.pretrained.source import PretrainedSource, own_frames
from modelkiln.sources.program_site import ProgramSite
from modelkiln.sources.script_program import Graph, Node, Site, nodes_in
from modelkiln.sources.torchscript import TorchScriptSource


class Step(NamedTuple):
    origin: str
    """The stack that ONNX nodes from this step have noted; for an ONNX upload, the node's name."""
    result: Array


def steps(source: Source, feed: Feed, folder: Path) -> list[Step]:
    """Every tensor that the model makes, in order."""
    if isinstance(source, OnnxSource):
        own, graph = {name: feed[given] for name, given in source.names.items()}, source.model.graph
        for index, node in enumerate(graph):
            node.name = node.name or f"node_{index}"
        found = graph_values.values(source.model, cuts.names(graph), own, folder)
        made = (value for node in graph for value in node.outputs)
        return [Step(str(value.name), found[value.name]) for value in made if value.name in found]
    if isinstance(source, ExportedSource):
        return _steps_of_program(source, feed)
    if isinstance(source, PretrainedSource):
        return _steps_of_eager_code(source, feed)
    assert isinstance(source, TorchScriptSource)
    return _steps_of_script(source, feed)


def _arrays(result: Any) -> Iterator[Array]:
    for tensor in result if isinstance(result, list | tuple) else [result]:
        with suppress(TypeError, RuntimeError, AttributeError):  # not a plain tensor
            yield array_of(tensor)


def _steps_of_program(source: ExportedSource, feed: Feed) -> list[Step]:
    found: list[Step] = []

    class Recorder(torch.fx.Interpreter):
        def run_node(self, node: torch.fx.Node) -> Any:
            result = super().run_node(node)
            if node.op == "call_function":
                origin = origins.notes(ProgramSite(node).chain, "", None)[origins.STACK]
                found.extend(Step(origin, array) for array in _arrays(result))
            return result

    with torch.no_grad():
        given = source.flat_arguments(feed)
        Recorder(source.module).run(*given, enable_io_processing=False)
    return found


def _steps_of_eager_code(source: PretrainedSource, feed: Feed) -> list[Step]:
    """A traced node has Python's whole stack, so the stack of a running operator is its origin."""
    found: list[Step] = []

    class Recorder(Watcher):
        def call(self, name: str, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            result = func(*args, **kwargs)
            stack = traceback.walk_stack(None)
            text = "\n".join(f"{f.f_code.co_filename}({line}): call" for f, line in stack)
            origin = origins.notes(own_frames(frames.frames(text)), "", None)[origins.STACK]
            found.extend(Step(origin, array) for array in _arrays(result))
            return result

    with Recorder():
        source.run(feed)
    return found


def _steps_of_script(source: TorchScriptSource, feed: Feed) -> list[Step]:
    sites: list[Site] = []

    def record(graph: Graph, node: Node, site: Site, extra: list[Any]) -> None:
        tensors = [value for value in node.outputs() if value.type().kind() == "TensorType"]
        if tensors and node.kind() not in ("prim::Uninitialized", "prim::GetAttr"):
            sites.append(site)
            after = graph.create("prim::Constant").insertAfter(node)
            with graph.insert_point_guard(after):
                for value in tensors:
                    graph.insert("aten::append", [extra[0], graph.insertConstant(len(sites) - 1)])
                    graph.insert("aten::append", [extra[1], graph.insert("aten::clone", [value])])
            after.destroy()

    lists = [torch._C.ScriptList([0]), torch._C.ScriptList([torch.zeros(0)])]
    _run_with(source, feed, record, lists)
    stacks = [origins.notes(site.chain, "", None)[origins.STACK] for site in sites]
    pairs = list(zip(*lists, strict=True))[1:]
    return [Step(stacks[index], array) for index, tensor in pairs for array in _arrays(tensor)]


def run_marking(source: TorchScriptSource, feed: Feed, mark: torch.Tensor) -> None:
    """Before each step, writes to `mark` its index among the program's sites."""
    indices = {site: index for index, site in enumerate(source.program.sites)}

    def note(graph: Graph, node: Node, site: Site, extra: list[Any]) -> None:
        with graph.insert_point_guard(node):
            graph.insert("aten::fill_", [extra[0], graph.insertConstant(indices[site])])

    _run_with(source, feed, note, [mark])


def _run_with(
    source: TorchScriptSource,
    feed: Feed,
    instrument: Callable[[Graph, Node, Site, list[Any]], None],
    extra: list[Any],
) -> None:
    """Runs an inlined copy of the program, which takes `extra` too."""
    program = source.program
    graph = (tags := Tags(program)).inlined()
    types = (torch._C._jit_try_infer_type(list(x) if not torch.is_tensor(x) else x) for x in extra)
    more = [graph.addInput().setType(inferred.type()) for inferred in types]
    for node in list(nodes_in(graph)):
        if site := tags.site_in(node.sourceRange()):
            instrument(graph, node, site, more)
    function = torch._C._create_function_from_graph("stepped", graph)
    with torch.no_grad(), torch.jit.optimized_execution(False):
        function(program.module._c, *source.call_arguments(feed), *extra)
