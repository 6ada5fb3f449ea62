from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from modelkiln import Spec
from modelkiln.contracts.refusal import Refusal
from modelkiln.contracts.requests import ConvertRequest
from modelkiln.pipeline import loop
from modelkiln.runners.gpu import Gpu, find_gpu
from modelkiln.targets.tensorrt import flavour, target
from modelkiln.targets.tensorrt.runner import PolygraphyRunner
from tests import making
from tests.making import FREE_X

pytestmark = pytest.mark.usefixtures("tensorrt")
RELU = "g (float[2,4] x) => (float[2,4] y) { y = Relu(x) }"


def artifacts(report):
    return [artifact.name for artifact in report.artifacts]


@pytest.fixture
def in_this_process(tmp_path):
    """For the tests that replace a part of the machine."""

    def run(**spec):
        request = ConvertRequest(
            model=making.onnx_file(RELU, tmp_path / "m.onnx"), folder=tmp_path, spec=Spec(**spec)
        )
        return loop.convert(request, lambda message: None)

    return run


def test_an_engine_holds_the_weights_and_names_its_runtime(convert):
    report = convert(nn.Linear(4, 100_000), FREE_X, target="tensorrt").report
    [installed] = flavour.installed()
    assert (report.engine.runtime, report.engine.version) == (installed.runtime, installed.version)
    assert report.artifacts[1].bytes > 4 * 500_000


class Gated(nn.Module):
    def forward(self, x):
        gated = x.tanh() * x
        return gated.sum(1).relu()


def test_an_engine_names_its_nodes_for_the_inspector_and_holds_no_source_or_path(convert):
    engine = (convert(Gated(), FREE_X, target="tensorrt").out / "model.engine").read_bytes()
    assert b"[ONNX Layer: " in engine
    private = ("x.tanh()", "test_tensorrt", ".modelkiln-work", "model.onnx", "pytest-of")
    assert [text for text in private if text.encode() in engine] == []


def test_one_hot_at_opset_11_converts_with_free_dimensions(convert, tmp_path):
    text = """g (int64[N,L] labels) => (float[N,L,10] y) <int64 depth = {10}, float[2] on = {0, 1}>
        { y = OneHot<axis=-1>(labels, depth, on) }"""
    labels = {
        "name": "labels",
        "shape": [2, 7],
        "min_shape": [1, 1],
        "max_shape": [8, 32],
        "high": 9,
    }
    result = convert(making.onnx_file(text, tmp_path / "m.onnx", 11), labels, target="tensorrt")
    assert result.run(labels=np.array([[3]]))["y"].argmax() == 3
    assert artifacts(result.report) == ["model.onnx", "model.engine"]


def test_an_exported_program_becomes_an_engine(convert, tmp_path):
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU()).eval()
    free = ({0: torch.export.Dim("n", max=8), 2: torch.export.Dim("h", min=8, max=64)},)
    path = making.exported(
        model, tmp_path / "m.pt2", torch.zeros(2, 3, 16, 16), dynamic_shapes=free
    )
    assert artifacts(convert(path, target="tensorrt").report) == ["model.onnx", "model.engine"]


def test_values_that_decide_a_size_are_bounded_in_the_profile(convert_case):
    assert convert_case("cache_up_to_position", target="tensorrt").code is None


def test_a_refused_graph_keeps_its_verified_onnx_file(convert, tmp_path):
    path = making.onnx_file("g (float[3,3] x) => (float y) { y = Det(x) }", tmp_path / "m.onnx")
    report = convert(path, target="tensorrt", repairs="none").report
    failure = report.failure
    assert (failure.code, failure.stage, failure.op) == ("tensorrt-unsupported", "build", "Det")
    assert (artifacts(report)[0], report.engine) == ("model.onnx", None)


class TopThree(nn.Module):
    def forward(self, x):
        if x.shape[0] > 3:
            x = x.topk(3, dim=0).values
        return x.sum(0)


def test_a_graph_that_is_invalid_at_an_end_of_the_range_is_refused(diagnose):
    x = FREE_X | {"shape": [8, 4]}
    report = diagnose(TopThree(), x, target="tensorrt", repairs="none").report
    assert report.blockers[0].wider_repairs == "safe"
    assert report.failure.code == "range-not-buildable"
    assert "[1, 4]" in report.failure.cause
    assert "x.shape[0] > 3" in report.failure.location.source
    assert artifacts(report) == ["model.onnx", "reproducer.zip"]


def test_without_tensorrt_onnx_works_and_engines_name_the_install(monkeypatch, in_this_process):
    monkeypatch.setattr(flavour, "installed", list)
    report = in_this_process()
    assert (report.failure.code, artifacts(report)) == ("tensorrt-missing", ["model.onnx"])
    assert 'pip install ".[rtx]"' in report.failure.hints[0]


def test_classic_tensorrt_needs_version_10(monkeypatch):
    classic = flavour.Flavour("tensorrt", SimpleNamespace(__version__="8.6.1"))
    monkeypatch.setattr(flavour, "installed", lambda: [classic])
    with pytest.raises(Refusal, match="too old"):
        flavour.choose(Gpu("A10", 8, 6))


def test_rtx_says_which_gpus_it_cannot_run_on():
    rtx = flavour.Flavour("tensorrt-rtx", pytest.importorskip("tensorrt_rtx"))
    assert rtx.why_not_on(Gpu("RTX 4090", 8, 9)) is None
    assert "H100 (SM90)" in rtx.why_not_on(Gpu("H100", 9, 0))


@pytest.fixture
def no_gpu(monkeypatch):
    monkeypatch.setattr(flavour.Flavour, "why_not_on", lambda *_: "This machine has no NVIDIA GPU.")


def test_with_no_gpu_the_report_says_that_the_engine_was_not_run(no_gpu, in_this_process):
    report = in_this_process()
    assert (report.status, report.engine.executed) == ("succeeded", False)
    assert report.stage("validate").status == "skipped"
    assert "built and not run" in report.warnings[0].summary
    assert [check.stage for check in report.checks] == ["verify"]


def test_require_validation_withholds_an_engine_that_was_not_run(no_gpu, in_this_process):
    report = in_this_process(require_validation=True)
    assert (report.failure.code, report.failure.stage) == ("validation-required", "validate")
    assert artifacts(report) == ["model.onnx"]


@pytest.mark.parametrize(("operator", "agrees"), [("Relu", True), ("Abs", False)])
def test_validate_judges_what_polygraphy_returns(monkeypatch, in_this_process, operator, agrees):
    """Polygraphy's ONNX Runtime runner stands where its TensorRT runner would."""
    from polygraphy.backend.onnxrt import OnnxrtRunner, SessionFromOnnx

    @contextmanager
    def stand_in(_flavour, file, types, *_):
        graph = making.onnx_file(RELU.replace("Relu", operator), file.with_name("stand-in.onnx"))
        with OnnxrtRunner(SessionFromOnnx(str(graph))) as runner:
            yield PolygraphyRunner("the stand-in", runner, types)

    monkeypatch.setattr(target, "engine_runner", stand_in)
    monkeypatch.setattr(flavour.Flavour, "why_not_on", lambda *_: None)
    report = in_this_process()
    if agrees:
        assert report.engine.executed
        assert [check.stage for check in report.checks] == ["verify", "validate"]
    else:
        assert (report.failure.code, report.failure.stage) == ("value-mismatch", "validate")
        assert (artifacts(report), report.engine) == (["model.onnx", "reproducer.zip"], None)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "case", ["plain_conv_classifier", "one_hot_labels", "cache_up_to_position"]
)
def test_the_engine_runs_on_the_gpu_and_agrees(convert_case, case):
    if reason := flavour.installed()[-1].why_not_on(find_gpu()):
        pytest.skip(reason)
    report = convert_case(case, target="tensorrt", require_validation=True).report
    assert report.failure is None
    assert report.engine.executed
