"""Runs a graph in ONNX's own evaluator, which has every standard operator and type, and is slow."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx.reference import ReferenceEvaluator

from modelkiln.graph.feeds import Array, Feed


class Evaluator:
    name = f"the reference evaluator of ONNX {onnx.__version__}"

    def __init__(self, model: ir.Model) -> None:
        """Raises for an operator that is not standard."""
        ir.external_data.load_to_model(model)
        self._evaluator = ReferenceEvaluator(ir.to_proto(model))
        self._outputs = {str(value.name): value.dtype for value in model.graph.outputs}

    def run(self, feed: Feed, seconds: float | None = None) -> dict[str, Array]:
        """It cannot be stopped, so only the job's own time limit holds."""
        with np.errstate(all="ignore"):
            results: Any = self._evaluator.run(list(self._outputs), dict(feed))
        pairs = zip(self._outputs.items(), results, strict=True)
        # Some of its operators give a number, or a wider type than their definition does.
        return {
            name: np.array(array, dtype.numpy() if dtype else None)
            for (name, dtype), array in pairs
        }
