"""What the ONNX file computes, for where the model's own results cannot serve."""

from __future__ import annotations

from pathlib import Path

import onnx_ir as ir

from modelkiln import graphs
from modelkiln.precision.simulation import has_halves, simulated
from modelkiln.verify.runners import OnnxRuntimeRunner


def runner_of(model: ir.Model, scratch: Path) -> OnnxRuntimeRunner:
    """It rounds and quantizes exactly where the graph says."""
    model = simulated(model) if has_halves(model) else model.clone()
    return OnnxRuntimeRunner(graphs.save(model, scratch / "onnx-side.onnx")[0], rewrites=False)
