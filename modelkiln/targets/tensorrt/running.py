"""Runs an engine on the GPU, through Polygraphy."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from modelkiln.sources.base import Array, Feed
from modelkiln.targets.tensorrt.building import logger_for
from modelkiln.targets.tensorrt.flavour import Flavour


class PolygraphyRunner:
    """Adapts any active Polygraphy runner."""

    def __init__(self, name: str, runner: Any, output_types: Mapping[str, np.dtype[Any]]) -> None:
        self.name, self._runner, self._output_types = name, runner, output_types
        self._inputs = runner.get_input_metadata(use_numpy_dtypes=False)

    def run(self, feed: Feed) -> dict[str, Array]:
        given = {
            name: feed[name].astype(meta.dtype.numpy(), order="C", copy=False)
            for name, meta in self._inputs.items()
        }
        results = self._runner.infer(given)
        # A copy, since Polygraphy reuses its buffers. The type is the ONNX file's.
        return {name: np.array(results[name], dtype) for name, dtype in self._output_types.items()}


@contextmanager
def engine_runner(
    flavour: Flavour, file: Path, output_types: Mapping[str, np.dtype[Any]]
) -> Iterator[PolygraphyRunner]:
    os.environ["POLYGRAPHY_USE_TENSORRT_RTX"] = str(int(flavour.runtime == "tensorrt-rtx"))
    expose_cuda_runtime()
    from polygraphy.backend.trt import TrtRunner  # reads the variable above as it is imported

    logger = logger_for(flavour)
    logger.errors.clear()
    runtime = flavour.api.Runtime(logger)
    engine = runtime.deserialize_cuda_engine(file.read_bytes())
    if engine is None:
        raise RuntimeError(" ".join(logger.errors) or "the runtime gave no reason")
    with TrtRunner(engine) as runner:
        yield PolygraphyRunner(flavour.title, runner, output_types)


def expose_cuda_runtime() -> None:
    """Polygraphy searches LD_LIBRARY_PATH for libcudart, but not where CUDA 13's wheel puts it."""
    wheels = [str(lib) for root in sys.path for lib in Path(root).glob("nvidia/cu[0-9]*/lib")]
    folders = [os.environ.get("LD_LIBRARY_PATH"), *wheels]
    os.environ["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, folders))
