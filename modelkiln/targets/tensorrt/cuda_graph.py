"""Captures what is put on a stream as a CUDA graph, which then runs with one launch."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from ctypes import byref, c_ulonglong, c_void_p

from modelkiln.runners.engines import NotCapturable

_THREAD_LOCAL = 1  # cudaStreamCaptureModeThreadLocal


@contextmanager
def captured(enqueue: Callable[[], bool], stream: int) -> Iterator[Callable[[], None]]:
    """Gives a function that replays `enqueue`'s work and waits for it. Raises NotCapturable.

    The stream is never left capturing.
    """
    from polygraphy import cuda

    runtime = cuda.wrapper()
    cudart, on, graph, executable = runtime.handle, c_void_p(stream), c_void_p(), c_void_p()
    is_enqueued = False
    try:
        if not (status := cudart.cudaStreamBeginCapture(on, _THREAD_LOCAL)):
            try:
                is_enqueued = enqueue()
            finally:
                status = cudart.cudaStreamEndCapture(on, byref(graph))
        if is_enqueued and not status:
            # cudaGraphInstantiate has other arguments in CUDA 11 than in 12.
            status = cudart.cudaGraphInstantiateWithFlags(byref(executable), graph, c_ulonglong(0))
    finally:
        if graph:
            cudart.cudaGraphDestroy(graph)
    if not executable:
        cudart.cudaGetLastError()  # or the next caller would take it for its own
        why = f"with CUDA's error {status}" if status else "in TensorRT"
        raise NotCapturable(
            f"The capture failed {why}, as it does for a loop, a branch, an inner size that "
            "depends on the data, or a plugin that waits for the GPU."
        )

    def replay() -> None:
        runtime.check(cudart.cudaGraphLaunch(executable, on))
        runtime.stream_synchronize(stream)

    try:
        yield replay
    finally:
        cudart.cudaGraphExecDestroy(executable)
