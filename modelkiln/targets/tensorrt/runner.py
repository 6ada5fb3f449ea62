"""Runs an engine on the GPU, through Polygraphy."""

from __future__ import annotations

import ctypes
import logging
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import ml_dtypes
import numpy as np

from modelkiln.contracts.codes import Code
from modelkiln.contracts.refusal import Refusal, gist
from modelkiln.graph.feeds import Array, Feed
from modelkiln.runners.engines import DYNAMIC, Binding, NotCapturable
from modelkiln.runners.gpu import find_gpu
from modelkiln.targets.tensorrt import cuda_graph, cuda_runtime, engine_layers, messages
from modelkiln.targets.tensorrt.flavour import Flavour
from modelkiln.targets.tensorrt.logger import logger_for
from modelkiln.targets.tensorrt.options import require_dla

log = logging.getLogger(__name__)

_NO_REASON = "the runtime gave no reason"


class Loading(NamedTuple):
    """What an engine does not keep, and must be told as it is loaded."""

    dla_core: int | None = None
    weights: Path | None = None
    """The ONNX file of an engine whose weights were stripped."""
    streams_weights: bool = False


_PLAIN = Loading()


class PolygraphyRunner:
    """Adapts any active Polygraphy runner."""

    def __init__(self, name: str, runner: Any, output_types: Mapping[str, np.dtype[Any]]) -> None:
        self.name, self._runner, self._output_types = name, runner, output_types
        _teach_bfloat16()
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
        self,
        flavour: Flavour,
        file: Path,
        output_types: Mapping[str, np.dtype[Any]],
        loading: Loading = _PLAIN,
    ) -> None:
        gpu, dla_core = find_gpu(), loading.dla_core
        self.name, self.gpu = flavour.title, gpu.name if gpu else "an unknown GPU"
        self._api, self._logger, self._types = flavour.api, logger_for(flavour), output_types
        self._type_name = flavour.type_name
        self._dla_core, self._selection, self._graph = dla_core, ExitStack(), ExitStack()
        with self._explained("load the engine"):
            self._free_before = _free_at_first()
            self._runtime = self._api.Runtime(self._logger)  # it must outlive the engine
            # A version-compatible engine carries its own runtime, and may carry plugins.
            self._runtime.engine_host_code_allowed = True
            if dla_core is not None:  # an engine does not keep the core that it was built for
                require_dla(flavour, dla_core, self._runtime.num_DLA_cores)
                self._runtime.DLA_core = dla_core
            self._engine = self._runtime.deserialize_cuda_engine(file.read_bytes())
            if self._engine is None:
                raise RuntimeError(_NO_REASON)
            if loading.weights:
                self._refit(loading.weights)
            if loading.streams_weights:  # or all of them would go to the GPU
                budget = self._engine.get_weight_streaming_automatic_budget()
                self._engine.weight_streaming_budget_v2 = budget

    def _refit(self, onnx: Path) -> None:
        refitter = self._api.Refitter(self._engine, self._logger)
        parser = self._api.OnnxParserRefitter(refitter, self._logger)
        if not (parser.refit_from_file(str(onnx)) and refitter.refit_cuda_engine()):
            raise RuntimeError(f"its weights could not be refitted from {onnx.name}")

    def close(self) -> None:
        """Frees the GPU's memory, the weights too, even if a traceback still holds this runner."""
        with suppress(Exception):  # after an illegal address, every call of CUDA fails
            self._selection.close()
        self._engine = None

    def select(self, profile: int) -> None:
        from polygraphy.backend.trt import TrtRunner

        self._selection.close()
        with self._explained("make an execution context"):
            runner = TrtRunner(lambda: self._engine, optimization_profile=profile or None)
            self._active, self._profile = self._selection.enter_context(runner), profile
        runner.output_allocator = allocator = _allocator(runner.output_allocator, self._logger)
        self._selection.callback(lambda: [buffer.free() for buffer in allocator.buffers.values()])
        self._selection.callback(self._graph.close)
        self._adapter = PolygraphyRunner(self.name, runner, self._types)

    def run(self, feed: Feed) -> dict[str, Array]:
        self._graph.close()  # it holds addresses, which this run may change
        with self._explained("run the engine"):
            return self._adapter.run(feed)

    def repeater(self, feed: Feed) -> Callable[[], None]:
        self.run(feed)
        context, stream = self._active.context, self._active.stream

        def again() -> None:
            if not context.execute_async_v3(stream.ptr):
                self._fail("run the engine", RuntimeError(_NO_REASON))
            stream.synchronize()

        return again

    def graph_repeater(self, feed: Feed) -> Callable[[], None]:
        # This also does the work that a new shape needs once, which no capture may hold.
        wanted = self._written_by(self.repeater(feed))
        if why := self._why_no_graph():
            raise NotCapturable(why)
        try:
            replay = self._capture()
            if self._written_by(replay) == wanted:
                return replay
            why = "The CUDA graph's replay did not give the engine's own results, bit for bit."
        except NotCapturable as failed:
            why = str(failed)
        except Exception as error:
            why = f"The CUDA graph's replay failed: {gist(error)}"
        self.select(self._profile)  # the context and its stream may keep something of the attempt
        raise NotCapturable(why)

    def _why_no_graph(self) -> str | None:
        context, stream = self._active.context, self._active.stream
        if self._dla_core is not None:
            return "A CUDA graph cannot hold the work of a DLA."
        for name in self._types:
            if DYNAMIC in tuple(context.get_tensor_shape(name)):
                return f"The shape of '{name}' depends on the data."
        # Only TensorRT-RTX can be asked.
        if hasattr(context, "is_stream_capturable") and not context.is_stream_capturable(
            stream.ptr
        ):
            return f"{self.name} says that this engine cannot be captured."
        return None

    def _capture(self) -> Callable[[], None]:
        context, stream = self._active.context, self._active.stream
        enqueue = partial(context.execute_async_v3, stream.ptr)
        return self._graph.enter_context(cuda_graph.captured(enqueue, stream.ptr))

    def _written_by(self, run: Callable[[], None]) -> list[bytes]:
        """Gives the outputs' bytes after a run. What an earlier run left there is overwritten."""
        buffers = self._active.output_allocator.buffers.values()
        for buffer in buffers:
            buffer.copy_from(np.full(buffer.shape, 0xA5, np.uint8), self._active.stream)
        self._active.stream.synchronize()
        run()
        return [buffer.numpy().tobytes() for buffer in buffers]

    def dumps(self) -> dict[str, str]:
        found = {}
        try:
            inspector = self._engine.create_engine_inspector()
            form = self._api.LayerInformationFormat.JSON
            found["engine.json"] = text = str(inspector.get_engine_information(form) or "")
            found["engine.txt"] = engine_layers.summary(text)
        except Exception as error:  # no check depends on it
            log.info("The engine's layers could not be listed: %s", gist(error))
        return found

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
                self._type_name(engine.get_tensor_dtype(name)),
                tuple(engine.get_tensor_shape(name)),
                engine.get_tensor_mode(name) == self._api.TensorIOMode.INPUT,
                engine.is_shape_inference_io(name),
            )
            for name in map(engine.get_tensor_name, range(engine.num_io_tensors))
        ]

    @contextmanager
    def _explained(self, action: str) -> Iterator[None]:
        self._logger.errors.clear()
        try:
            yield
        except Refusal:
            raise
        except Exception as error:
            self._fail(action, error)

    def _fail(self, action: str, error: Exception) -> NoReturn:
        """Raises what TensorRT has logged, to which Polygraphy's errors only point."""
        errors = self._logger.errors
        messages.raise_if_out_of_memory([*errors, str(error)], f"{self.name} cannot {action}")
        if errors:
            raise RuntimeError(" ".join(map(messages.plain, errors))) from error
        raise error


@contextmanager
def engine_runner(
    flavour: Flavour,
    file: Path,
    output_types: Mapping[str, np.dtype[Any]],
    loading: Loading = _PLAIN,
) -> Iterator[GpuRunner]:
    # Polygraphy reads this as it is imported.
    os.environ["POLYGRAPHY_USE_TENSORRT_RTX"] = str(int(flavour.runtime == "tensorrt-rtx"))
    cuda_runtime.expose()
    runner = GpuRunner(flavour, file, output_types, loading)
    try:
        runner.select(0)
        yield runner
    finally:
        runner.close()


@cache
def _teach_bfloat16() -> None:
    """Polygraphy knows that type only for torch's tensors, and the feeds are arrays."""
    from polygraphy.datatype import DataType
    from polygraphy.datatype import numpy as of_numpy

    known = of_numpy._get_mapping() | {np.dtype(ml_dtypes.bfloat16): DataType.BFLOAT16}
    of_numpy._get_mapping = known.copy


def _allocator(polygraphys: Any, logger: Any) -> Any:
    """Makes an output allocator that gives even an empty output memory, and logs its failures."""

    class Allocator(type(polygraphys)):  # type: ignore[misc]
        def reallocate_output(self, name: str, memory: int, size: int, alignment: int) -> Any:
            try:
                return super().reallocate_output(name, memory, max(size, 1), alignment)
            except Exception as error:  # the bindings would only print it
                logger.errors.append(f"The output '{name}' needs {size} bytes: {error}")
                return 0

        def reallocate_output_async(
            self, name: str, memory: int, size: int, alignment: int, stream: int
        ) -> Any:
            return self.reallocate_output(name, memory, size, alignment)

    return Allocator()


def _free_at_first() -> int:
    try:
        return _free_bytes()
    except Exception as error:
        messages.raise_if_out_of_memory([str(error)], "TensorRT cannot load the engine")
        raise Refusal(
            Code.GPU_UNAVAILABLE,
            f"CUDA fails before the engine is loaded: {gist(error)}",
            "An engine that ran before may have broken CUDA for this process. If none did, run "
            "`modelkiln self-test`.",
        ) from error


def _free_bytes() -> int:
    from polygraphy import cuda

    runtime, free, total = cuda.wrapper(), ctypes.c_size_t(), ctypes.c_size_t()
    runtime.check(runtime.handle.cudaMemGetInfo(ctypes.byref(free), ctypes.byref(total)))
    return free.value
