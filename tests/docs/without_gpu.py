"""Takes the place of `python`, over the stand-in for TensorRT's runtime and CUDA."""

import ctypes
import runpy
import sys
from pathlib import Path

from polygraphy import cuda

from tests.validate import no_gpu

if __name__ == "__main__":
    load = ctypes.CDLL
    ctypes.CDLL = lambda name, *rest: no_gpu.CUDA if name == "libcuda.so.1" else load(name, *rest)
    cuda.cuda.G_CUDA = object.__new__(cuda.Cuda)
    cuda.cuda.G_CUDA.handle = no_gpu.CUDA
    no_gpu.real.ICudaEngine = no_gpu.Engine
    sys.modules["tensorrt"] = no_gpu.api()
    sys.modules["tensorrt"].__version__ = "10.3.0"
    first, *rest = sys.argv = sys.argv[1:]
    if first == "-m":
        sys.argv = rest
        runpy.run_module(rest[0], run_name="__main__")
    else:
        source = sys.stdin.read() if first == "-" else Path(first).read_text()
        exec(source, {"__name__": "__main__", "__file__": first})
