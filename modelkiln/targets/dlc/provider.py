"""ONNX Runtime's QNN provider, with the back end for Snapdragon's neural processor (HTP).

On x86 that back end is a simulator. The chip that it simulates is a setting of the whole process:
a session for another chip changes it, and those that were made before no longer run.
"""

from __future__ import annotations

import importlib
import platform
import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import onnxruntime

from modelkiln.contracts.codes import Code
from modelkiln.contracts.complaint import Complaint, GraphRejected
from modelkiln.contracts.refusal import Refusal, gist, lacks_memory

CHIP, _CHIP_NUMBER = "SM8550", "43"
_WITHOUT_FLOAT16 = "30"
"""The SM8350, for which the simulator computes in float32."""
_SPLIT = re.compile("fallback to CPU EP has been explicitly disabled")


@dataclass(frozen=True)
class Provider:
    package: Any

    @classmethod
    def installed(cls) -> Provider:
        """Loads none of Qualcomm's libraries yet."""
        hints = (
            'Install it where the worker runs: pip install "modelkiln[dlc]".',
            'Or set "target": "onnx".',
        )
        if (machine := platform.machine()) != "x86_64":
            cause = f"The target dlc needs an x86_64 machine, and this is {machine}."
            raise Refusal(Code.TARGET_MISSING, cause, "Convert on one.", hints[1])
        try:
            return cls(importlib.import_module("onnxruntime_qnn"))
        except ImportError as error:
            cause = f"The target dlc needs onnxruntime-qnn, which is not installed: {gist(error)}"
            raise Refusal(Code.TARGET_MISSING, cause, *hints) from error

    @property
    def sdk(self) -> str:
        return str(self.package.build_and_package_info.qnn_version)

    def simulate(self, model: Path | bytes) -> onnxruntime.InferenceSession:
        return self._session(model, {})

    def simulate_chip(self, model: Path) -> onnxruntime.InferenceSession:
        """In float16, as every chip computes that takes floats."""
        return self._session(model, {"soc_model": _CHIP_NUMBER})

    def write(self, model: Path, folder: Path) -> None:
        """Leaves a .dlc file for each part of the graph, and its listing as JSON.

        The graph is lowered for the same back end as in `simulate`, so both have the same one.
        """
        serializer = Path(self.package.get_library_path()).with_name("libQnnIr.so")
        options = {
            "dump_qnn_ir_dlc": "1",
            "dump_qnn_ir_dlc_dir": str(folder),
            "qnn_ir_backend_path": str(serializer),
            "dump_json_qnn_graph": "1",
            "json_qnn_graph_dir": str(folder),
        }
        self._session(model, options)

    def _session(self, model: Path | bytes, given: dict[str, str]) -> onnxruntime.InferenceSession:
        options = onnxruntime.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = 4, 1
        # Its fusions would put back the operators that repairs took apart.
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.add_session_config_entry("session.load_model_format", "ONNX")
        options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
        back_end = {
            "backend_path": self.package.get_qnn_htp_path(),
            "soc_model": _WITHOUT_FLOAT16,
            "offload_graph_io_quantization": "0",
        }
        options.add_provider_for_devices(_devices(self.package), back_end | given)
        try:
            # With its fallback, a graph that QNN fails on would silently run on the CPU.
            return onnxruntime.InferenceSession(model, options, enable_fallback=False)
        except Exception as error:
            if lacks_memory(error):
                raise
            # At `build`, it has taken every node, and then could not prepare the graph.
            is_split = _SPLIT.search(str(error))
            raise GraphRejected(Complaint("parse" if is_split else "build", gist(error))) from error


@cache
def _devices(package: Any) -> list[Any]:
    try:
        onnxruntime.register_execution_provider_library(package.EP_NAME, package.get_library_path())
    except Exception as error:
        if "already registered" not in str(error):
            raise _unusable(gist(error)) from error
    if found := [d for d in onnxruntime.get_ep_devices() if d.ep_name == package.EP_NAME]:
        return found
    raise _unusable("it offers no device")


def _unusable(reason: str) -> Refusal:
    return Refusal(
        Code.TARGET_MISSING,
        f"onnxruntime-qnn is installed, and does not load: {reason}",
        'Install it again, with the ONNX Runtime that it needs: pip install "modelkiln[dlc]".',
    )
