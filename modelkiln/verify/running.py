"""Decides how a job's graphs are run to be checked."""

from __future__ import annotations

from modelkiln.contracts.report import ModelInfo
from modelkiln.runners.choice import Running
from modelkiln.verify.calibration import is_quantized


def running_for(model: ModelInfo | None) -> Running:
    """The runtime's rewrites would round a quantized upload otherwise than its reference did."""
    if model is None or model.kind != "onnx":
        return Running(rewrites=True)
    return Running(not is_quantized(model.operators), may_evaluate=model.evaluated)
