"""Which TensorRT is installed, and the few ways in which the flavours differ."""

from __future__ import annotations

import importlib
import importlib.util
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal

from modelkiln.contracts.codes import Code
from modelkiln.contracts.refusal import Refusal, gist
from modelkiln.runners.gpu import Gpu
from modelkiln.targets.tensorrt import alias

_INSTALL = (
    'From modelkiln\'s checkout, run: pip install ".[tensorrt]" (modelkiln[tensorrt]; needs an '
    'NVIDIA GPU), or: pip install ".[rtx]" (modelkiln[rtx]; builds without one).'
)
_ONNX_ONLY = 'Set "target": "onnx" if the verified ONNX file is all that you need.'
_OLDEST_CLASSIC = 10


@dataclass(frozen=True)
class Flavour:
    runtime: Literal["tensorrt", "tensorrt-rtx"]
    api: Any

    @property
    def version(self) -> str:
        return str(self.api.__version__)

    @property
    def is_rtx(self) -> bool:
        return self.runtime == "tensorrt-rtx"

    @property
    def title(self) -> str:
        return f"{'TensorRT-RTX' if self.runtime == 'tensorrt-rtx' else 'TensorRT'} {self.version}"

    @property
    def network_flags(self) -> int:
        """Version 10 must be asked to keep the graph's types; the others always do."""
        flag = getattr(self.api.NetworkDefinitionCreationFlag, "STRONGLY_TYPED", None)
        return 0 if flag is None else 1 << int(flag)

    def why_not_on(self, gpu: Gpu | None) -> str | None:
        if gpu is None:
            return "This machine has no NVIDIA GPU."
        # Classic TensorRT builds on the GPU itself, so it has already shown that it supports it.
        if self.runtime == "tensorrt-rtx" and not hasattr(self.api.ComputeCapability, gpu.sm):
            return f"{self.title} does not support this machine's GPU, {gpu.name} ({gpu.sm})."
        return None


@cache
def installed() -> list[Flavour | Exception]:
    """Imports each flavour that is there. That does not touch the GPU."""
    found: list[Flavour | Exception] = []
    for runtime in ("tensorrt", "tensorrt-rtx"):
        module = runtime.replace("-", "_")
        if importlib.util.find_spec(module):
            try:
                found.append(Flavour(runtime, importlib.import_module(module)))
            except Exception as error:
                found.append(error)
            else:
                alias.provide(module)
                break  # their bindings register the same native types, so one process has one
    return found


def imported() -> Flavour | None:
    return next((found for found in installed() if isinstance(found, Flavour)), None)


def choose(gpu: Gpu | None) -> Flavour:
    flavour = next(reversed(installed()), None)
    if flavour is None:
        cause = "Neither TensorRT nor TensorRT-RTX is installed."
    elif isinstance(flavour, Exception):
        cause = f"TensorRT is installed, but importing it fails: {gist(flavour)}"
    elif flavour.runtime == "tensorrt" and int(flavour.version.split(".")[0]) < _OLDEST_CLASSIC:
        cause = f"{flavour.title} is too old; the oldest that is supported is {_OLDEST_CLASSIC}."
    elif flavour.runtime == "tensorrt" and gpu is None:
        cause = (
            f"{flavour.title} builds only on an NVIDIA GPU, and this machine has none. "
            "TensorRT-RTX can take its place once it is uninstalled."
        )
    else:
        return flavour
    raise Refusal(Code.TENSORRT_MISSING, cause, _INSTALL, _ONNX_ONLY)
