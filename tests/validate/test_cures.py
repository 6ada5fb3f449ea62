"""Wrong engines go back into the loop. The stand-in's builder has the faults of miscompiling.py."""

import json
import weakref
from dataclasses import replace

import numpy as np
import onnx
import pytest
import torch
from torch import nn

from modelkiln.contracts.codes import Code
from modelkiln.contracts.limits import Limits
from modelkiln.contracts.recipe import Cure
from modelkiln.contracts.refusal import GpuOutOfMemory, Refusal
from modelkiln.contracts.requests import ValidateRequest
from modelkiln.diagnose import wrong_engine
from modelkiln.pipeline import cure_search, early_build, revalidation
from modelkiln.render import markdown, terminal
from modelkiln.runners.gpu import find_gpu
from modelkiln.sandbox.salvage import salvaged
from modelkiln.sandbox.supervision import CutShort
from modelkiln.sandbox.threads import Share
from modelkiln.targets.base import TargetRefusal
from modelkiln.targets.tensorrt import flavour, runner
from modelkiln.targets.tensorrt.target import TensorRtTarget
from modelkiln.validate import stored, timings
from tests.making import FREE_X
from tests.validate.graphs import SAMPLES
from tests.validate.miscompiling import FromLevel, InFusion, InHalves, InInt8, SumsInFp16

X = {"name": "x", "shape": [2, 4], "low": -1, "high": 1}
FUSED = InFusion("Tanh", after="Mul")


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.rand(4) + 1)

    def forward(self, x):
        x = x.sin() * self.scale
        x = x.tanh()
        return x.exp()


def repairs_of(result):
    """Each repair's code and line, of a job whose engine was validated."""
    assert (result.report.failure, result.report.engine.executed) == (None, True)
    return [(r.code, (r.location.source or r.op or "").strip()) for r in result.report.repairs]


def operators(folder):
    return [node.op_type for node in onnx.load(folder / "model.onnx").graph.node]


def rebuilt(result):
    """What `modelkiln validate --rebuild` reports."""
    (work := result.folder / "again").mkdir()
    request = ValidateRequest(folder=work, downloaded=result.folder, rebuild=True)
    return revalidation.validate(request, lambda _: None)


def test_a_fault_in_one_fusion_is_cured_by_a_barrier_that_travels_in_the_graph(gpu, job):
    gpu.planted = [FUSED]
    result = job(Net(), FREE_X, bundles=["device", "triton"])
    report = result.report
    assert repairs_of(result) == [("fusion-barrier", "x = x.tanh()")]
    [repair] = report.repairs
    assert (repair.op, repair.changes_interface, repair.nodes) == ("aten::tanh", False, 9)
    usual = report.measurements.profiles[0].timings[1]
    assert (repair.latency.shapes, repair.latency.with_ms) == (usual.shapes, usual.p50_ms)
    assert repair.latency.without_ms > 0
    assert [bool(attempt.lost) for attempt in report.attempts] == [True, False]
    assert [check.stage for check in report.checks] == ["verify", "validate"]
    assert {stage.status for stage in report.stages} == {"succeeded"}
    for text in (terminal.render(report), markdown.render(report)):
        assert "x = x.tanh()" in text
        assert " ms without." in text
    graph = onnx.load(result.folder / "model.onnx").graph
    assert (len(graph.input), len(graph.output)) == (1, 1)
    assert operators(result.folder).count("CumSum") == 1
    assert operators(result.unpacked("device")) == operators(result.folder)
    plan = result.unpacked("triton") / "models/model/1/model.plan"
    assert plan.read_bytes() == (result.folder / "model.engine").read_bytes()
    assert [*result.folder.rglob("model.engine")] == [result.folder / "model.engine"]
    size = json.loads(result.dumps["origins.jsonl"].split("\n")[0])["model_bytes"]
    assert size == report.artifacts[0].bytes
    dumps = [m for m in result.messages if m.type == "dump" and m.name == "origins.jsonl"]
    assert {dump.stage for dump in dumps} == {"verify"}
    assert rebuilt(result).engine.executed


class Wide(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Parameter(torch.rand(4, 2048))
        self.down = nn.Parameter(torch.full((2048, 4), 1 / 1500))

    def forward(self, x):
        x = (x @ self.up).sigmoid()
        return (x @ self.down).exp()


def test_a_kernel_that_accumulates_in_fp16_gets_float32_and_so_does_the_next_checkpoint(gpu, job):
    gpu.planted = [SumsInFp16()]
    result = job(Wide(), X, precision="fp16")
    assert repairs_of(result) == [("float32-layer", "return (x @ self.down).exp()")]
    assert [(each.op, each.kept) for each in result.report.lowering.layers if each.kept] == [
        (result.report.repairs[0].op, "engine")
    ]
    assert rebuilt(result).engine.executed
    gpu.builds = 0
    again = job(Wide(), X, precision="fp16", terms={"recipes": [result.report.recipe]})
    assert (repairs_of(again), gpu.builds) == (repairs_of(result), 1)
    assert again.report.repairs[0].latency is None
    assert again.report.recipe == result.report.recipe


def test_a_fault_that_only_a_lower_level_cures_gets_the_highest_that_does(gpu, job, monkeypatch):
    gpu.planted = [FromLevel("Tanh", level=2)]
    result = job(Net(), X, bundles=["device"])
    assert repairs_of(result) == [("optimization-level", "x = x.tanh()")]
    assert "CumSum" not in operators(result.folder)
    assert result.report.attempts[-1].cures == ["optimization level 1"]
    assert all(attempt.lost for attempt in result.report.attempts[:-1])
    assert "--builderOptimizationLevel=1" in (result.unpacked("device") / "build.sh").read_text()
    assert stored.load(result.folder / "checks.npz")[0].options.optimization_level == 1
    assert rebuilt(result).engine.executed
    gpu.builds = 0
    # With cores to spare, a recipe starts an early build. That would be at the default level.
    monkeypatch.setattr(early_build, "SHARE", Share(cores=2, jobs=1))
    monkeypatch.setattr(early_build.driver, "has_started", lambda: False)
    monkeypatch.setattr(early_build.os, "fork", lambda: pytest.fail("It began an early build."))
    again = job(Net(), X, bundles=["device"], terms={"recipes": [result.report.recipe]})
    assert (repairs_of(again), gpu.builds) == (repairs_of(result), 1)


def test_a_level_that_the_spec_sets_is_not_overridden(gpu, job):
    gpu.planted = [FromLevel("Tanh")]
    failure = job(Net(), X, engine={"optimization_level": 4}).report.failure
    assert "no lower level was tried" in " ".join(failure.hints)


def test_a_fault_that_nothing_cures_fails_with_its_layer_and_what_was_tried(gpu, job):
    gpu.planted, gpu.faults = [InFusion("Mul", after="Sin")], {"Exp": "Sigmoid"}
    result = job(Net(), X)
    report, failure = result.report, result.report.failure
    assert (failure.code, failure.stage, failure.op) == ("value-mismatch", "validate", "aten::exp")
    assert failure.location.source.strip() == "return x.exp()"  # and not the one that was cured
    assert "fusion barrier before" in failure.hints[1]
    assert "optimization level 0" in failure.hints[1]
    assert all(attempt.lost for attempt in report.attempts)
    assert [item.name for item in report.artifacts] == ["model.onnx", failure.reproducer]
    assert (report.repairs, report.engine, report.measurements) == ([], None, None)
    assert [check.stage for check in report.checks] == ["verify"]
    assert "CumSum" not in operators(result.folder)
    assert not [*result.folder.rglob("model.engine")]
    assert [m.round for m in result.messages if m.type == "dump" and m.name == "engine.txt"] == [1]


def test_what_is_no_engine_gets_its_layer_named_and_no_cure(gpu, job, monkeypatch):
    stand_in, gpu.planted = TensorRtTarget.build, [FUSED]
    monkeypatch.setattr(TensorRtTarget, "build", lambda *a: replace(stand_in(*a), engine=None))
    report = job(Net(), X).report
    assert (report.failure.op, len(report.attempts), report.reproducer) == ("aten::tanh", 1, None)


def test_a_gpu_that_is_full_in_the_search_for_the_layer_is_named(gpu, job, monkeypatch):
    def engine(order):
        if gpu.builds:
            raise GpuOutOfMemory("The builder found no memory.")
        return sound(order)

    sound, gpu.planted = gpu.engine, [FUSED]
    monkeypatch.setattr(gpu, "engine", engine)
    failure = job(Net(), X).report.failure
    assert (failure.code, "other values" in failure.cause) == ("gpu-out-of-memory", True)


def test_with_no_repairs_allowed_none_is_tried(gpu, job):
    gpu.planted = [FUSED]
    report = job(Net(), X, repairs="none").report
    assert (report.failure.op, len(report.attempts)) == ("aten::tanh", 1)
    assert '"repairs": "none"' in report.failure.hints[1]


def test_a_fault_before_the_layer_that_shows_it_gets_one_barrier_where_it_lies(gpu, job):
    gpu.planted = [InFusion("Mul", after="Sin", hidden_by_output=True)]
    result = job(Net(), X)
    assert repairs_of(result) == [("fusion-barrier", "x = x.sin() * self.scale")]
    assert "Tanh" in result.report.recipe.cures[0].seen_at
    assert operators(result.folder).count("CumSum") == 1
    assert [attempt.lost for attempt in result.report.attempts].count(None) == 1


def test_two_faults_get_a_cure_each(gpu, job):
    gpu.planted = [FUSED, FromLevel("Exp")]
    result = job(Net(), X)
    assert repairs_of(result) == [
        ("fusion-barrier", "x = x.tanh()"),
        ("optimization-level", "return x.exp()"),
    ]
    assert all(repair.latency for repair in result.report.repairs)


def test_a_fault_at_no_layer_that_can_be_named_is_cured_too(gpu, job):
    class OfTheWholeGraph(InFusion):
        def finds(self, model, options):
            is_cut = model.graph.outputs[0].producer().op_type == "Cast"
            return [] if is_cut else super().finds(model, options)

    gpu.planted = [OfTheWholeGraph("Tanh", after="Mul")]
    result = job(Net(), X)
    assert repairs_of(result) == [("fusion-barrier", "x = x.tanh()")]
    assert result.report.recipe.cures[0].seen_at is None


def test_error_that_adds_up_over_many_layers_is_cured_with_some_left_in_fp16(gpu, job):
    steps = " ".join(f"v{n + 1} = Neg(v{n})" for n in range(12))
    gpu.planted = [InHalves("Neg", 1.004)]
    result = job(f"g (float[2,4] v0) => (float[2,4] v12) {{ {steps} }}", precision="fp16")
    assert set(repairs_of(result)) == {("float32-layer", "Neg")}
    lowering = result.report.lowering
    assert 6 < lowering.kept_layers == sum(r.count for r in result.report.repairs) < 12
    assert any("of the tolerance" in (attempt.lost or "") for attempt in result.report.attempts)
    assert max(trial.tolerance_used for trial in result.validated[0].trials) < 0.85


class Products(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Parameter(torch.randn(4, 32) / 2), nn.Parameter(torch.randn(32, 8))

    def forward(self, x):
        x = (x @ self.up).tanh()
        return x @ self.down


@pytest.mark.parametrize(
    ("precision", "fault", "line"),
    [
        ("int8", InInt8("MatMul", width=32), "return x @ self.down"),
        pytest.param("bf16", InHalves("Tanh"), "x = (x @ self.up).tanh()", marks=pytest.mark.long),
    ],
)
def test_the_other_precisions_keep_a_layer_too(gpu, job, precision, fault, line):
    torch.manual_seed(0)
    gpu.planted = [fault]
    result = job(Products(), FREE_X, precision=precision, samples=SAMPLES)
    assert repairs_of(result) == [("float32-layer", line)]
    assert result.report.lowering.kept_layers == 1


def test_a_padded_graph_keeps_its_repairs_and_its_counts(gpu, job, monkeypatch):
    def build(self, order):
        if complaints := self.complaints(order.onnx):
            raise TargetRefusal(Refusal(Code.DATA_DEPENDENT_SHAPE, "It refuses."), complaints)
        return stand_in(self, order)

    stand_in = TensorRtTarget.build
    monkeypatch.setattr(TensorRtTarget, "build", build)
    text = """g (float[6] x) => (float[K] y) <float least = {0.0}>
        { product = Mul(x, x) squashed = Tanh(product) mask = Greater(x, least) at = NonZero(mask)
          flat = Constant<value_ints=[-1]>() places = Reshape(at, flat)
          y = Gather(squashed, places) }"""
    gpu.planted = [FUSED]
    result = job(text, repairs="all")
    *padding, cure = repairs_of(result)
    assert (bool(padding), cure) == (True, ("fusion-barrier", "Tanh"))
    assert result.report.outputs[0].count


def test_a_wrong_engine_that_cannot_be_timed_leaves_the_cost_unknown(gpu, job, monkeypatch):
    def fails_once(*arguments):
        monkeypatch.setattr(timings, "measure", sound)
        raise Refusal(Code.RUN_FAILED, "It failed when it was run again.")

    sound, gpu.planted = timings.measure, [FUSED]
    monkeypatch.setattr(timings, "measure", fails_once)
    report = job(Net(), X).report
    assert report.repairs[0].latency is None
    assert "latency is not known" in terminal.render(report)


def test_no_engine_is_begun_that_the_job_has_no_time_for(gpu, job, monkeypatch):
    clock = cure_search.monotonic
    for module in (cure_search, wrong_engine):
        monkeypatch.setattr(module, "monotonic", lambda: clock() + 500 * gpu.builds)
    gpu.planted = [FUSED]
    report = job(Net(), X, terms={"limits": Limits(seconds=3600)}).report
    assert (report.failure.op, len(report.attempts)) == ("aten::tanh", 1)
    assert "no time for more" in report.failure.hints[1]
    assert (report.failure.reproducer, report.reproducer.exhaustive) == ("reproducer.zip", False)


def test_the_search_ends_at_its_bound(gpu, job, monkeypatch):
    monkeypatch.setattr(cure_search, "MOST_ENGINES", 1)
    gpu.planted = [InFusion("Mul", after="Sin"), InFusion("Exp", after="Tanh")]
    report = job(Net(), X).report
    assert (len(report.attempts), report.failure.op) == (2, "aten::exp")
    assert "its limit of 1 engines" in report.failure.hints[1]


def test_a_job_that_is_killed_at_any_point_of_the_search_reports_the_disagreement(gpu, job):
    gpu.planted = [InFusion("Mul", after="Sin", hidden_by_output=True)]
    messages = job(Net(), X).messages
    drafts = [message.report for message in messages if message.type == "draft"]
    wrong = [index for index, draft in enumerate(drafts) if draft.failure]
    assert len(wrong) == wrong[-1] - wrong[0] + 1 > 10
    killed = Refusal(Code.TIMED_OUT, "The job passed its time limit.")
    for draft in drafts[wrong[0] : wrong[-1] + 1]:
        report = salvaged(CutShort(draft, "build", 2, 1, killed), lambda _: None)
        assert (report.failure.code, report.engine, report.repairs) == ("value-mismatch", None, [])
        assert report.artifacts == drafts[wrong[0]].artifacts
    lost = CutShort(drafts[wrong[0]], "build", 2, 1, Refusal(Code.WORKER_LOST, "It was killed."))
    assert salvaged(lost, lambda _: None).failure.code == "worker-lost"  # and so is queued again


@pytest.mark.parametrize("repairs", ["safe", "none"])
def test_an_engine_that_breaks_cuda_ends_the_search_with_its_own_failure(
    gpu, job, monkeypatch, repairs
):
    from tests.validate import no_gpu

    execute = no_gpu.Context.execute_async_v3

    def illegal_address(context, stream):
        ran = execute(context, stream)
        for name in ("Free", "Malloc", "Memcpy", "MemcpyAsync", "StreamSynchronize", "MemGetInfo"):
            monkeypatch.setattr(no_gpu.CUDA, f"cuda{name}", lambda *_: 700)
        return ran

    monkeypatch.setattr(no_gpu.Context, "execute_async_v3", illegal_address)
    failure = job(Net(), X, repairs=repairs).report.failure
    assert (failure.code, "700" in failure.cause) == ("run-failed", True)
    assert not any("These were tried" in hint for hint in failure.hints)
    assert any("CUDA" in hint for hint in failure.hints) == (repairs == "safe")


def test_a_gpu_with_no_memory_left_starts_no_cure(gpu, job, monkeypatch):
    def run(self, feed):
        raise RuntimeError("CUDA failure: out of memory")

    monkeypatch.setattr(runner.GpuRunner, "run", run)
    report = job(Net(), X).report
    assert (report.failure.code, gpu.builds) == ("gpu-out-of-memory", 1)


@pytest.mark.long
def test_a_gpu_that_fills_up_ends_the_search_with_the_best_engine_so_far(gpu, job, monkeypatch):
    def engine(order):
        if operators(order.onnx.parent).count("CumSum") > 1:
            seen.append(order)
        if len(seen) > room:
            raise GpuOutOfMemory("The builder found no memory.")
        return sound(order)

    sound, gpu.planted = gpu.engine, [InFusion("Mul", after="Sin", hidden_by_output=True)]
    monkeypatch.setattr(gpu, "engine", engine)
    seen, room = [], 0
    failure = job(Net(), X).report.failure
    assert (failure.code, failure.hints[1].endswith("no memory.")) == ("value-mismatch", True)
    seen, room = [], 1
    report = job(Net(), X).report
    assert (report.engine.executed, report.repairs[0].count) == (True, 4)
    assert report.attempts[-1].lost.startswith("gpu-out-of-memory")
    assert {stage.status for stage in report.stages} == {"succeeded"}


def test_a_wrong_engine_has_left_the_gpu_before_the_next_is_built(gpu, job, monkeypatch):
    from tests.validate import no_gpu

    def load(self, *arguments):
        loaded.add(self)
        sound_load(self, *arguments)

    def engine(order):
        still_loaded.append(len(loaded))
        return sound_engine(order)

    loaded, still_loaded, gpu.planted = weakref.WeakSet(), [], [FUSED]
    sound_load, sound_engine = no_gpu.Engine.__init__, gpu.engine
    monkeypatch.setattr(no_gpu.Engine, "__init__", load)
    monkeypatch.setattr(gpu, "engine", engine)
    assert repairs_of(job(Net(), X))
    assert not np.any(still_loaded)


def test_a_recipe_whose_cures_do_not_hold_fails_at_once_so_that_the_job_starts_again(gpu, job):
    gpu.planted = [FUSED]
    terms = {"recipes": [job(Net(), X).report.recipe]}
    gpu.builds = 0
    assert (repairs_of(job(Net(), X, terms=terms)), gpu.builds) == (
        [("fusion-barrier", "x = x.tanh()")],
        1,
    )
    gpu.planted, gpu.builds = [FromLevel("Exp")], 0
    report = job(Net(), X, terms=terms).report
    assert (report.failure.stage, report.followed_recipe, gpu.builds) == ("validate", True, 1)


@pytest.mark.gpu
def test_on_a_gpu_an_engine_with_each_kind_of_cure_is_right(tensorrt, job):
    if reason := flavour.installed()[-1].why_not_on(find_gpu()):
        pytest.skip(reason)
    spec = {"precision": "fp16", "require_validation": True}
    first = job(Net(), FREE_X, **spec).report
    tanh, exp = (layer.location.node for layer in first.lowering.layers[-2:])
    cures = [
        Cure(kind="fusion-barrier", nodes=[tanh]),
        Cure(kind="float32-layer", nodes=[exp]),
        Cure(kind="optimization-level", level=0),
    ]
    terms = {"recipes": [first.recipe.model_copy(update={"cures": cures})]}
    assert len(repairs_of(job(Net(), FREE_X, terms=terms, **spec))) == 3
