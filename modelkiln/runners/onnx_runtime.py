"""The interface of all that runs a converted model, and its runner for ONNX Runtime."""

from __future__ import annotations

import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

import onnxruntime
from numpy.typing import NDArray

from modelkiln.runners.split_session import SplitSession, open_session
from modelkiln.sandbox.threads import SHARE


class Runner(Protocol):
    name: str

    def run(self, feed: Mapping[str, NDArray[Any]]) -> dict[str, NDArray[Any]]: ...


class OnnxRuntimeRunner:
    name = f"ONNX Runtime {onnxruntime.__version__}"

    def __init__(self, path: Path, *, rewrites: bool = True) -> None:
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 3
        options.add_session_config_entry("session.load_model_format", "ONNX")
        # Each trial has other shapes, so pooled memory and spinning threads are only a cost.
        options.enable_cpu_mem_arena = False
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        options.intra_op_num_threads = SHARE.threads
        if not rewrites:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        self._session = open_session(path, options)
        if isinstance(self._session, SplitSession):
            self.name += f", with torch for {', '.join(self._session.in_torch)}"
        self._outputs = [output.name for output in self._session.get_outputs()]

    def run(
        self, feed: Mapping[str, NDArray[Any]], seconds: float | None = None
    ) -> dict[str, NDArray[Any]]:
        """Raises once `seconds` have passed."""
        if seconds is None or isinstance(self._session, SplitSession):
            return dict(zip(self._outputs, self._session.run(None, dict(feed)), strict=True))
        options = onnxruntime.RunOptions()
        (timer := threading.Timer(seconds, setattr, (options, "terminate", True))).start()
        try:
            results = self._session.run(None, dict(feed), options)
        finally:
            timer.cancel()
        return dict(zip(self._outputs, results, strict=True))
