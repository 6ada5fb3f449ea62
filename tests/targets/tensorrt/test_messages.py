"""A failed build is laid at its true cause, whatever else the builder has logged."""

import pytest

from modelkiln import Spec
from modelkiln.contracts.codes import EXAMINED, Code
from modelkiln.contracts.refusal import GpuOutOfMemory, Refusal, as_refusal
from modelkiln.contracts.requests import ConvertRequest
from modelkiln.graph import graphs
from modelkiln.pipeline import loop
from modelkiln.targets.tensorrt import flavour, messages
from modelkiln.targets.tensorrt.flavour import Flavour
from tests import making
from tests.targets.tensorrt import classic_logs as logs

pytestmark = pytest.mark.usefixtures("tensorrt")
PRODUCT = """g (float[N,4] x) => (float[N,1] y) <float[4,1] w = {1, 2, 3, 4}>
    { a = MatMul(x, w) y = Relu(a) }"""


@pytest.fixture
def failing(tmp_path):
    """Gives the report of a job whose builder logs those lines and fails, and its builds."""

    def run(lines, **spec):
        model = making.onnx_file(PRODUCT, tmp_path / "m.onnx")
        spec = Spec.model_validate({"inputs": [making.FREE_X]} | spec)
        request = ConvertRequest(model=model, folder=tmp_path, spec=spec)
        with logs.failing_builder(lines if callable(lines) else lambda _: lines) as configs:
            return loop.convert(request, lambda message: None), configs

    return run


@pytest.fixture
def classic(monkeypatch):
    monkeypatch.setattr(Flavour, "is_rtx", False)


def is_limited(config):
    pool = flavour.installed()[-1].api.MemoryPoolType.WORKSPACE
    return config.get_memory_pool_limit(pool) == 700 * 2**20


@pytest.mark.parametrize(
    ("lines", "spec", "says"),
    [
        (logs.FULL_GPU, {}, "9000000000 bytes"),
        (logs.FULL_GPU, {"precision": "fp16"}, "9000000000 bytes"),
        (logs.FULL_GPU, {"engine": {"tf32": True, "workspace_megabytes": 700}}, "9000000000"),
        (logs.HARMLESS + logs.ONLY_WARNINGS + logs.NO_TACTIC, {}, "600MB Available: 302MB"),
        (logs.HARMLESS + logs.ALLOCATION, {}, "9000000000 bytes"),
        (logs.PAST_THE_LIMIT + logs.NO_WORKSPACE, {}, "size of 9000000000"),
    ],
)
def test_a_full_gpu_ends_the_job_at_once_and_blames_nothing(classic, failing, lines, spec, says):
    report, builds = failing(lines, **spec)
    failure = report.failure
    assert (failure.code, failure.stage, failure.op) == ("gpu-out-of-memory", "build", None)
    assert says in failure.cause
    assert "nvidia-smi" in failure.hints[0]
    assert (len(builds), report.repairs) == (1, [])
    assert [artifact.name for artifact in report.artifacts] == ["model.onnx"]


def test_a_full_gpu_is_neither_cached_nor_examined():
    assert not Code.GPU_OUT_OF_MEMORY.cacheable
    assert Code.GPU_OUT_OF_MEMORY not in EXAMINED


def test_a_gpu_that_fills_while_float32_is_tried_does_not_clear_the_precision(failing):
    said = iter([logs.RANKS, logs.FULL_GPU])
    assert failing(lambda _: next(said), precision="fp16")[0].failure.code == "gpu-out-of-memory"


def test_a_gpu_that_fills_at_an_end_of_the_range_is_not_laid_at_the_range(failing, monkeypatch):
    def lines(config):
        return logs.FULL_GPU if config.builder_optimization_level == 0 else None

    monkeypatch.setattr(graphs, "depends_on_sizes", lambda _: True)
    report, builds = failing(lines, engine={"workspace_megabytes": 700})
    assert report.failure.code == "gpu-out-of-memory"
    assert [*map(is_limited, builds)] == [True, True]  # or the hint's cure would not reach it


def test_a_workspace_that_the_spec_made_too_small_is_the_options_fault(classic, failing):
    lines = logs.PAST_THE_LIMIT + logs.NO_WORKSPACE
    report, _ = failing(
        lambda config: is_limited(config) and lines, engine={"workspace_megabytes": 700}
    )
    assert report.failure.code == "option-unavailable"
    assert "engine.workspace_megabytes" in report.failure.cause


def test_the_hosts_memory_is_not_the_gpus(failing):
    report, builds = failing([f"E {logs.BUILD}Error Code 2: OutOfMemory (std::bad_alloc)"])
    assert (report.failure.code, len(builds)) == ("out-of-memory", 1)


@pytest.mark.parametrize(
    ("lines", "says"),
    [
        (logs.SKIPPED_FOR_MEMORY + logs.HARMLESS + logs.RANKS, "one number of axes"),
        (logs.ONLY_WARNINGS + logs.RANKS, "one number of axes"),
        (logs.SKIPPED_FOR_MEMORY + logs.MYELIN + logs.NO_TACTIC, "graph: [autotuner.cpp"),
        (
            logs.SKIPPED_FOR_MEMORY + logs.NEXT_LAYER + logs.NO_TACTIC,
            "graph: Internal Error (Could",
        ),
        (logs.HARMLESS + logs.NEXT_LAYER + logs.NO_TACTIC, "graph: Internal Error (Could"),
    ],
)
def test_a_tactic_that_the_builder_got_past_is_not_the_cause(classic, failing, lines, says):
    failure = failing(lines, repairs="none")[0].failure
    assert failure.code == "build-failed"
    assert says in failure.cause


def test_myelins_cause_is_kept_whole_with_the_layer_that_it_stopped():
    cause = messages.cause_among(
        [line[2:] for line in logs.HARMLESS + logs.MYELIN + logs.NO_TACTIC]
    )
    words = " ".join(logs.MYELIN[0].partition("due to exception ")[2].split())
    assert cause == f"{words}. That leaves no tactic: Internal Error ({logs.NODE}.)"


def test_a_message_that_holds_a_whole_graph_ends_at_a_word():
    assert messages.plain("Myelin (bad\n" + "tensor_1 " * 1000).endswith(" tensor_1 […]")


def test_a_parsers_complaint_is_its_first_error_alone():
    said = (
        "Invalid Node - Slice_16\n"
        "ITensor::getDimensions: Error Code 4: API Usage Error (Bad. In f at /_src/a.cpp:18)\n"
        "ITensor::getDimensions: Error Code 3: API Usage Error (A consequence.)"
    )
    assert messages.plain(said) == "API Usage Error (Bad.)"


@pytest.mark.parametrize(
    ("said", "is_full"),
    [
        ("CUDA initialization failure with error: 2. Please check your CUDA installation", True),
        ("CUDA initialization failure with error: 222. Please check your CUDA installation", False),
        ("Error Code 1: Myelin (autotuning: CUDA error 2 allocating 64-byte buffer: )", True),
        ("Error Code 1: Myelin (autotuning: CUDA error 3 allocating 0-byte buffer: )", False),
        ("[resizePhysical::145] Error Code 2: OutOfMemory (no further information)", True),
        ("Error Code 2: Internal Error (Assertion engine != nullptr failed. )", False),
        ("Error Code 1: Cuda Runtime (an illegal memory access was encountered)", False),
    ],
)
def test_only_cudas_error_2_is_a_full_gpu(said, is_full):
    try:
        messages.raise_if_out_of_memory([said], "It fails")
    except GpuOutOfMemory:
        assert is_full
    else:
        assert not is_full


def test_errors_of_cuda_that_rtx_gets_past_count_only_if_there_is_no_other():
    def cudas(number):
        return f"Error Code 1: Cuda Runtime (In catchCudaError (cudaError {number}: its text))"

    assert messages.without_cudas([cudas(35), cudas(803), cudas(2), "Its own."]) == ["Its own."]
    assert messages.without_cudas([cudas(100), cudas(2)]) == [cudas(2)]


def test_a_full_gpu_keeps_its_code_through_any_step():
    wrapped = Refusal(Code.RUN_FAILED, "It fails.")
    wrapped.__cause__ = GpuOutOfMemory("Cuda Runtime (out of memory)")
    from_a_plugin = RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB")
    assert {as_refusal(error).code for error in (wrapped, from_a_plugin)} == {"gpu-out-of-memory"}
