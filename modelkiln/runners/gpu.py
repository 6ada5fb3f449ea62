"""The first GPU, whichever build of torch is installed, and the lock on it."""

from __future__ import annotations

import ctypes
import fcntl
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from modelkiln.runners import driver
from modelkiln.runners.driver import CudaError
from modelkiln.sandbox import stopwatch

log = logging.getLogger(__name__)

_COMPUTE_CAPABILITY = (75, 76)  # CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR and _MINOR
_HELD: set[Path] = set()
"""The locks that this process holds. A fork inherits them."""


@dataclass(frozen=True)
class Gpu:
    name: str
    major: int
    minor: int

    @property
    def sm(self) -> str:
        return f"SM{self.major}{self.minor}"


def first_device() -> ctypes.c_int:
    """Starts CUDA, which does not survive a fork: never call this in the warm parent."""
    device = ctypes.c_int()
    with stopwatch.stopped():
        driver.call("cuInit", 0)
    driver.call("cuDeviceGet", ctypes.byref(device), 0)
    return device


def first_gpu() -> Gpu:
    """Starts CUDA. Raises CudaError."""
    device, name = first_device(), ctypes.create_string_buffer(256)
    driver.call("cuDeviceGetName", name, len(name), device)
    major, minor = ctypes.c_int(), ctypes.c_int()
    for value, attribute in zip((major, minor), _COMPUTE_CAPABILITY, strict=True):
        driver.call("cuDeviceGetAttribute", ctypes.byref(value), attribute, device)
    return Gpu(name.value.decode(errors="replace"), major.value, minor.value)


def find_gpu() -> Gpu | None:
    """Starts CUDA. Where this gives None, `why_no_gpu` has the reason."""
    try:
        return first_gpu()
    except CudaError:
        return None


def why_no_gpu() -> CudaError:
    try:
        first_gpu()
    except CudaError as error:
        return error
    return CudaError("gpu-unavailable", "CUDA did not start at first, and does now.", "Try again.")


def driver_version() -> str | None:
    """NVIDIA's version. A Jetson may lack NVML, and then only the driver's CUDA is known."""
    with suppress(OSError, AttributeError):
        management, text = ctypes.CDLL("libnvidia-ml.so.1"), ctypes.create_string_buffer(96)
        if not (management.nvmlInit_v2() or management.nvmlSystemGetDriverVersion(text, len(text))):
            return text.value.decode(errors="replace")
    return "CUDA {}.{}".format(*cuda) if (cuda := driver.cuda_version()) else None


def make_device_files() -> None:
    """CUDA's first start after a boot runs a setuid program for that, as no confined child can."""
    if Path("/proc/driver/nvidia").exists() and not Path("/dev/nvidia-uvm").exists():
        if (pid := os.fork()) == 0:
            try:
                find_gpu()
            finally:
                os._exit(0)
        os.waitpid(pid, 0)


@contextmanager
def holding_the_gpu(lock: Path | None) -> Iterator[None]:
    """Takes the GPU's lock: the builder times kernels, and another job would mislead it.

    It does not start CUDA, so a process may hold the lock for its forks.
    """
    if lock is None or lock in _HELD or not driver.is_installed():
        yield
        return
    if not lock.exists():
        lock.touch()
    with lock.open() as file:  # a confined child may only read it
        log.info("Waiting for the GPU.")
        with stopwatch.stopped():
            fcntl.flock(file, fcntl.LOCK_EX)
        _HELD.add(lock)
        try:
            yield
        finally:
            _HELD.remove(lock)
