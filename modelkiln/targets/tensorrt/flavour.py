"""Which TensorRT is installed, and the few ways in which the flavours differ."""

from __future__ import annotations

import importlib
import importlib.util
import re
import sys
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Literal

import numpy as np

from modelkiln.contracts.codes import Code
from modelkiln.contracts.refusal import GpuOutOfMemory, Refusal, gist
from modelkiln.contracts.releases import Release
from modelkiln.runners import driver
from modelkiln.runners.driver import OLDEST_DRIVERS, CudaError
from modelkiln.runners.gpu import Gpu, driver_version, why_no_gpu
from modelkiln.sandbox import stopwatch
from modelkiln.targets.tensorrt import alias, cuda_runtime

_ONNX_ONLY = 'Set "target": "onnx" if the verified ONNX file is all that you need.'
_RTX_INSTEAD = (
    "TensorRT-RTX builds without a GPU, and can take TensorRT's place once that is uninstalled: "
    'pip install ".[rtx]"'
)
_OLDEST_CLASSIC = 10
_OLDEST_GPU, _VOLTA, _LAST_FOR_VOLTA = (7, 5), (7, 0), (10, 4)
_CUDA_FAILED = re.compile(r"CUDA initialization failure with error:? (\d+)", re.IGNORECASE)


@dataclass(frozen=True)
class Flavour:
    runtime: Literal["tensorrt", "tensorrt-rtx"]
    api: Any

    @property
    def version(self) -> str:
        return str(self.api.__version__)

    @property
    def release(self) -> Release:
        return Release(*map(int, self.version.split(".")[:2]))

    @property
    def is_rtx(self) -> bool:
        return self.runtime == "tensorrt-rtx"

    @property
    def title(self) -> str:
        return f"{'TensorRT-RTX' if self.runtime == 'tensorrt-rtx' else 'TensorRT'} {self.version}"

    def type_name(self, dtype: Any) -> str:
        """Gives NumPy's name for one of TensorRT's types, whose own table lacks bfloat16."""
        is_bfloat16 = dtype == getattr(self.api, "bfloat16", None)
        return "bfloat16" if is_bfloat16 else np.dtype(self.api.nptype(dtype)).name

    @property
    def network_flags(self) -> int:
        """Version 10 must be asked to keep the graph's types; the others always do."""
        flag = getattr(self.api.NetworkDefinitionCreationFlag, "STRONGLY_TYPED", None)
        return 0 if flag is None else 1 << int(flag)

    @property
    def cuda(self) -> int | None:
        """The major version of CUDA that its wheels are for. None if it is from no such wheel."""
        module = self.runtime.replace("-", "_")
        if (file := getattr(sys.modules.get(f"{module}_bindings"), "__file__", None)) is None:
            return None
        beside = " ".join(path.name for path in Path(file).parents[1].glob("*.dist-info"))
        majors = set(re.findall(rf"\b{module}_cu(\d+)_bindings-", beside))
        return int(majors.pop()) if len(majors) == 1 else None

    def builder(self, logger: Any) -> Any:
        """Makes a builder, or raises a Refusal with the cause and cure. Classic starts CUDA."""
        logger.errors.clear()
        try:
            with stopwatch.stopped():
                return self.api.Builder(logger)
        except TypeError:  # how the bindings tell of a null pointer
            said = "\n".join(logger.errors)
        if (failed := _CUDA_FAILED.search(said)) is None:
            cause = (
                f"{self.title} cannot create a builder: "
                f"{gist(said) if said else 'it gave no reason'}"
            )
            raise Refusal(Code.TENSORRT_MISSING, cause, _how_to_install(), _ONNX_ONLY, detail=said)
        if int(failed[1]) != driver.INSUFFICIENT_DRIVER:
            error = driver.explained(int(failed[1]), f"making a builder of {self.title}")
        else:  # CUDA's runtime also says this where there is no driver
            error = self._too_new() if driver.is_installed() else why_no_gpu()
        raise _refusal(error, detail=said)

    def why_not_on(self, gpu: Gpu | None) -> str | None:
        """Says why its engines do not run here, with the cure if the fault is the driver's."""
        if error := why_no_gpu() if gpu is None else self.driver_fault():
            return error.cause if error.is_absence else f"{error.cause} {error.hints[0]}"
        assert gpu is not None
        # Classic TensorRT builds on the GPU itself, so it has already shown that it supports it.
        if self.runtime == "tensorrt-rtx" and not hasattr(self.api.ComputeCapability, gpu.sm):
            return f"{self.title} does not support this machine's GPU, {gpu.name} ({gpu.sm})."
        return None

    def driver_fault(self) -> CudaError | None:
        """Compares the driver with the installed packages, which takes none of the GPU's memory."""
        if (has := driver.cuda_version()) is None:
            return None
        if self.cuda and self.cuda > has[0]:
            return self._too_new()
        if cuda_runtime.are_all_too_new():
            return CudaError(
                Code.DRIVER_TOO_OLD,
                f"Engines are run through CUDA's runtime library, and {_the_driver()}, which is "
                "too old for each one that is installed.",
                f"Run: pip install nvidia-cuda-runtime-cu{has[0]}",
            )
        return None

    def _too_new(self) -> CudaError:
        major, has = self.cuda, driver.cuda_version()
        needs = f"CUDA {major}" if major else "a newer CUDA"
        oldest = OLDEST_DRIVERS.get(major or 0, "the one that this TensorRT requires")
        hints = [f"Upgrade NVIDIA's driver to {oldest} or later."]
        if driver.is_jetson():
            hints = [_how_to_install()]
        elif has and has[0] == 12 and major != 12:
            name, extra = self.runtime, "rtx" if self.is_rtx else "tensorrt"
            wheels = f"{name} {name}-cu13 {name}-cu13-libs {name}-cu13-bindings"
            commands = f'pip uninstall -y {wheels} && pip install ".[{extra}-cu12]"'
            hints.insert(0, f"Take the wheels for CUDA 12. In modelkiln's checkout: {commands}")
        cause = f"{self.title} is built for {needs}, and {_the_driver()}."
        return CudaError(Code.DRIVER_TOO_OLD, cause, *hints)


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
    """Gives the installed flavour, or raises a Refusal if it cannot build here."""
    flavour = next(reversed(installed()), None)
    if flavour is None:
        cause = "Neither TensorRT nor TensorRT-RTX is installed."
    elif isinstance(flavour, Exception):
        cause = f"TensorRT is installed, but importing it fails: {gist(flavour)}"
    elif flavour.runtime == "tensorrt" and flavour.release.major < _OLDEST_CLASSIC:
        cause = f"{flavour.title} is too old; the oldest that is supported is {_OLDEST_CLASSIC}."
    else:
        if flavour.runtime == "tensorrt":
            _check_gpu(flavour, gpu)
        return flavour
    raise Refusal(Code.TENSORRT_MISSING, cause, _how_to_install(), _ONNX_ONLY)


def _check_gpu(classic: Flavour, gpu: Gpu | None) -> None:
    if gpu is None:
        error = why_no_gpu()
        cause = f"{classic.title} builds only on an NVIDIA GPU. {error.cause}"
        hints = (*error.hints, _RTX_INSTEAD) if error.is_absence else error.hints
        raise _refusal(CudaError(error.code, cause, *hints))
    capability = (gpu.major, gpu.minor)
    if capability < (_VOLTA if classic.release <= _LAST_FOR_VOLTA else _OLDEST_GPU):
        hints = ("Use a GPU of compute capability 7.5 or later.",)
        if capability >= _VOLTA:
            hints = ("Run scripts/install.sh, which takes TensorRT 10.4 for this GPU.", *hints)
        cause = f"{classic.title} does not support this machine's GPU, {gpu.name} ({gpu.sm})."
        raise Refusal(Code.GPU_UNAVAILABLE, cause, *hints, _ONNX_ONLY)
    if fault := classic.driver_fault():
        raise _refusal(fault)


def _refusal(error: CudaError, detail: str | None = None) -> Refusal:
    if error.code == Code.GPU_OUT_OF_MEMORY:
        return GpuOutOfMemory(error.cause, detail=detail)
    return Refusal(Code(error.code), error.cause, *error.hints, _ONNX_ONLY, detail=detail)


def _the_driver() -> str:
    name, cuda = driver_version(), "CUDA {}.{}".format(*driver.cuda_version() or "??")
    return f"this machine's driver{'' if name == cuda else f', {name},'} is for {cuda}"


def _how_to_install() -> str:
    if driver.is_jetson():
        return (
            "A Jetson uses JetPack's own TensorRT. Uninstall any that came from pip, and run "
            "scripts/install.sh with the Python that JetPack's is for."
        )
    suffix = "-cu12" if (cuda := driver.cuda_version()) and cuda[0] == 12 else ""
    return (
        f'From modelkiln\'s checkout, run: pip install ".[tensorrt{suffix}]" (modelkiln[tensorrt'
        f'{suffix}]; needs an NVIDIA GPU), or: pip install ".[rtx{suffix}]" (modelkiln[rtx{suffix}]'
        "; builds without one)."
    )
