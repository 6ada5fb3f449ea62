"""PyTorch's default exporter, which takes an exported program."""

from __future__ import annotations

import re
from dataclasses import dataclass

import onnx_ir as ir
import torch

from modelkiln.diagnose.codes import Code
from modelkiln.diagnose.refusal import Refusal, gist
from modelkiln.export.route import DEFAULT_OPSET, Goal
from modelkiln.sources.exported import ExportedSource

_NO_FUNCTION = re.compile(r"No ONNX function found for <OpOverload\(op='(\w+)\.(\w+)'")


@dataclass
class DynamoExporter:
    source: ExportedSource
    name: str = "torch.onnx (dynamo)"

    def export(self, goal: Goal) -> ir.Model:
        try:
            program = torch.onnx.export(
                self.source.program,
                dynamo=True,
                opset_version=max(goal.opset or 0, DEFAULT_OPSET),
                optimize=False,
                verbose=False,
            )
        except Exception as error:
            raise _refusal(error) from error
        assert program is not None
        model: ir.Model = program.model
        # The program's constant arguments are among the graph's inputs, unused.
        tensors = self.source.tensor_placeholders()
        names = dict(zip(tensors, (item.name for item in goal.shapes.inputs), strict=True))
        for value in list(model.graph.inputs):
            value.name = names.get(str(value.name), value.name)
        return model


def _refusal(error: BaseException) -> Refusal:
    while error.__cause__ is not None:
        error = error.__cause__
    if missing := _NO_FUNCTION.search(str(error)):
        operator = "::".join(missing.groups())
        return Refusal(
            Code.UNSUPPORTED_OPERATOR,
            f"PyTorch's exporter has no ONNX form for {operator}.",
            "Write that step with other operators, or move it out of the model.",
            op=operator,
            detail=error,
        )
    return Refusal(
        Code.EXPORT_FAILED,
        f"PyTorch's exporter failed: {gist(error)}",
        "A trace of the same model takes another exporter: torch.jit.trace(model, example).",
        detail=error,
    )
