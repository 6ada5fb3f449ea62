"""The least work that shows that a GPU computes, through the driver alone."""

from __future__ import annotations

import ctypes
import os
from array import array
from collections.abc import Iterator
from contextlib import contextmanager

from modelkiln.runners import driver, gpu
from modelkiln.runners.driver import CudaError

# Every driver since CUDA 10 compiles this, for any GPU that TensorRT 8 or later supports.
PTX = """
.version 6.3
.target sm_50
.address_size 64

// values[i] = values[i] * factor + i
.visible .entry scale(.param .u64 values, .param .u32 factor)
{
    .reg .u32 block, size, thread, i, times, value;
    .reg .u64 start, place;
    mov.u32 block, %ctaid.x;
    mov.u32 size, %ntid.x;
    mov.u32 thread, %tid.x;
    mad.lo.u32 i, block, size, thread;
    ld.param.u64 start, [values];
    ld.param.u32 times, [factor];
    cvta.to.global.u64 start, start;
    mad.wide.u32 place, i, 4, start;
    ld.global.u32 value, [place];
    mad.lo.u32 value, value, times, i;
    st.global.u32 [place], value;
    ret;
}
"""
_BLOCKS, _THREADS, _FACTOR = 64, 128, 3
_COPIED_BYTES = 16 * 1024**2
_BROKEN = "The GPU or its driver is faulty. See the Xid lines of `dmesg`, and do not convert on it."


def start() -> str:
    """Starts CUDA, and gives this thread a context. Each function here says what it found."""
    found, context = gpu.first_gpu(), ctypes.c_void_p()
    driver.call("cuDevicePrimaryCtxRetain", ctypes.byref(context), gpu.first_device())
    driver.call("cuCtxSetCurrent", context)
    return f"{found.name}, compute capability {found.major}.{found.minor}."


def copy() -> str:
    """Writes to the GPU's memory, and reads it back."""
    free, total, data = ctypes.c_size_t(), ctypes.c_size_t(), os.urandom(_COPIED_BYTES)
    driver.call("cuMemGetInfo_v2", ctypes.byref(free), ctypes.byref(total))
    with _on_the_gpu(data) as address:
        if _read(address, len(data)) != data:
            raise CudaError(
                "gpu-unavailable", "What was copied to the GPU came back changed.", _BROKEN
            )
    return f"A copy came back whole. {free.value / 1e9:.1f} of {total.value / 1e9:.1f} GB are free."


def run() -> str:
    """Compiles the kernel, launches it and checks every result."""
    module, function = ctypes.c_void_p(), ctypes.c_void_p()
    driver.call("cuModuleLoadData", ctypes.byref(module), PTX.encode())
    driver.call("cuModuleGetFunction", ctypes.byref(function), module, b"scale")
    values, factor = array("I", range(_BLOCKS * _THREADS, 0, -1)), ctypes.c_uint32(_FACTOR)
    with _on_the_gpu(data := values.tobytes()) as address:
        parameters = (ctypes.c_void_p * 2)(ctypes.addressof(address), ctypes.addressof(factor))
        sizes = (_BLOCKS, 1, 1, _THREADS, 1, 1)
        driver.call("cuLaunchKernel", function, *sizes, 0, None, parameters, None)
        driver.call("cuCtxSynchronize")
        results = array("I", _read(address, len(data)))
    if wrong := sum(results[i] != value * _FACTOR + i for i, value in enumerate(values)):
        cause = f"The kernel got {wrong:,} of {len(values):,} values wrong."
        raise CudaError("gpu-unavailable", cause, _BROKEN)
    return f"It computed {len(values):,} values correctly."


@contextmanager
def _on_the_gpu(data: bytes) -> Iterator[ctypes.c_uint64]:
    address, size = ctypes.c_uint64(), ctypes.c_size_t(len(data))
    driver.call("cuMemAlloc_v2", ctypes.byref(address), size)
    driver.call("cuMemcpyHtoD_v2", address, data, size)
    yield address
    driver.call("cuMemFree_v2", address)  # after an error it would only hide that one


def _read(address: ctypes.c_uint64, size: int) -> bytes:
    buffer = ctypes.create_string_buffer(size)
    driver.call("cuMemcpyDtoH_v2", buffer, address, ctypes.c_size_t(size))
    return buffer.raw
