"""Telling uploads apart, and loading them."""

import shutil
import struct

import numpy as np
import onnx
import pytest
import torch
from torch import Tensor, nn

from modelkiln.archive.kind import kind_of
from tests import making
from tests.making import X

RELU = "g (float[2,4] x) => (float[2,4] y) { y = Relu(x) }"
ONES = np.ones((2, 4), np.float32)


def test_kinds_are_told_by_content_and_not_by_name(tmp_path, linear):
    program = making.exported(nn.ReLU(), tmp_path / "a.pt2", torch.zeros(2))
    graph = making.onnx_file(RELU, tmp_path / "a.onnx")
    for kind, file in {"torchscript": linear, "pt2": program, "onnx": graph}.items():
        assert kind_of(shutil.copy(file, tmp_path / "model.bin")) == kind


def test_a_wrong_file_fails_at_inspect_with_what_would_work(convert, tmp_path):
    torch.save({"w": torch.zeros(1)}, tmp_path / "wrong.pt")
    failure = convert(tmp_path / "wrong.pt").report.failure
    assert (failure.code, failure.stage) == ("weights-only", "inspect")
    assert "\n    torch.jit.script(" in failure.hints[0]


@pytest.mark.parametrize("form", ["traced", "exported"])
def test_a_changed_weight_that_torch_would_load_is_damage(convert, tmp_path, form):
    model = nn.Linear(4, 3).eval()
    path = getattr(making, form)(model, tmp_path / "model.pt2", torch.zeros(2, 4))
    weight = model.weight.detach().numpy().tobytes()
    path.write_bytes(path.read_bytes().replace(weight, bytes(len(weight))))
    result = convert(path)
    assert result.code == "damaged-file"
    assert "not as it was saved" in result.report.failure.cause


def test_an_onnx_file_that_only_looks_whole_is_damage(convert, tmp_path):
    path = making.onnx_file(RELU, tmp_path / "m.onnx")
    whole = path.read_bytes()
    for damaged in (whole[: whole.rindex(b"\x42")], whole[:8] + b"\xff" * 20 + whole[28:]):
        path.write_bytes(damaged)
        assert convert(path).code == "damaged-file"


def test_an_archive_that_torch_cannot_load_fails_with_its_reason(convert, tmp_path, linear):
    broken = shutil.copy(linear, tmp_path / "broken.pt")
    making.rewritten(broken, lambda _, data: data.replace(b"torch.linear(", b"torch.dense("))
    result = convert(broken)
    assert result.code == "load-failed"
    assert "aten::dense" in result.report.failure.cause


def test_the_report_describes_the_model(convert, linear):
    model = convert(linear).report.model
    assert (model.kind, model.traced, model.parameters) == ("torchscript", True, 15)
    assert model.operators == {"aten::linear": 1}
    assert [(p.name, p.type) for p in model.signature] == [("input", "Tensor")]
    assert convert(nn.Linear(4, 3), X).report.model.traced is False


def test_a_frozen_model_converts_and_its_weights_are_counted(convert, tmp_path):
    torch.jit.freeze(torch.jit.script(nn.Linear(4, 3).eval())).save(tmp_path / "frozen.pt")
    report = convert(tmp_path / "frozen.pt", X).report
    assert (report.status, report.model.parameters) == ("succeeded", 15)


def pickled(text):
    return b"X" + struct.pack("<I", len(text)) + text


class OnCuda(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.full([4], 3.0))
        self.home = torch.device("cuda:0")

    def forward(self, x: Tensor) -> Tensor:
        return (x.cuda() * self.weight).to(self.home) + torch.ones(4, device="cuda:1")


def test_a_model_saved_on_cuda_converts(convert, tmp_path):
    path = making.scripted(OnCuda().eval(), tmp_path / "cuda.pt")
    making.rewritten(path, lambda _, data: data.replace(pickled(b"cpu"), pickled(b"cuda:0")))
    result = convert(path, X)
    assert (result.run(x=ONES)["output"] == 4).all()
    assert "moved-to-cpu" in result.warnings


def test_weights_alone_on_cuda_are_reported_too(convert, tmp_path, linear):
    path = shutil.copy(linear, tmp_path / "cuda.pt")
    making.rewritten(path, lambda _, data: data.replace(pickled(b"cpu"), pickled(b"cuda:0")))
    result = convert(path)
    assert (result.code, list(result.warnings)) == (None, ["moved-to-cpu"])


def test_a_program_exported_on_cuda_converts(convert, tmp_path):
    model = nn.Linear(4, 3)
    path = making.exported(model, tmp_path / "cuda.pt2", torch.zeros(2, 4))

    def to_cuda(name, data):
        if name.endswith("sample_inputs/model.pt"):
            (inner := tmp_path / "inner.pt").write_bytes(data)
            making.rewritten(inner, lambda _, d: d.replace(pickled(b"cpu"), pickled(b"cuda:0")))
            return inner.read_bytes()
        return data.replace(b'"type": "cpu", "index": null', b'"type": "cuda", "index": 0')

    result = convert(making.rewritten(path, to_cuda))
    wanted = model(torch.ones(2, 4)).detach()
    np.testing.assert_allclose(result.run(input=ONES)["output"], wanted, rtol=1e-5)
    assert "moved-to-cpu" in result.warnings


@pytest.mark.parametrize("form", ["scripted", "traced", "exported"])
def test_a_model_in_training_mode_converts_as_in_eval_mode(convert, tmp_path, form):
    middle = nn.Identity() if form == "traced" else nn.BatchNorm1d(3)
    model = nn.Sequential(nn.Linear(4, 3), middle, nn.Dropout(0.5))
    example = () if form == "scripted" else (torch.randn(2, 4),)
    result = convert(getattr(making, form)(model, tmp_path / "model.pt2", *example), X)
    wanted = model.eval()(torch.ones(2, 4)).detach()
    np.testing.assert_allclose(result.run(x=ONES)["output"], wanted, rtol=1e-4)
    assert "switched-to-eval" in result.warnings


def test_batch_norm_traced_in_training_mode_is_refused(convert, tmp_path):
    result = convert(making.traced(nn.BatchNorm1d(4), tmp_path / "m.pt", torch.randn(2, 4)))
    assert result.code == "stateful-model"
    assert "model.eval()" in result.report.failure.hints[0]


def test_an_onnx_file_older_than_opset_7_is_refused(convert, tmp_path):
    assert convert(making.onnx_file(RELU, tmp_path / "m.onnx", opset=6)).code == "opset-too-old"


def test_an_invalid_onnx_file_is_a_failure_and_not_a_skipped_check(convert, tmp_path):
    text = "g (float[2] x, int64[2] n) => (float[2] y) { y = Add(x, n) }"
    assert convert(making.onnx_file(text, tmp_path / "m.onnx")).code == "invalid-onnx"


@pytest.fixture
def split_onnx(tmp_path):
    model = onnx.load(making.onnx_file(RELU.replace("Relu(x)", "Mul(x, w)"), tmp_path / "m.onnx"))
    model.graph.initializer.append(onnx.numpy_helper.from_array(ONES * 5, "w"))
    onnx.save(
        model, tmp_path / "m.onnx", save_as_external_data=True, location="w", size_threshold=0
    )
    return tmp_path / "m.onnx"


def test_external_data_beside_the_model_ends_up_inside_it(convert, split_onnx):
    result = convert(split_onnx)
    assert [artifact.name for artifact in result.report.artifacts] == ["model.onnx"]
    assert (result.run(x=ONES)["y"] == 5).all()


def test_external_data_is_not_read_unless_the_caller_allows_it(convert, split_onnx):
    assert convert(split_onnx, sidecars=False).code == "external-data-missing"


@pytest.mark.parametrize(
    ("content", "code", "says"),
    [
        (bytes(31), "damaged-file", "31 bytes of 32"),
        (b"version https://git-lfs.github.com/spec/v1\nsize 32\n", "not-downloaded", "Git LFS"),
    ],
)
def test_external_data_that_did_not_arrive_is_named(convert, split_onnx, content, code, says):
    (split_onnx.parent / "w").write_bytes(content)
    failure = convert(split_onnx).report.failure
    assert failure.code == code
    assert failure.cause.startswith("The external data 'w'")
    assert says in failure.cause
