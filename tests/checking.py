"""Runs `inspect` in this process, so that any graph can be put to the model's check."""

import tempfile
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import numpy as np
import onnx_ir as ir
import torch

from modelkiln import Report, Spec
from modelkiln.contracts.refusal import Refusal
from modelkiln.contracts.requests import ConvertRequest
from modelkiln.export import interface, routes_for
from modelkiln.graph import graphs
from modelkiln.graph.optimizer import optimized
from modelkiln.pipeline.inspection import Inspected, inspect_model
from modelkiln.pipeline.journal import Journal
from modelkiln.runners.onnx_runtime import OnnxRuntimeRunner
from tests import making


@dataclass
class Bench:
    inspected: Inspected
    report: Report
    request: ConvertRequest

    @property
    def folder(self):
        return self.request.folder

    def again(self):
        """With new references from the same loaded model, whose `run` a test may have wrapped."""
        with mock.patch(
            "modelkiln.pipeline.inspection.open_source", return_value=self.inspected.source
        ):
            return _inspected(self.request)

    @property
    def feeds(self):
        return [reference.feed for reference in self.inspected.checker.references]

    def graph(self):
        """What the first route makes of the model."""
        self.inspected.refresh()
        route, goal = routes_for(self.inspected.source)[0], self.inspected.goal
        graph = route.export(goal)
        interface.conform(graph, goal, trust_shapes=route.notes_true_shapes)
        return optimized(graph)

    def verdict(self, graph, stage="verify", change=None):
        """The check, or the refusal. `graph` may be ONNX text, and `change` alters its results."""
        if isinstance(graph, str):
            graph = ir.load(making.onnx_file(graph, self.folder / "text.onnx"))
            ir.passes.common.ShapeInferencePass()(graph)
        runner = OnnxRuntimeRunner(graphs.save(graph, self.folder / "candidate.onnx")[0])
        if change:
            run = runner.run
            runner.run = lambda feed: change(run(feed), feed)
        try:
            return self.inspected.checker_for(graph).check(runner, stage)
        except Refusal as refusal:
            return refusal


def bench(model, *inputs, folder, samples=None, **fields):
    """`model` is a file, or a module or function to script."""
    folder = Path(tempfile.mkdtemp(dir=folder))
    if not isinstance(model, Path):
        loaded = torch.jit.load(making.scripted(model, folder / "model.pt"))
        loaded.eval().save(model := folder / "model.pt")
    if samples:
        np.savez(folder / "samples.npz", **samples)
    spec = Spec.model_validate({"inputs": list(inputs) or None, "target": "onnx"} | fields)
    request = ConvertRequest(
        model=model, folder=folder, spec=spec, samples=samples and folder / "samples.npz"
    )
    return _inspected(request)


def _inspected(request):
    journal = Journal(lambda _: None, Report())
    return Bench(inspect_model(request, journal), journal.report, request)
