"""An ONNX upload needs no exporter, only the spec's names."""

from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir

from modelkiln.export.route import Goal
from modelkiln.export.spelling import spell_out
from modelkiln.sources.onnx_file import OnnxSource


@dataclass
class UploadedOnnx:
    source: OnnxSource
    name: str = "uploaded ONNX"
    notes_true_shapes: bool = False

    def export(self, goal: Goal) -> ir.Model:
        model = self.source.model.clone()
        for value in model.graph.inputs:
            value.name = self.source.names.get(str(value.name), value.name)
        spell_out(model, goal.shapes)
        return model
