"""NVIDIA's driver library: its versions, and calls whose errors have a cause and a fix.

The self-test carries this module to machines that have only Python 3.10 and its standard library.
"""

from __future__ import annotations

import ctypes
import os
import re
from contextlib import suppress
from pathlib import Path

LIBRARY = "libcuda.so.1"
OLDEST_DRIVERS = {12: "r535", 13: "r580"}
"""What NVIDIA requires for TensorRT's packages of each major version of CUDA."""
OUT_OF_MEMORY, _NOT_INITIALIZED, INSUFFICIENT_DRIVER, _NO_DEVICE = 2, 3, 35, 100

_TOO_OLD, _MISMATCH, _UNAVAILABLE = "driver-too-old", "driver-mismatch", "gpu-unavailable"
_GIVE_IT = "Give a container the GPU with `--gpus all`, and the capabilities compute and utility."
_REBOOT = "Reboot the machine: a driver that is upgraded keeps its old kernel module until then."
_NO_COMPAT = (
    "In a container, take /usr/local/cuda/compat and any other copy of libcuda.so.1 off the "
    "library path, so that the host's own is loaded."
)
_RELOAD = (
    "See `nvidia-smi`, and the Xid lines of `dmesg`. Then reload the module nvidia_uvm, as is "
    "needed after a suspend, or reboot."
)
_NO_JIT = "Install the whole driver, with libnvidia-ptxjitcompiler, and unset CUDA_DISABLE_PTX_JIT."
_NO_MPS = "A confined job cannot reach an MPS server. Give the worker a GPU that MPS does not hold."
# For each CUresult: the failure's code, what it means, and the hints.
_MEANINGS: dict[int, tuple[str, ...]] = {
    OUT_OF_MEMORY: (
        "gpu-out-of-memory",
        "The GPU has too little free memory for CUDA to start work",
        "See in `nvidia-smi` what holds the memory, and stop it or use another GPU.",
    ),
    _NOT_INITIALIZED: (
        _UNAVAILABLE,
        "The driver did not initialize",
        "CUDA does not survive a fork, so no plugin may start it as it is loaded.",
        _RELOAD,
    ),
    34: (
        _UNAVAILABLE,
        f"The {LIBRARY} that was loaded is the CUDA toolkit's stub, and not the driver",
        "Take the toolkit's `stubs` folder off LD_LIBRARY_PATH.",
    ),
    46: (
        _UNAVAILABLE,
        "The GPU is held by another process, or its compute mode forbids its use",
        "Stop that process, or let processes share the GPU: nvidia-smi --compute-mode=DEFAULT",
    ),
    _NO_DEVICE: (
        _UNAVAILABLE,
        "NVIDIA's driver is installed, and finds no GPU",
        "Check that `nvidia-smi` lists one, and that this user may open /dev/nvidia*.",
        _GIVE_IT,
    ),
    101: (
        _UNAVAILABLE,
        "The driver does not have the GPU that was asked for",
        "Check CUDA_VISIBLE_DEVICES against `nvidia-smi -L`.",
    ),
    102: (_UNAVAILABLE, "The virtual GPU has no licence", "Check its licence in `nvidia-smi -q`."),
    214: (
        _UNAVAILABLE,
        "The GPU's memory has an error that it cannot correct",
        "Reset the GPU or reboot, and see `nvidia-smi -q -d ECC`.",
    ),
    221: (_UNAVAILABLE, "The driver's compiler of PTX is missing", _NO_JIT),
    223: (_UNAVAILABLE, "The driver's compiler of PTX is switched off", _NO_JIT),
    304: (
        _UNAVAILABLE,
        "The system refused a call that CUDA needs",
        "Run `modelkiln self-test`, which tells whether the machine refuses it or the confinement.",
    ),
    802: (
        _UNAVAILABLE,
        "The machine's GPUs are not ready",
        "A machine with NVSwitch needs the service nvidia-fabricmanager, in the driver's version.",
    ),
    803: (_MISMATCH, "The driver's library does not match its kernel module", _REBOOT, _NO_COMPAT),
    804: (
        _MISMATCH,
        "The driver's library is newer than its kernel module, which this GPU does not allow",
        _REBOOT,
        _NO_COMPAT,
    ),
    **dict.fromkeys(range(805, 810), (_UNAVAILABLE, "CUDA's MPS server is in the way", _NO_MPS)),
}
_OTHERWISE = (_UNAVAILABLE, "NVIDIA's driver failed", _RELOAD)


class CudaError(Exception):
    """CUDA does not work here. `code` is the value of a `Code`."""

    def __init__(self, code: str, cause: str, *hints: str, is_absence: bool = False) -> None:
        """`is_absence` is for a process that was given no GPU, which may be as intended."""
        super().__init__(cause)
        self.code, self.cause, self.hints, self.is_absence = code, cause, hints, is_absence


def is_installed() -> bool:
    """Loads the library, which does not start CUDA."""
    try:
        _library()
    except CudaError:
        return False
    return True


def has_started() -> bool:
    """Whether anything has started CUDA in this process, whose forks then cannot use it."""
    count = ctypes.c_int()
    return is_installed() and _library().cuDeviceGetCount(ctypes.byref(count)) != _NOT_INITIALIZED


def call(function: str, *arguments: object) -> None:
    """Calls the driver. Raises CudaError."""
    if (found := getattr(_library(), function, None)) is None:
        raise CudaError(_TOO_OLD, f"NVIDIA's driver has no {function}.", "Upgrade the driver.")
    if result := found(*arguments):
        raise explained(result, function)


def explained(result: int, function: str) -> CudaError:
    """Gives the cause and fix of an error. CUDA's runtime numbers these as the driver does."""
    code, meaning, *hints = _MEANINGS.get(result, _OTHERWISE)
    name = ctypes.c_char_p()
    with suppress(CudaError, AttributeError):
        _library().cuGetErrorName(result, ctypes.byref(name))
    error = f"{name.value.decode()} ({result})" if name.value else f"error {result}"
    cause = f"{meaning}: {function} gives {error}."
    if code == _MISMATCH:
        cause += _two_versions()
    if result == _NO_DEVICE and (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        hints.insert(0, f"CUDA_VISIBLE_DEVICES is '{visible}'. Unset it, or name a GPU in it.")
    return CudaError(code, cause, *hints, is_absence=result == _NO_DEVICE)


def cuda_version() -> tuple[int, int] | None:
    """The newest CUDA that the driver's library runs. Asking does not start CUDA."""
    number = ctypes.c_int()
    with suppress(CudaError):
        call("cuDriverGetVersion", ctypes.byref(number))
    return (number.value // 1000, number.value % 1000 // 10) if number.value else None


def is_jetson() -> bool:
    return Path("/etc/nv_tegra_release").exists()


def _library() -> ctypes.CDLL:
    try:
        return ctypes.CDLL(LIBRARY)
    except OSError as error:
        if _has_a_card() or "No such file" not in str(error):
            cause = f"NVIDIA's driver library does not load: {error}."
        else:
            cause = "This machine has no NVIDIA GPU."
        hint = "If there is a GPU, install NVIDIA's driver, and check that `nvidia-smi` lists it."
        raise CudaError(_UNAVAILABLE, cause, hint, _GIVE_IT, is_absence=True) from None


def _has_a_card() -> bool:
    vendors = Path("/sys/bus/pci/devices").glob("*/vendor")
    return is_jetson() or any(_text(vendor).strip() == "0x10de" for vendor in vendors)


def _two_versions() -> str:
    library = re.search(r"/\S*/libcuda\.so\.[\d.]+", _text(Path("/proc/self/maps")))
    module = _text(Path("/sys/module/nvidia/version")).strip()
    said = f" The library is {library[0]}." if library else ""
    return said + (f" The kernel module is {module}." if module else "")


def _text(file: Path) -> str:
    try:
        return file.read_text(errors="replace")
    except OSError:
        return ""
