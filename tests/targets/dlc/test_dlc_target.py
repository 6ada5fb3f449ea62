"""The target `dlc`, from the upload to the report."""

import inspect
import json
import sys
import zipfile

import pytest
import torch

from modelkiln.contracts.parsing import SpecError, validate_spec
from modelkiln.contracts.refusal import Refusal
from modelkiln.targets.dlc.target import DlcTarget
from tests.running import ROOT

pytestmark = pytest.mark.usefixtures("qnn")
X = {"name": "x", "shape": [2, 4]}


class Lookup(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.norm = torch.nn.Embedding(9, 8), torch.nn.LayerNorm(8)

    def forward(self, ids, unread):
        hidden = torch.nn.functional.gelu(self.norm(self.table(ids)))
        return hidden, hidden.max()


class WithPositions(torch.nn.Module):
    """No row is flat, which a layer norm in float16 would miss."""

    def forward(self, x):
        rows = torch.nn.functional.layer_norm(x + torch.tensor([-4.0, -1.0, 2.0, 5.0]), [4])
        return torch.nn.functional.gelu(rows)


class Unsupported(torch.nn.Module):
    def forward(self, x):
        a = torch.sinh(x)
        b = torch.acos(a.cos())
        return torch.sinh(b)


class Pick(torch.nn.Module):
    def forward(self, ids, at):
        return ids[at]


class WithConstant(torch.nn.Module):
    def forward(self, x):
        return x.relu(), torch.ones(2)


def line_of(text):
    lines, first = inspect.getsourcelines(Unsupported)
    return first + next(index for index, line in enumerate(lines) if text in line)


def test_the_file_that_aborts_old_loaders_becomes_one_dlc(convert):
    archive = ROOT / "tests/corpus/archives/mish_torch_1_12_1"
    [item] = json.loads(archive.with_suffix(".spec.json").read_text())["inputs"]
    result = convert(
        archive.with_suffix(".pt"), {"name": "x", "shape": item["shape"]}, target="dlc"
    )
    report = result.report
    assert (report.failure, report.engine, report.dlc.executed) == (None, None, False)
    assert [artifact.name for artifact in report.artifacts] == ["model.onnx", "model.dlc"]
    assert "model" in zipfile.ZipFile(result.out / "model.dlc").namelist()
    assert (report.checks[-1].stage, "not a device" in report.checks[-1].runner) == (
        "validate",
        True,
    )
    assert "model.dlc itself is not loaded" in result.warnings["not-a-device"].summary
    assert f"input x: float32{item['shape']}" in result.dump("build", "qnn.txt")


def test_repairs_answer_what_qnn_refuses_and_the_report_has_the_files_interface(convert):
    ids = {"name": "ids", "shape": [2, 3], "dtype": "int64", "low": 0, "high": 8}
    result = convert(Lookup(), ids, X, target="dlc", output_names=["0", "1st"])
    report, dlc = result.report, result.report.dlc
    assert {"normalisation", "formula", "float-gather"} <= {r.code for r in report.repairs}
    assert (dlc.simulated_in, report.checks[-1].tolerance) == (
        "float32",
        report.checks[0].tolerance,
    )
    tensors = [(t.onnx_name, t.dtype, t.shape) for t in (*dlc.inputs, *dlc.outputs)]
    assert tensors == [
        ("ids", "int64", [2, 3]),
        ("0", "float32", [2, 3, 8]),
        ("1st", "float32", [1]),
    ]
    content = (result.out / "model.dlc").read_bytes()
    for name in (tensor.name.encode() for tensor in (*dlc.inputs, *dlc.outputs)):
        assert len(name).to_bytes(4, "little") + name + b"\0" in content
    said = " ".join(found.summary for found in report.warnings)
    for part in ("'x' is not an input", "'1st' has the shape [1]"):
        assert part in said


@pytest.mark.parametrize(("bound", "precision"), [(0.02, "float16"), (2e-5, "float32")])
def test_a_tolerance_that_float16_meets_keeps_qnns_own_operators(convert, bound, precision):
    x, tolerance = X | {"low": -1, "high": 1}, {"rtol": bound, "atol": bound}
    report = convert(WithPositions(), x, target="dlc", tolerance=tolerance).report
    assert report.failure is None
    assert report.dlc.simulated_in == precision
    assert ("LayerNorm" in report.dlc.operators) == (precision == "float16") == (not report.repairs)


def test_a_graph_that_would_be_split_names_each_operator_and_leaves_no_file(diagnose):
    result = diagnose(Unsupported(), X, target="dlc", repairs="none")
    report = result.report
    assert (result.code, report.blockers_complete, report.dlc) == ("dlc-unsupported", True, None)
    assert {b.op: [place.line for place in b.locations] for b in report.blockers} == {
        "aten::sinh": [line_of("sinh(x)"), line_of("sinh(b)")],
        "aten::acos": [line_of("acos")],
    }
    assert f"test_dlc_target.py:{line_of('acos')}" in report.failure.cause
    assert {(b.wider_repairs, b.limit_of) for b in report.blockers} == {("safe", None)}
    assert result.files == ["model.onnx"]
    assert "TensorRT" not in report.model_dump_json()


def test_without_repairs_a_step_that_is_wrong_on_untested_values_is_refused(convert):
    ids, at = ({"name": name, "shape": [4], "dtype": "int32"} for name in ("ids", "at"))
    result = convert(Pick(), ids, at, target="dlc", repairs="none")
    assert result.code == "dlc-unsupported"
    assert "wrongly for some values" in result.report.failure.cause
    assert "ids[at]" in result.report.failure.location.source


def test_a_constant_output_is_refused_with_what_to_do(convert):
    failure = convert(WithConstant(), X, target="dlc").report.failure
    assert "'output_1' out of the file, as it does with one that does not depend" in failure.cause
    assert any("Keep a constant" in hint for hint in failure.hints)


def test_a_range_is_refused_with_the_reason():
    with pytest.raises(SpecError, match="a DLC file has fixed shapes"):
        validate_spec({"inputs": [X | {"max_shape": [4, 4]}], "target": "dlc"})


def test_without_the_extra_it_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime_qnn", None)
    with pytest.raises(Refusal, match="onnxruntime-qnn") as refused:
        DlcTarget()
    assert (refused.value.code, "modelkiln[dlc]" in refused.value.hints[0]) == (
        "target-missing",
        True,
    )
