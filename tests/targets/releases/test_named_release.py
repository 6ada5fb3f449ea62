"""Whole jobs for a release that is not installed."""

import json

import numpy as np
import onnx
import pytest
import torch
from torch import nn

from modelkiln.targets.tensorrt import flavour
from tests.bundles.test_device import build_with
from tests.validate.graphs import KEPT, SAMPLES, SCORES, two_layers

ROWS = {"name": "x", "shape": [3, 4], "min_shape": [1, 4], "max_shape": [6, 4]}


@pytest.fixture(autouse=True)
def _no_tensorrt(monkeypatch):
    monkeypatch.setattr(flavour, "installed", list)


class Centred(nn.Module):
    def forward(self, x):
        centred = x - x.mean(1, keepdim=True)
        return nn.functional.layer_norm(centred, [4]) * torch.arange(x.size(0))[:, None]


class Hashed(nn.Module):
    def forward(self, x):
        mixed = x * 2654435761
        return mixed % 1000


class Lowest(nn.Module):
    def forward(self, x):
        return torch.where(x >= x[:, :1], x, 9223372036854775807).amin(1)


class Ordered(nn.Module):
    def forward(self, x):
        return (x + 1000000000).argmax(1)


def nodes_of(done):
    return list(onnx.load(done.folder / "model.onnx").graph.node)


def line_of(done):
    return done.report.failure.location.source.strip()


def test_the_report_says_that_the_table_was_asked_and_no_builder(job, tmp_path):
    done = job(Centred(), ROWS, tensorrt_release="JetPack 5.1.2")
    report, folder = done.report, done.unpacked("device")
    assert report.release.model_dump() == {"tensorrt": "8.5", "jetpack": "5.1", "opset": 17}
    assert (report.engine, [a.name for a in report.artifacts]) == (
        None,
        ["model.onnx", "device.zip", "unrepaired.onnx"],
    )
    assert [report.stage(name).status for name in ("build", "validate")] == ["skipped"] * 2
    assert "No builder was asked" in report.stage("build").reason
    assert "table of what TensorRT 8.5 supports" in done.warnings["no-builder-asked"]
    [repair] = report.repairs
    assert (repair.code, "layer_norm" in repair.location.source) == ("older-operators", True)

    assert onnx.load(done.folder / "model.onnx").opset_import[0].version == 17
    nodes = nodes_of(done)
    assert [len(node.attribute) for node in nodes if node.op_type == "Shape"] == [0]
    assert {len(node.input) for node in nodes if node.op_type == "ReduceMean"} == {1}

    script = (folder / "build.sh").read_text()
    assert "--buildOnly" in build_with(8502, script, tmp_path).stdout
    assert "--stronglyTyped" in build_with(100300, script, tmp_path).stdout
    assert "needs TensorRT 8.5 or later" in build_with(8401, script, tmp_path).stderr
    assert list(json.loads((folder / "manifest.json").read_text())["trtexec"])[-1] == "8.5"


def test_with_no_release_the_bundle_stops_on_a_tensorrt_that_would_misread_it(job, tmp_path):
    folder = job(Centred(), ROWS, target="onnx", bundles=["device"]).unpacked("device")
    script = (folder / "build.sh").read_text()
    refused = build_with(8602, script, tmp_path)
    assert (refused.returncode, refused.stdout) == (2, "")
    assert "This TensorRT ignores" in refused.stderr
    assert "tensorrt_release" in refused.stderr
    assert build_with(100300, script, tmp_path).returncode == 0
    assert "build.sh needs TensorRT 10.0 or later" in (folder / "README.txt").read_text()


@pytest.mark.parametrize(("release", "passes"), [("8.2", False), ("8.5", True)])
def test_a_size_from_the_data_is_for_the_releases_that_have_it(job, release, passes):
    report = job(KEPT, SCORES, tensorrt_release=release).report
    assert (report.status == "succeeded") == passes
    if not passes:
        assert report.failure.code == "data-dependent-shape"
        assert any("No builder was asked" in hint for hint in report.failure.hints)
        assert [artifact.name for artifact in report.artifacts] == ["model.onnx"]
        padded = job(KEPT, SCORES, tensorrt_release=release, repairs="all")
        assert padded.report.outputs[0].count
        assert "NonZero" not in {node.op_type for node in nodes_of(padded)}


def test_with_no_repairs_the_job_fails_at_the_line_that_the_release_lacks(job):
    done = job(Centred(), ROWS, tensorrt_release="8.5", repairs="none")
    assert done.report.failure.cause == "TensorRT 8.5 does not take LayerNormalization."
    assert "layer_norm" in line_of(done)


IDS = {"name": "x", "shape": [3, 4], "dtype": "int64", "low": 0, "high": 50}


@pytest.mark.parametrize(("model", "words"), [(Hashed, "2654435761"), (Ordered, "argmax")])
def test_integers_that_tensorrt_8_would_change_fail_the_job(job, model, words):
    done = job(model(), IDS, tensorrt_release="8.6")
    assert "keeps 32 bits" in done.report.failure.cause
    assert words in line_of(done)


def test_tensorrt_10_has_int64(job):
    done = job(Hashed(), IDS, tensorrt_release="10.3")
    assert (done.report.status, [*done.warnings]) == ("succeeded", ["no-builder-asked"])


def test_a_constant_that_stands_for_infinity_may_be_clamped(job):
    done = job(Lowest(), IDS, tensorrt_release="8.6")
    assert done.report.status == "succeeded", done.report.failure
    assert "will be int32" in done.warnings["engine-type-differs"]


def test_int8_for_tensorrt_8_has_float_weights_with_a_q_and_a_dq(job, tmp_path):
    def weights(done):
        stored = onnx.load(done.folder / "model.onnx").graph.initializer
        return {
            onnx.numpy_helper.to_array(w).dtype for w in stored if w.dims[:1] > [1] and w.dims[1:]
        }

    x, spec = {"name": "x", "shape": [2, 4]}, {"precision": "int8", "samples": SAMPLES}
    old = job(model := two_layers(), x, tensorrt_release="8.6", **spec)
    assert (
        "--int8"
        in build_with(8602, (old.unpacked("device") / "build.sh").read_text(), tmp_path).stdout
    )
    assert weights(old) == {np.dtype("float32")}
    kinds = [node.op_type for node in nodes_of(old)]
    assert kinds.count("QuantizeLinear") == kinds.count("DequantizeLinear") == 4

    new = job(model, x, target="onnx", bundles=["device"], **spec)
    assert weights(new) == {np.dtype("int8")}
    errors = [done.report.checks[0].accuracy.outputs[0].error for done in (new, old)]
    assert errors[0] == pytest.approx(errors[1], rel=0.3)  # the rest of the new one is in fp16
    script = (new.unpacked("device") / "build.sh").read_text()
    assert "stored in int8" in build_with(8602, script, tmp_path).stderr


def test_int8_on_a_dla_stops_the_bundle_before_tensorrt_11(job, tmp_path):
    spec = {"precision": "int8", "samples": SAMPLES, "engine": {"dla_core": 0}}
    done = job(
        two_layers(), {"name": "x", "shape": [2, 4]}, target="onnx", bundles=["device"], **spec
    )
    script = (done.unpacked("device") / "build.sh").read_text()
    assert "on a DLA needs TensorRT 11.0" in build_with(100300, script, tmp_path).stderr
    assert "--useDLACore=0" in build_with(110401, script, tmp_path).stdout


@pytest.mark.parametrize("spec", [{"target": "onnx"}, {"tensorrt_release": "8.2"}])
def test_a_file_of_the_opset_that_was_asked_for_has_no_newer_operator(job, spec):
    done = job(Centred(), ROWS, opset=13, **spec)
    assert done.report.status == "succeeded", done.report.failure
    onnx.checker.check_model(model := onnx.load(done.folder / "model.onnx"))
    assert model.opset_import[0].version == 13
