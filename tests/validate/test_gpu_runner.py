"""The runner's memory, DLA core, CUDA graphs and dumps, over the stand-in for the GPU."""

import ctypes
import gc
import json
import weakref
from contextlib import contextmanager

import numpy as np
import pytest

from modelkiln import Spec
from modelkiln.contracts.dimensions import ShapeRange
from modelkiln.contracts.engine_options import EngineOptions
from modelkiln.contracts.refusal import GpuOutOfMemory, Refusal
from modelkiln.contracts.report import Output
from modelkiln.runners.engines import NotCapturable
from modelkiln.runners.gpu import find_gpu
from modelkiln.targets.base import BuildOrder
from modelkiln.targets.tensorrt import engine_layers, flavour
from modelkiln.targets.tensorrt.target import TensorRtTarget
from tests import making
from tests.making import FREE_X
from tests.validate.graphs import FIRST, KEPT, RELU, SCORES, TWO_PROFILES, X10, N, two_layers

X = {"name": "x", "shape": [2, 4]}
FEED = {"x": np.ones((2, 4), np.float32)}
BRANCH = """g (float[2,4] x) => (float[2,4] y) <float zero = {0}> {
    sum = ReduceSum<keepdims=0>(x) is_up = Greater(sum, zero)
    y = If(is_up) <then_branch = a () => (float[2,4] p) { p = Relu(x) },
                   else_branch = b () => (float[2,4] q) { q = Neg(x) }> }"""


@pytest.fixture
def no_gpu(gpu):
    """The stand-in's module. No test may leave a capture, a graph or a stream behind."""
    from tests.validate import no_gpu

    cuda = no_gpu.CUDA
    streams, blocks = set(cuda.streams), set(cuda.blocks)
    yield no_gpu
    assert (cuda.capturing, cuda.graphs, cuda.executables) == (None, {}, {})
    assert (cuda.streams, set(cuda.blocks)) == (streams, blocks)


@pytest.fixture
def load(no_gpu, tmp_path):
    @contextmanager
    def loaded(text=RELU, **options):
        onnx, shapes = (
            making.onnx_file(text, tmp_path / "m.onnx"),
            ShapeRange(Spec(inputs=[X]).inputs),
        )
        outputs, options = [Output(name="y", dtype="float32")], EngineOptions(**options)
        order = BuildOrder(onnx, shapes, outputs, [], False, tmp_path, lambda *_: None, options)
        target = TensorRtTarget()
        with target.runner(target.build(order)) as runner:
            yield runner

    return loaded


def timings(result):
    return [timing for profile in result.report.measurements.profiles for timing in profile.timings]


@pytest.mark.parametrize(
    ("owner", "limit", "size", "says"),
    [
        ("CUDA", "free_bytes", 0, "cannot load the engine"),
        ("Engine", "weight_bytes", 2**40, f"cannot load the engine.*{2**40} bytes"),
        ("Engine", "activation_bytes", 2**40, f"cannot make an execution context.*{2**40} bytes"),
        ("CUDA", "free_bytes", 31, "cannot run the engine"),
        ("CUDA", "free_bytes", 63, "cannot run the engine.*output 'y' needs 32 bytes"),
    ],
)
def test_a_full_gpu_is_named_wherever_it_shows(no_gpu, load, monkeypatch, owner, limit, size, says):
    monkeypatch.setattr(getattr(no_gpu, owner), limit, size)
    with pytest.raises(GpuOutOfMemory, match=says), load() as runner:
        runner.run(FEED)


def test_a_gpu_that_is_full_at_the_largest_shape_is_no_fault_of_the_engine(
    gpu, no_gpu, job, monkeypatch
):
    monkeypatch.setattr(no_gpu.CUDA, "free_bytes", 2 * 7 * 4 * 4)
    failure = job(RELU, FREE_X).report.failure
    assert (failure.code, failure.stage) == ("gpu-out-of-memory", "validate")
    assert (failure.divergence, gpu.builds) == (None, 1)


def test_a_closed_runner_gives_up_the_engines_weights(load):
    with load() as runner:
        engine = weakref.ref(runner._engine)
        runner.graph_repeater(FEED)
    gc.collect(1)
    assert engine() is None


@pytest.mark.parametrize(("core", "told"), [(None, -1), (0, 0), (1, 1)])
def test_the_runtime_is_told_the_dla_core_before_it_loads_the_engine(load, core, told):
    with load(dla_core=core) as runner:
        assert runner._engine.dla_core == told


def test_a_dla_core_that_the_machine_lacks_is_refused(load):
    with pytest.raises(Refusal, match=r"engine\.dla_core.*cores 0 to 1"), load(dla_core=2):
        pass


def test_each_timing_is_of_a_cuda_graph_where_the_shapes_allow(no_gpu, job, monkeypatch):
    launches, launch = [], no_gpu.CUDA.launch
    monkeypatch.setattr(no_gpu.CUDA, "cudaGraphLaunch", lambda *a: launches.append(1) or launch(*a))
    found = timings(job(RELU, FREE_X, engine=TWO_PROFILES)) + timings(job(FIRST, X10, N))
    assert [(timing.cuda_graph, timing.why_no_graph) for timing in found] == [(True, None)] * 7
    assert len(launches) > sum(timing.runs for timing in found)


@pytest.mark.parametrize(
    ("text", "x", "says"),
    [(KEPT, SCORES, "shape of 'y' depends on the data"), (BRANCH, X, "CUDA's error 901")],
)
def test_an_engine_that_waits_for_its_data_is_timed_without_a_graph(no_gpu, job, text, x, says):
    no_gpu.CUDA.take_error()
    found = timings(job(text, x))
    assert {(timing.cuda_graph, says in timing.why_no_graph) for timing in found} == {(False, True)}
    assert no_gpu.CUDA.last_error == 0


def test_a_dla_is_timed_without_a_graph(load):
    with load(dla_core=0) as runner, pytest.raises(NotCapturable, match="DLA"):
        runner.graph_repeater(FEED)


@pytest.mark.parametrize(
    ("captured", "says"),
    [(lambda: False, "in TensorRT"), (lambda: True, "bit for bit"), (lambda: 1 / 0, "by zero")],
)
def test_a_capture_that_fails_or_misses_the_work_is_not_timed(
    no_gpu, load, monkeypatch, captured, says
):
    def execute(context, stream):
        return captured() if no_gpu.CUDA.capturing else sound(context, stream)

    sound = no_gpu.Context.execute_async_v3
    monkeypatch.setattr(no_gpu.Context, "execute_async_v3", execute)
    with load() as runner:
        with pytest.raises(NotCapturable, match=says):
            runner.graph_repeater(FEED)
        assert runner.run(FEED)["y"].all()


@pytest.mark.parametrize(
    "call", ["cudaStreamBeginCapture", "cudaGraphInstantiateWithFlags", "cudaGraphLaunch"]
)
def test_a_graph_that_cuda_refuses_fails_no_job(no_gpu, job, monkeypatch, call):
    monkeypatch.setattr(no_gpu.CUDA, call, lambda *_: no_gpu.NO_MEMORY)
    assert [timing.cuda_graph for timing in timings(job(RELU, X))] == [False]


def test_a_runtime_that_knows_an_engine_cannot_be_captured_is_believed(no_gpu, load, monkeypatch):
    monkeypatch.setattr(no_gpu.Context, "is_stream_capturable", lambda *_: False, raising=False)
    with load() as runner, pytest.raises(NotCapturable, match="says that"):
        runner.graph_repeater(FEED)


@pytest.mark.parametrize("call", ["cudaStreamSynchronize", "cudaMalloc", "cudaFree"])
def test_the_stand_in_spoils_a_capture_as_cuda_does(no_gpu, call):
    cuda, stream, graph = no_gpu.CUDA, ctypes.c_void_p(), ctypes.c_void_p()
    assert cuda.cudaStreamBeginCapture(stream, 1) == 900
    cuda.cudaStreamCreate(ctypes.byref(stream))
    assert [cuda.cudaStreamBeginCapture(stream, 1) for _ in range(2)] == [0, 401]
    assert getattr(cuda, call)(*[stream] * (1 + (call == "cudaMalloc"))) == 900
    assert (cuda.cudaStreamEndCapture(stream, ctypes.byref(graph)), graph.value) == (901, None)
    cuda.cudaStreamDestroy(stream)


def test_scratch_memory_is_asked_for_by_the_older_name_too(no_gpu, load, monkeypatch):
    name = "get_device_memory_size_for_profile"
    monkeypatch.delattr(no_gpu.Engine, f"{name}_v2")
    monkeypatch.setattr(no_gpu.Engine, name, lambda *_: 7, raising=False)
    with load() as runner:
        assert runner.scratch_bytes() == 7


def test_the_inspectors_layers_are_given_with_their_precisions_and_fusions():
    def tensor(name, **precision):
        return {"Name": name, "Location": "Device", "Dimensions": [-1, 8]} | precision

    fused = {
        "Name": "Conv_0 + Relu_1",
        "LayerType": "CaskConvolution",
        "Inputs": [tensor("x", **{"Format/Datatype": "Row major linear FP32"})],
        "Outputs": [tensor("y", Datatype="Half", Format="Linear")],
        "TacticName": "sm80_xmma_fprop",
        "Metadata": "[ONNX Layer: Conv_0]|[ONNX Layer: Relu_1 | Local Function: Block]",
    }
    text = json.dumps({"Layers": [fused, "only a name"]}).replace("]|[", "]\x1e[")
    assert engine_layers.summary(text).splitlines() == [
        "CaskConvolution Conv_0 + Relu_1",
        "    (x: Row major linear FP32[-1, 8]) -> y: Half[-1, 8]",
        "    fuses Conv_0, Relu_1",
        "    tactic sm80_xmma_fprop",
        "only a name",
    ]


def test_an_inspector_that_fails_costs_only_its_dumps(no_gpu, load, monkeypatch):
    with load() as runner:
        assert list(runner.dumps()) == ["engine.json", "engine.txt"]
        monkeypatch.setattr(no_gpu.Engine, "create_engine_inspector", lambda _: None)
        assert runner.dumps() == {}


@pytest.fixture
def bundle(gpu, job, no_gpu, tmp_path):
    """Gives an unpacked device bundle, and an engine for its check.py."""

    def make(**spec):
        folder = job(RELU, X, target="onnx", bundles=["device"], **spec).unpacked("device")
        engine = no_gpu.engine_bytes(
            (folder / "model.onnx").read_bytes(), [{"x": ([2, 4], [2, 4])}]
        )
        (folder / "model.engine").write_bytes(engine)
        return folder

    return make


def test_the_bundles_check_does_not_fail_an_engine_for_a_full_gpu(
    no_gpu, bundle, on_device, monkeypatch
):
    folder = bundle()
    for owner, limit, size in [
        (no_gpu.Engine, "weight_bytes", 2**40),
        (no_gpu.Engine, "activation_bytes", 2**40),
        (no_gpu.CUDA, "free_bytes", 31),
        (no_gpu.CUDA, "free_bytes", 63),
    ]:
        with monkeypatch.context() as patch:
            patch.setattr(no_gpu.CUDA, "blocks", {})
            patch.setattr(owner, limit, size)
            status, said = on_device(folder)
        assert (status, "too little memory free" in said) == (2, True), said


def test_the_bundles_check_runs_on_the_dla_core_of_the_spec(no_gpu, bundle, on_device, monkeypatch):
    class Watched(no_gpu.Engine):
        def create_execution_context(self):
            cores.append(self.dla_core)
            return super().create_execution_context()

    cores = []
    with monkeypatch.context() as patch:
        patch.setattr(no_gpu.CUDA, "blocks", {})
        assert on_device(bundle(precision="fp16", engine={"dla_core": 1}), engine=Watched)[0] == 0
    assert set(cores) == {1}
    status, said = on_device(bundle(precision="fp16", engine={"dla_core": 2}))
    assert (status, "no DLA core 2" in said) == (2, True)


@pytest.mark.gpu
def test_on_a_gpu_a_plain_network_is_timed_as_a_graph_and_its_layers_are_kept(tensorrt, convert):
    found = flavour.installed()[-1]
    if reason := found.why_not_on(find_gpu()):
        pytest.skip(reason)
    result = convert(two_layers(), FREE_X, target="tensorrt", require_validation=True)
    assert {"engine.json", "engine.txt"} <= set(result.report.stage("validate").dumps)
    # TensorRT-RTX may allocate as it runs, which rules a capture out.
    assert found.is_rtx or all(timing.cuda_graph for timing in timings(result))
