"""Stands in for TensorRT's runtime and for CUDA, so that all the code above them runs.

An engine is an ONNX graph and its profiles, which ONNX Runtime runs. The GPU's memory is the
host's. It is as strict as TensorRT about profiles, addresses and where each input lies.
"""

# ruff: noqa: N815

import ctypes
import importlib
import importlib.util
import pickle
from types import SimpleNamespace

import numpy as np
import onnxruntime

real = importlib.import_module(
    "tensorrt_rtx" if importlib.util.find_spec("tensorrt_rtx") else "tensorrt"
)
TOTAL_BYTES = 1 << 30
TYPES = {"float": "float32"}


def engine_bytes(onnx, profiles, size_inputs=(), loads=True):
    """`profiles` give each input's least and greatest shape, or values if it holds sizes."""
    return pickle.dumps((onnx, profiles, set(size_inputs), loads))


class Cuda:
    """The calls of both the runtime library and the driver."""

    def __init__(self):
        self.blocks = {}

    def __getattr__(self, name):
        if not name.startswith(("cudaStream", "cuInit", "cuDevice", "cuCtx")):
            raise AttributeError(name)
        return lambda *arguments: 0

    def allocate(self, pointer, size):
        if size.value:
            block = ctypes.create_string_buffer(size.value)
            pointer._obj.value = ctypes.addressof(block)
            self.blocks[pointer._obj.value] = block
        return 0

    def free(self, pointer):
        if pointer.value:
            del self.blocks[pointer.value]
        return 0

    def copy(self, to, source, size, *_):
        assert not size.value or len({to.value, source.value} & set(self.blocks)) == 1
        ctypes.memmove(to, source, size.value)
        return 0

    def room(self, free, total):
        free._obj.value = TOTAL_BYTES - sum(map(len, self.blocks.values()))
        return 0

    cudaMalloc = cuMemAlloc_v2 = allocate
    cudaFree = cuMemFree_v2 = free
    cudaMemcpy = cudaMemcpyAsync = cuMemcpyHtoD_v2 = cuMemcpyDtoH_v2 = copy
    cudaMemGetInfo = room


CUDA = Cuda()


class Engine:
    def __init__(self, onnx, profiles, size_inputs):
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        self.session = onnxruntime.InferenceSession(onnx, options)
        self.profiles, self.size_inputs = profiles, size_inputs
        self.inputs = {tensor.name: tensor for tensor in self.session.get_inputs()}
        self.outputs = {tensor.name: tensor for tensor in self.session.get_outputs()}
        self.tensors = self.inputs | self.outputs
        self.num_io_tensors = self.num_bindings = len(self.tensors)

    def numpy_type(self, name):
        kind = self.tensors[name].type.removeprefix("tensor(")[:-1]
        return np.dtype(TYPES.get(kind, kind))

    def get_tensor_name(self, index):
        return list(self.tensors)[index]

    def get_tensor_mode(self, name):
        return real.TensorIOMode.INPUT if name in self.inputs else real.TensorIOMode.OUTPUT

    def get_tensor_dtype(self, name):
        return getattr(real, self.numpy_type(name).name)

    def get_tensor_shape(self, name):
        return tuple(size if isinstance(size, int) else -1 for size in self.tensors[name].shape)

    def get_tensor_format(self, name, profile):
        return real.TensorFormat.LINEAR

    def is_shape_inference_io(self, name):
        return name in self.size_inputs

    def get_device_memory_size_for_profile_v2(self, profile):
        return 1000 + profile

    def create_execution_context(self):
        return Context(self)


class OldEngine(Engine):
    """Before 8.5, tensors go by number."""

    get_binding_name = Engine.get_tensor_name

    def get_binding_dtype(self, index):
        return self.get_tensor_dtype(self.get_tensor_name(index))

    def binding_is_input(self, index):
        return index < len(self.inputs)

    def is_shape_binding(self, index):
        return self.get_tensor_name(index) in self.size_inputs

    def create_execution_context(self):
        return OldContext(Context(self))


class Context:
    def __init__(self, engine):
        self.engine, self.active_optimization_profile = engine, 0
        self.shapes, self.addresses, self.allocators = {}, {}, {}

    def set_optimization_profile_async(self, profile, stream):
        self.active_optimization_profile = profile
        return profile < len(self.engine.profiles)

    def holds(self, name, numbers):
        least, most = self.engine.profiles[self.active_optimization_profile][name]
        return all(a <= b <= c for a, b, c in zip(least, numbers, most, strict=True))

    def set_input_shape(self, name, shape):
        self.shapes[name] = tuple(shape)
        return name in self.engine.size_inputs or self.holds(name, shape)

    def get_tensor_shape(self, name):
        return self.shapes.get(name, self.engine.get_tensor_shape(name))

    def set_tensor_address(self, name, address):
        self.addresses[name] = address
        return True

    def get_tensor_address(self, name):
        return self.addresses.get(name, 0)

    def set_output_allocator(self, name, allocator):
        self.allocators[name] = allocator
        return True

    def results(self):
        feed = {}
        for name in self.engine.inputs:
            feed[name] = array = np.empty(self.get_tensor_shape(name), self.engine.numpy_type(name))
            ctypes.memmove(array.ctypes.data, self.addresses[name], array.nbytes)
            is_size = name in self.engine.size_inputs
            assert (self.addresses[name] in CUDA.blocks) != is_size
            if is_size and not self.holds(name, array.ravel()):
                return None
        return dict(zip(self.engine.outputs, self.engine.session.run(None, feed), strict=True))

    def execute_async_v3(self, stream):
        for name, array in (results := self.results() or {}).items():
            allocate = self.allocators[name].reallocate_output_async
            if not (address := allocate(name, 0, array.nbytes, 1, stream)):
                return False
            ctypes.memmove(address, array.ctypes.data, array.nbytes)
            self.allocators[name].notify_shape(name, array.shape)
        return bool(results)


class OldContext:
    def __init__(self, new):
        self.new, self.names = new, list(new.engine.tensors)

    def set_binding_shape(self, index, shape):
        return self.new.set_input_shape(self.names[index], shape)

    def get_binding_shape(self, index):
        engine = self.new.engine
        feed = {n: np.ones(self.new.shapes[n], engine.numpy_type(n)) for n in engine.inputs}
        return engine.session.run([self.names[index]], feed)[0].shape

    def execute_v2(self, addresses):
        self.new.addresses = dict(zip(self.names, addresses, strict=True))
        for name, array in self.new.results().items():
            assert len(CUDA.blocks[self.new.addresses[name]]) >= array.nbytes
            ctypes.memmove(self.new.addresses[name], array.ctypes.data, array.nbytes)
        return True


def api(engine=Engine):
    """The `tensorrt` module."""

    class Runtime:
        def __init__(self, logger):
            self.logger = logger

        def deserialize_cuda_engine(self, data):
            *parts, loads = pickle.loads(data)
            if loads:
                return engine(*parts)
            self.logger.log(real.ILogger.Severity.ERROR, "The engine is for another GPU.")
            return None

    kept = {name: getattr(real, name) for name in dir(real) if not name.startswith("_")}
    own = {"Runtime": Runtime, "init_libnvinfer_plugins": lambda *_: True}
    return SimpleNamespace(**kept | own, __version__=real.__version__)
