"""What the ONNX file computes, for where the model's own results cannot serve."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

import onnx_ir as ir

from modelkiln.graph import graphs
from modelkiln.runners.choice import CpuRunner, Running
from modelkiln.verify.checker import Checker
from modelkiln.verify.graph_noise import GraphModel
from modelkiln.verify.referee import Latitude


def runner_of(model: ir.Model, scratch: Path) -> CpuRunner:
    """It rounds and quantizes exactly where the graph says."""
    [file, *_] = graphs.save(model.clone(), scratch / "onnx-side.onnx")
    return Running(may_evaluate=True).open(file, model)


def standing_in(checker: Checker, onnx: Path) -> Checker:
    """The verified file tells the referee what the model leaves open, where the model cannot."""
    if not checker.references:
        return checker
    outputs = dict(zip(checker.references[0].results, checker.outputs, strict=True))
    model = GraphModel(onnx, outputs, padding=checker.padding)
    references = [
        each if each.latitude else replace(each, latitude=Latitude(model, each.feed))
        for each in checker.references
    ]
    return replace(checker, references=references)
