"""An ONNX upload needs no exporter, only the spec's names."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from modelkiln.export.route import Goal
from modelkiln.export.spelling import spell_out
from modelkiln.graph.feeds import Feed
from modelkiln.sources.onnx_file import OnnxSource


@dataclass
class UploadedOnnx:
    source: OnnxSource
    name: str = "uploaded ONNX"
    notes_true_shapes: bool = False
    aimed: Sequence[tuple[str, Feed]] = ()

    def export(self, goal: Goal) -> ir.Model:
        model = self.source.model.clone()
        for value in model.graph.inputs:
            value.name = self.source.names.get(str(value.name), value.name)
        spell_out(model, goal.shapes)
        return model
