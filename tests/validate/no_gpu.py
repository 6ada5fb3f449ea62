"""Stands in for TensorRT's runtime and for CUDA, so that all the code above them runs.

An engine is an ONNX graph and its profiles, which ONNX Runtime runs. The GPU's memory is the
host's. It is as strict as TensorRT about profiles, addresses and where each input lies, and as
CUDA about what may happen while a stream is captured.
"""

# ruff: noqa: N815

import ctypes
import json
import pickle
from contextlib import suppress
from itertools import count
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import onnxruntime
from onnx import load_from_string

from modelkiln.targets.tensorrt import flavour

real = flavour.imported().api
TOTAL_BYTES = 1 << 30
TYPES = {"float": "float32"}
SIZED_BY_DATA, DECIDED_BY_DATA = {"NonZero", "NonMaxSuppression"}, {"Loop", "If"}
NO_MEMORY, BAD_HANDLE, ILLEGAL_STATE, NOT_IN_CAPTURE, INVALIDATED = 2, 400, 401, 900, 901
ERROR, WARNING = real.ILogger.Severity.ERROR, real.ILogger.Severity.WARNING


def engine_bytes(onnx, profiles, size_inputs=(), loads=True):
    """`profiles` give each input's least and greatest shape, or values if it holds sizes."""
    return pickle.dumps((onnx, profiles, set(size_inputs), loads))


class Cuda:
    """The calls of both the runtime library and the driver."""

    def __init__(self):
        self.blocks, self.free_bytes = {}, TOTAL_BYTES
        """`free_bytes` is what other programs leave."""
        self.handles, self.streams, self.graphs, self.executables = count(1), set(), {}, {}
        self.capturing, self.recorded, self.last_error = None, None, 0
        """While a stream is captured, `recorded` has its work, or None once a rule is broken."""

    def __getattr__(self, name):
        if not name.startswith(("cuInit", "cuDevice", "cuCtxSet")):
            raise AttributeError(name)
        return lambda *arguments: 0

    def fail(self, status):
        self.last_error = status
        return status

    def wait(self, *_):
        """Waiting, allocating and freeing all spoil a capture."""
        if self.capturing is None:
            return 0
        self.recorded = None
        return self.fail(NOT_IN_CAPTURE)

    def enqueue(self, stream, work):
        if stream and stream not in self.streams:
            return self.fail(BAD_HANDLE)
        if self.capturing is None or stream not in (self.capturing, None, 0):
            work()
        elif not stream:  # the default stream waits for every other
            return self.wait()
        elif self.recorded is None:
            return self.fail(INVALIDATED)
        else:
            self.recorded.append(work)
        return 0

    def left(self):
        return self.free_bytes - sum(map(len, self.blocks.values()))

    def allocate(self, pointer, size):
        if status := self.wait():
            return status
        if size.value > self.left():
            return self.fail(NO_MEMORY)
        if size.value:
            block = ctypes.create_string_buffer(size.value)
            pointer._obj.value = ctypes.addressof(block)
            self.blocks[pointer._obj.value] = block
        return 0

    def free(self, pointer):
        if not (status := self.wait()) and pointer.value:
            del self.blocks[pointer.value]
        return status

    def copy(self, to, source, size, _kind=None, stream=None):
        assert not size.value or len({to.value, source.value} & set(self.blocks)) == 1
        return self.enqueue(stream and stream.value, lambda: ctypes.memmove(to, source, size.value))

    def room(self, free, total):
        free._obj.value = self.left()
        return 0 if self.free_bytes else self.fail(NO_MEMORY)  # no context could be made

    def create_stream(self, stream):
        stream._obj.value = next(self.handles)
        self.streams.add(stream._obj.value)
        return 0

    def destroy_stream(self, stream):
        assert stream.value != self.capturing
        self.streams.remove(stream.value)
        return 0

    def begin_capture(self, stream, mode):
        assert mode in (0, 1)  # the relaxed mode has other rules
        if stream.value not in self.streams:
            return self.fail(BAD_HANDLE if stream.value else NOT_IN_CAPTURE)
        if self.capturing is not None:
            return self.fail(ILLEGAL_STATE)
        self.capturing, self.recorded = stream.value, []
        return 0

    def end_capture(self, stream, graph):
        if self.capturing is None or stream.value != self.capturing:
            return self.fail(ILLEGAL_STATE)
        recorded, self.capturing, self.recorded = self.recorded, None, None
        if recorded is None:
            return self.fail(INVALIDATED)
        graph._obj.value = next(self.handles)
        self.graphs[graph._obj.value] = recorded
        return 0

    def instantiate(self, executable, graph, flags):
        assert isinstance(flags, ctypes.c_ulonglong)
        executable._obj.value = next(self.handles)
        self.executables[executable._obj.value] = self.graphs[graph.value]
        return 0

    def launch(self, executable, stream):
        if (recorded := self.executables.get(executable.value)) is None:
            return self.fail(BAD_HANDLE)
        return self.enqueue(stream.value, lambda: [work() for work in recorded])

    def destroy_graph(self, graph):
        del self.graphs[graph.value]
        return 0

    def destroy_executable(self, executable):
        del self.executables[executable.value]
        return 0

    def take_error(self):
        status, self.last_error = self.last_error, 0
        return status

    cudaMalloc = cuMemAlloc_v2 = allocate
    cudaFree = cuMemFree_v2 = free
    cudaMemcpy = cudaMemcpyAsync = cuMemcpyHtoD_v2 = cuMemcpyDtoH_v2 = copy
    cudaMemGetInfo, cudaGetLastError = room, take_error
    cudaStreamCreate, cudaStreamDestroy = create_stream, destroy_stream
    cudaStreamSynchronize = cuCtxSynchronize = wait
    cudaStreamBeginCapture, cudaStreamEndCapture = begin_capture, end_capture
    cudaGraphInstantiateWithFlags, cudaGraphLaunch = instantiate, launch
    cudaGraphDestroy, cudaGraphExecDestroy = destroy_graph, destroy_executable


CUDA = Cuda()


def has_room(size, logger):
    """Tells whether TensorRT's own allocator would get that many bytes, and logs as it does."""
    if size > CUDA.left():
        place = "[defaultAllocator.cpp::allocate::31]"
        logger.log(ERROR, f"{place} Error Code 1: Cuda Runtime (out of memory)")
        logger.log(
            WARNING, f"Requested amount of GPU memory ({size} bytes) could not be allocated."
        )
    return size <= CUDA.left()


class Engine:
    weight_bytes = activation_bytes = 0
    """What must be free to load it, and to make a context. They are not taken."""
    runtime = None

    def __init__(self, onnx, profiles, size_inputs):
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        self.session = onnxruntime.InferenceSession(onnx, options)
        self.profiles, self.size_inputs = profiles, size_inputs
        self.inputs = {tensor.name: tensor for tensor in self.session.get_inputs()}
        self.outputs = {tensor.name: tensor for tensor in self.session.get_outputs()}
        self.tensors = self.inputs | self.outputs
        self.num_io_tensors = self.num_bindings = len(self.tensors)
        self.nodes = (model := load_from_string(onnx)).graph.node
        self.in_bfloat16 = model.doc_string.split()
        """The simulated graph takes and gives these in float32."""
        self.operators = {node.op_type for node in self.nodes}

    def numpy_type(self, name):
        kind = self.tensors[name].type.removeprefix("tensor(")[:-1]
        return np.dtype(ml_dtypes.bfloat16 if name in self.in_bfloat16 else TYPES.get(kind, kind))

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
        return Context(self) if has_room(self.activation_bytes, self.runtime.logger) else None

    def create_engine_inspector(self):
        return Inspector(self.nodes)


class Inspector:
    def __init__(self, nodes):
        self.nodes = nodes

    def get_engine_information(self, form):
        assert form == real.LayerInformationFormat.JSON
        layers = [
            {"Name": n.name, "LayerType": n.op_type, "Metadata": f"[ONNX Layer: {n.name}]"}
            for n in self.nodes
        ]
        return json.dumps({"Layers": layers})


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
        self.ran_with, self.last_results = None, {}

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
        if name in self.last_results and not self.engine.operators & SIZED_BY_DATA:
            return self.last_results[name].shape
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
        feed |= {n: feed[n].astype(np.float32) for n in self.engine.in_bfloat16 if n in feed}
        pairs = zip(self.engine.outputs, self.engine.session.run(None, feed), strict=True)
        return {name: array.astype(self.engine.numpy_type(name)) for name, array in pairs}

    def state(self):
        return self.active_optimization_profile, dict(self.shapes), dict(self.addresses)

    def execute_async_v3(self, stream):
        """The first run at a shape waits for the GPU, and so does any that needs its data."""
        state, waits = self.state(), self.engine.operators & (SIZED_BY_DATA | DECIDED_BY_DATA)
        if (waits or state != self.ran_with) and CUDA.wait():
            return False
        is_captured, places = CUDA.capturing is not None, {}
        if not is_captured:
            self.ran_with, self.last_results = state, self.results() or {}
        for name, array in self.last_results.items():
            with suppress(Exception):  # as the bindings do
                allocate = self.allocators[name].reallocate_output_async
                places[name] = allocate(name, 0, array.nbytes, 1, stream)
            if not places.get(name):
                return False
            self.allocators[name].notify_shape(name, array.shape)

        def work():
            assert self.state() == state  # a graph holds the shapes and addresses of its capture
            for name, array in (self.results() if is_captured else self.last_results).items():
                assert len(CUDA.blocks[places[name]]) >= array.nbytes
                ctypes.memmove(places[name], array.ctypes.data, array.nbytes)

        return not CUDA.enqueue(stream, work) and bool(places)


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


def api(engine=Engine, dla_cores=2):
    """The `tensorrt` module."""

    class Runtime:
        num_DLA_cores, DLA_core = dla_cores, -1

        def __init__(self, logger):
            self.logger = logger

        def deserialize_cuda_engine(self, data):
            *parts, loads = pickle.loads(data)
            if not loads:
                self.logger.log(ERROR, "The engine is for another GPU.")
                return None
            made = engine(*parts)
            made.runtime, made.dla_core = self, self.DLA_core
            return made if has_room(made.weight_bytes, self.logger) else None

    kept = {name: getattr(real, name) for name in dir(real) if not name.startswith("_")}
    own = {"Runtime": Runtime, "init_libnvinfer_plugins": lambda *_: True}
    return SimpleNamespace(**kept | own, __version__=real.__version__)
