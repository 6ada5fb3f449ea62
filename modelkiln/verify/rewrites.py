"""Decides whether ONNX Runtime may rewrite a graph that it checks."""

from __future__ import annotations

from modelkiln.contracts.report import ModelInfo
from modelkiln.contracts.spec import Spec
from modelkiln.verify.calibration import is_quantized


def uses_rewrites(model: ModelInfo | None, spec: Spec) -> bool:
    """Whether a graph is checked with the runtime's rewrites, as a default session runs it.

    They round quantized and half-precision results otherwise than an upload's reference did.
    """
    if model is None:
        return True
    if model.kind != "onnx":
        return not (spec.precision == "int8" and is_quantized(model.operators))
    return not (is_quantized(model.operators) or model.has_halves)
