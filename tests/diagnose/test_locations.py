"""Every stage's failure names the user's line."""

import platform
import zipfile

import pytest
import torch
import torch.nn.functional as F
import torchvision
from torch import Tensor, nn

from modelkiln import Limits
from tests import making
from tests.diagnosing import line_of, reproduced
from tests.making import X

pytestmark = pytest.mark.usefixtures("tensorrt")
IMAGE = {"name": "x", "shape": [1, 2, 9, 9]}


class Pool(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return 1 + F.max_pool2d(x.sin(), 3, 1, 0, 2)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.neck = nn.Sequential(nn.ReLU(), Pool())

    def forward(self, x: Tensor) -> Tensor:
        return self.neck(x).cos()


def saved(form, model, path, shape):
    example = () if form == "scripted" else (torch.zeros(shape),)
    return getattr(making, form)(model.eval(), path, *example)


@pytest.mark.parametrize("form", ["scripted", "traced", "exported"])
def test_a_refused_node_names_its_line_module_and_calls(diagnose, tmp_path, form):
    path = saved(form, Net(), tmp_path / "m.pt2", IMAGE["shape"])
    failure = diagnose(path, IMAGE, target="tensorrt", repairs="none").report.failure
    place = failure.location
    assert (place.file, place.line, place.module) == (__file__, line_of("pool2d", Pool), "neck.1")
    assert "aten::max_pool2d" in failure.op
    assert [call.line for call in place.calls if call.file == __file__] == [
        line_of("self.neck(x)", Net),
        place.line,
    ]
    if form == "scripted":
        assert place.source[slice(*place.span)] == "F.max_pool2d"
        assert place.calls[-1].library
    if form == "traced":
        assert "torch.max_pool2d(" in place.calls[-1].source


def test_with_no_debug_records_the_archived_code_is_named(diagnose, tmp_path):
    path = saved("scripted", Net(), tmp_path / "whole.pt", None)
    with zipfile.ZipFile(path) as old, zipfile.ZipFile(tmp_path / "bare.pt", "w") as new:
        for name in old.namelist():
            if not name.endswith(".debug_pkl"):
                new.writestr(name, old.read(name))
    result = diagnose(tmp_path / "bare.pt", IMAGE, target="tensorrt", repairs="none")
    place = result.report.failure.location
    assert (place.archived, place.module) == (True, "neck.1")
    assert "test_locations" in place.file
    assert place.source in result.dump("inspect", "code.py")


def test_a_model_that_is_all_library_code_names_the_module(diagnose):
    model = nn.Sequential(nn.ReLU(), nn.MaxPool2d(3, dilation=2))
    place = diagnose(model, IMAGE, target="tensorrt", repairs="none").report.failure.location
    assert (place.file, place.module) == (None, "1")
    assert all(call.library for call in place.calls)


def test_an_onnx_upload_names_the_node(diagnose, tmp_path):
    text = "g (float[3,3] x) => (float y) { a = Relu(x) [volume] y = Det(a) }"
    report = diagnose(
        making.onnx_file(text, tmp_path / "m.onnx"), target="tensorrt", repairs="none"
    ).report
    assert (report.failure.op, str(report.failure.location)) == ("Det", "node volume")


class Eigen(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        values = torch.linalg.svd(x @ x.t())[0]
        return values + torch.linalg.ldl_factor(x @ x.t())[0].sum()


@pytest.mark.long
def test_an_exported_program_names_each_operator_that_has_no_onnx_form(diagnose, tmp_path):
    result = diagnose(saved("exported", Eigen(), tmp_path / "m.pt2", [2, 4]))
    lines = {blocker.locations[0].line for blocker in result.report.blockers}
    assert lines == {line_of("svd", Eigen), line_of("ldl_factor", Eigen)}
    status, output = reproduced(result)
    assert status == 1
    assert result.report.failure.op.partition("::")[2] in output


class InDoubles(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        y = x.double().sin()
        return F.conv2d(y, y[:, :, :3, :3]).float()


def test_what_onnx_runtime_cannot_load_names_its_line(diagnose, tmp_path):
    result = diagnose(saved("exported", InDoubles(), tmp_path / "m.pt2", IMAGE["shape"]))
    failure = result.report.failure
    assert (failure.code, failure.location.line) == ("invalid-onnx", line_of("conv2d", InDoubles))
    assert result.report.reproducer.nodes == 1
    assert "Could not find an implementation for Conv" in reproduced(result)[1]


class Overflows(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        least, by = int(x.min()) * 0 - (1 << 62) - (1 << 62), int(x.min()) * 0 - 1
        quotient = least // by
        return x + quotient


@pytest.mark.skipif(platform.machine() != "x86_64", reason="Only x86 traps on this division.")
def test_an_abort_in_the_model_names_its_line(diagnose):
    failure = diagnose(Overflows(), X | {"dtype": "int32"}).report.failure
    assert (failure.code, failure.op) == ("crashed", "aten::floordiv")
    assert failure.location.line == line_of("least // by", Overflows)


class Shortest(nn.Module):
    def forward(self, image: Tensor) -> Tensor:
        image = image * 2
        return torchvision.transforms.functional.resize(image, [8], max_size=16, antialias=False)


def test_an_abort_in_tensorrt_names_its_line_and_is_reproduced(diagnose):
    image = IMAGE | {"min_shape": [1, 2, 4, 4], "max_shape": [1, 2, 20, 20]}
    result = diagnose(Shortest(), image, target="tensorrt", repairs="none")
    if result.code != "crashed":
        pytest.skip("This TensorRT does not crash on it.")
    assert result.report.failure.location.line == line_of("resize", Shortest)
    assert reproduced(result)[0] < 0


@pytest.mark.parametrize("seconds", [0, 1e-3])
def test_with_no_time_for_diagnosis_the_plain_report_stands(convert, seconds):
    report = convert(
        Net(), IMAGE, target="tensorrt", repairs="none", limits=Limits(diagnosis_seconds=seconds)
    ).report
    assert (report.failure.code, report.failure.reproducer) == ("tensorrt-unsupported", None)
    assert "dilation" in report.failure.cause
    assert (len(report.blockers), report.blockers_complete) == (1, False)
