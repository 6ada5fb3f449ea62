"""Runs an engine on the GPU, through Polygraphy."""

from __future__ import annotations

import ctypes
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from modelkiln.graph.feeds import Array, Feed
from modelkiln.runners.engines import Binding
from modelkiln.runners.gpu import find_gpu
from modelkiln.targets.tensorrt.flavour import Flavour
from modelkiln.targets.tensorrt.logger import logger_for


class PolygraphyRunner:
    """Adapts any active Polygraphy runner."""

    def __init__(self, name: str, runner: Any, output_types: Mapping[str, np.dtype[Any]]) -> None:
        self.name, self._runner, self._output_types = name, runner, output_types
        self._inputs = runner.get_input_metadata(use_numpy_dtypes=False)

    def run(self, feed: Feed) -> dict[str, Array]:
        # Kept, since TensorRT reads an input that holds sizes from here at each repeated run.
        self._given = {
            name: feed[name].astype(meta.dtype.numpy(), order="C", copy=False)
            for name, meta in self._inputs.items()
        }
        results = self._runner.infer(self._given)
        # A copy, since Polygraphy reuses its buffers. The type is the ONNX file's.
        return {name: np.array(results[name], dtype) for name, dtype in self._output_types.items()}


class GpuRunner:
    """One engine, with an execution context for the selected profile."""

    def __init__(
        self, flavour: Flavour, file: Path, output_types: Mapping[str, np.dtype[Any]]
    ) -> None:
        gpu = find_gpu()
        self.name, self.gpu = flavour.title, gpu.name if gpu else "an unknown GPU"
        self._api, self._logger, self._types = flavour.api, logger_for(flavour), output_types
        self._free_before, self._context = _free_bytes(), ExitStack()
        self._logger.errors.clear()
        self._runtime = self._api.Runtime(self._logger)  # it must outlive the engine
        # A version-compatible engine carries its own runtime, and may carry plugins.
        self._runtime.engine_host_code_allowed = True
        self._engine = self._runtime.deserialize_cuda_engine(file.read_bytes())
        if self._engine is None:
            raise RuntimeError(" ".join(self._logger.errors) or "the runtime gave no reason")
        self.select(0)

    def close(self) -> None:
        self._context.close()

    def select(self, profile: int) -> None:
        from polygraphy.backend.trt import TrtRunner

        self.close()
        with self._explained():
            runner = TrtRunner(self._engine, optimization_profile=profile or None)
            self._active, self._profile = self._context.enter_context(runner), profile
        runner.output_allocator = allocator = _never_null(runner.output_allocator)
        self._context.callback(lambda: [buffer.free() for buffer in allocator.buffers.values()])
        self._adapter = PolygraphyRunner(self.name, runner, self._types)

    def run(self, feed: Feed) -> dict[str, Array]:
        with self._explained():
            return self._adapter.run(feed)

    def repeater(self, feed: Feed) -> Callable[[], None]:
        self.run(feed)
        context, stream = self._active.context, self._active.stream

        def again() -> None:
            if not context.execute_async_v3(stream.ptr):
                raise RuntimeError(" ".join(self._logger.errors) or "the runtime gave no reason")
            stream.synchronize()

        return again

    def scratch_bytes(self) -> int:
        ask = getattr(self._engine, "get_device_memory_size_for_profile_v2", None)  # from 10.1
        return int((ask or self._engine.get_device_memory_size_for_profile)(self._profile))

    def gpu_bytes(self) -> int:
        return max(0, self._free_before - _free_bytes())

    def bindings(self) -> list[Binding]:
        engine = self._engine
        return [
            Binding(
                name,
                np.dtype(self._api.nptype(engine.get_tensor_dtype(name))).name,
                tuple(engine.get_tensor_shape(name)),
                engine.get_tensor_mode(name) == self._api.TensorIOMode.INPUT,
                engine.is_shape_inference_io(name),
            )
            for name in map(engine.get_tensor_name, range(engine.num_io_tensors))
        ]

    @contextmanager
    def _explained(self) -> Iterator[None]:
        """Polygraphy's errors only point to TensorRT's log."""
        self._logger.errors.clear()
        try:
            yield
        except Exception as error:
            if self._logger.errors:
                raise RuntimeError(" ".join(self._logger.errors)) from error
            raise


@contextmanager
def engine_runner(
    flavour: Flavour, file: Path, output_types: Mapping[str, np.dtype[Any]]
) -> Iterator[GpuRunner]:
    # Polygraphy reads this as it is imported.
    os.environ["POLYGRAPHY_USE_TENSORRT_RTX"] = str(int(flavour.runtime == "tensorrt-rtx"))
    expose_cuda_runtime()
    runner = GpuRunner(flavour, file, output_types)
    try:
        yield runner
    finally:
        runner.close()


def expose_cuda_runtime() -> None:
    """Polygraphy searches LD_LIBRARY_PATH for libcudart, but not where CUDA 13's wheel puts it."""
    wheels = [str(lib) for root in sys.path for lib in Path(root).glob("nvidia/cu[0-9]*/lib")]
    folders = [os.environ.get("LD_LIBRARY_PATH"), *wheels]
    os.environ["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, folders))


def _never_null(allocator: Any) -> Any:
    """Polygraphy's allocator gives an empty output no memory, which is a fault to TensorRT."""

    class Allocator(type(allocator)):  # type: ignore[misc]
        def reallocate_output(self, name: str, memory: int, size: int, *rest: int) -> Any:
            return super().reallocate_output(name, memory, max(size, 1), *rest)

        def reallocate_output_async(self, name: str, memory: int, size: int, *rest: int) -> Any:
            return super().reallocate_output_async(name, memory, max(size, 1), *rest)

    return Allocator()


def _free_bytes() -> int:
    from polygraphy import cuda

    runtime, free, total = cuda.wrapper(), ctypes.c_size_t(), ctypes.c_size_t()
    runtime.check(runtime.handle.cudaMemGetInfo(ctypes.byref(free), ctypes.byref(total)))
    return free.value
