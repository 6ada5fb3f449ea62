"""Asks NVIDIA's driver for the first GPU, whichever build of torch is installed."""

from __future__ import annotations

import ctypes
import fcntl
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

log = logging.getLogger(__name__)

_COMPUTE_CAPABILITY = (75, 76)  # CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR and _MINOR


@dataclass(frozen=True)
class Gpu:
    name: str
    major: int
    minor: int

    @property
    def sm(self) -> str:
        return f"SM{self.major}{self.minor}"


def find_gpu(library: str = "libcuda.so.1") -> Gpu | None:
    """Starts CUDA, which does not survive a fork: never call this in the warm parent."""
    try:
        driver = ctypes.CDLL(library)
    except OSError:
        return None
    device, name = ctypes.c_int(), ctypes.create_string_buffer(256)
    if driver.cuInit(0) or driver.cuDeviceGet(ctypes.byref(device), 0):
        return None
    driver.cuDeviceGetName(name, len(name), device)
    major, minor = ctypes.c_int(), ctypes.c_int()
    for value, attribute in zip((major, minor), _COMPUTE_CAPABILITY, strict=True):
        driver.cuDeviceGetAttribute(ctypes.byref(value), attribute, device)
    return Gpu(name.value.decode(errors="replace"), major.value, minor.value)


def make_device_files() -> None:
    """CUDA's first start after a boot runs a setuid program for that, as no confined child can."""
    if Path("/proc/driver/nvidia").exists() and not Path("/dev/nvidia-uvm").exists():
        if (pid := os.fork()) == 0:
            try:
                find_gpu()
            finally:
                os._exit(0)
        os.waitpid(pid, 0)


def driver_version() -> str | None:
    """A Jetson may lack NVML, and then only the driver's CUDA version is known."""
    with suppress(OSError, AttributeError):
        management, text = ctypes.CDLL("libnvidia-ml.so.1"), ctypes.create_string_buffer(96)
        if not (management.nvmlInit_v2() or management.nvmlSystemGetDriverVersion(text, len(text))):
            return text.value.decode(errors="replace")
    with suppress(OSError, AttributeError):
        number = ctypes.c_int()
        if not ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(number)):
            return f"CUDA {number.value // 1000}.{number.value % 1000 // 10}"
    return None


@contextmanager
def holding_the_gpu(lock: Path | None) -> Iterator[None]:
    """Takes the GPU's lock: the builder times kernels, and another job would mislead it."""
    if lock is None or find_gpu() is None:
        yield
        return
    if not lock.exists():
        lock.touch()
    with lock.open() as file:  # a confined child may only read it
        log.info("Waiting for the GPU.")
        fcntl.flock(file, fcntl.LOCK_EX)
        yield
