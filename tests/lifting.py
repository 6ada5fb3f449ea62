"""Runs the lifter in this process, and holds its graph against torch without the `verify` stage."""

import tempfile
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import torch

from modelkiln import Spec
from modelkiln.contracts.dimensions import ShapeRange
from modelkiln.contracts.inputs import Input
from modelkiln.contracts.report import Output
from modelkiln.export import interface
from modelkiln.export.dynamo_exporter import DynamoExporter
from modelkiln.export.lifter.route import Lifter
from modelkiln.export.route import Goal
from modelkiln.graph.optimizer import optimized
from modelkiln.numerics import match_torch
from modelkiln.sources.exported import ExportedSource
from modelkiln.sources.torchscript import TorchScriptSource
from modelkiln.verify import settled_inputs as inputs
from modelkiln.verify import trials
from tests import making


def free(name, least, most, dtype="float32", **more):
    """An input whose usual shape is its largest."""
    return {
        "name": name,
        "shape": most,
        "min_shape": least,
        "max_shape": most,
        "dtype": dtype,
    } | more


def fixed(name, shape, dtype="float32", **more):
    return free(name, shape, shape, dtype, **more)


@dataclass
class Lifted:
    source: TorchScriptSource
    goal: Goal
    model: ir.Model

    def __post_init__(self):
        proto = ir.to_proto(self.model)
        onnx.checker.check_model(proto)
        options = onnxruntime.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = 4, 1
        self.session = onnxruntime.InferenceSession(proto.SerializeToString(), options)

    @property
    def operators(self):
        return [node.op_type for node in self.model.graph.all_nodes()]

    def run(self, **feed):
        return self.session.run(None, {name: np.asarray(value) for name, value in feed.items()})

    def check(self, feed):
        wanted = self.source.run(feed).values()
        for got, reference in zip(self.run(**feed), wanted, strict=True):
            np.testing.assert_allclose(got, reference, rtol=1e-4, atol=1e-5, strict=True)

    def feeds(self, count=6):
        """At the smallest shapes, the largest, and random ones."""
        rng, dimensions = np.random.default_rng(0), self.goal.shapes.dynamic
        sizes = [{d: d.least for d in dimensions}, {d: d.most for d in dimensions}]
        sizes += [
            {d: int(rng.integers(d.least, d.most + 1)) for d in dimensions} for _ in range(count)
        ]
        return [trials.draw(self.goal.shapes, trials.Trial("", each), rng) for each in sizes]


def prepared(model, *specified, folder, **fields):
    """The source and the goal that a route takes. `model` is a module or function, or scripted."""
    if not isinstance(model, torch.jit.ScriptModule | torch.jit.ScriptFunction):
        model = torch.jit.script(model.eval() if isinstance(model, torch.nn.Module) else model)
    model.save(str(path := folder / "model.pt"))
    spec = Spec.model_validate({"inputs": list(specified)} | fields)
    source = TorchScriptSource(path, folder, spec.method)
    shapes = inputs.settle(source, spec, None).shapes
    example = trials.draw(shapes, trials.Trial("", {}), np.random.default_rng(0))
    results = source.run(example).values()
    outputs = [Output(name=f"out_{i}", dtype=r.dtype.name) for i, r in enumerate(results)]
    return source, Goal(shapes, outputs, example, None, folder)


def traced_or_exported(module, feed, specified, route, folder):
    """A source and a goal for the route, with the spec's inputs taken as they are."""
    example = tuple(map(torch.tensor, feed.values()))
    if route is DynamoExporter:
        source = ExportedSource(making.exported(module, folder / "model.pt2", *example), folder)
    else:
        source = TorchScriptSource(making.traced(module, folder / "model.pt", *example), folder)
    shapes = ShapeRange([Input(**fields) for fields in specified])
    source.bind(shapes.inputs, {})
    results = source.run(feed).values()
    outputs = [Output(name=f"out_{i}", dtype=r.dtype.name) for i, r in enumerate(results)]
    return source, Goal(shapes, outputs, feed, None, folder)


class Calling(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def converted(function, feed, specified, route=Lifter, correct=match_torch, opset=None):
    """Takes a function of tensors through any route, and optimizes its graph."""
    with tempfile.TemporaryDirectory() as folder:
        module = Calling(function).eval()
        source, goal = traced_or_exported(module, feed, specified, route, Path(folder))
        graph = exported(route(source), replace(goal, opset=opset), correct)
        return Lifted(source, goal, optimized(graph))


def exported(route, goal, correct=match_torch):
    """The graph that a job gets from the route."""
    graph = route.export(goal)
    interface.conform(graph, goal, trust_shapes=route.notes_true_shapes, correct=correct)
    return graph


def lifted(model, *specified, optimize=False, route=Lifter, **fields):
    with tempfile.TemporaryDirectory() as folder:
        source, goal = prepared(model, *specified, folder=Path(folder), **fields)
        graph = exported(route(source), goal)
        assert source.program  # loaded while the file is there
    return Lifted(source, goal, optimized(graph) if optimize else graph)


def corrections_in(model, *specified):
    """How many nodes of each operator `match_torch` adds to the lifter's graph."""
    with tempfile.TemporaryDirectory() as folder:
        source, goal = prepared(model, *specified, folder=Path(folder))
        graph = exported(Lifter(source), goal, None)
    before = set(graph.graph.all_nodes())
    match_torch(graph, goal.shapes)
    return Counter(node.op_type for node in graph.graph.all_nodes() if node not in before)


def agrees(model, *specified, **options):
    result = lifted(model, *specified, **options)
    for feed in result.feeds():
        result.check(feed)
    return result
