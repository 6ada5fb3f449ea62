"""Every blocker in one run, and a reproducer of the first."""

import zipfile

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
import torchvision
from torch import Tensor, nn

from tests import making
from tests.diagnosing import line_of, reproduced

pytestmark = pytest.mark.usefixtures("tensorrt")
IMAGE = {"name": "x", "shape": [2, 2, 9, 9], "min_shape": [1, 2, 9, 9], "max_shape": [4, 2, 9, 9]}


class ThreeForTensorRt(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        x = F.max_pool2d(x, 3, 1, 0, 2)
        flags = (x * 9).int() & 3
        ordered = (x + flags).flatten(1).repeat(1, 80).sort()[0]
        return F.max_pool1d(ordered[:, None], 2, 1, 0, 3)


def lines_of(report):
    return sorted([place.line for place in blocker.locations] for blocker in report.blockers)


def test_unrelated_blockers_are_all_named_and_grouped_by_cause(diagnose):
    report = diagnose(ThreeForTensorRt(), IMAGE, target="tensorrt", repairs="none").report
    pool, flags, ordered, again = (
        line_of(text, ThreeForTensorRt) for text in ("pool2d", "& 3", "sort", "pool1d")
    )
    assert lines_of(report) == [[pool, again], [flags], [ordered]]
    assert {blocker.limit_of for blocker in report.blockers} == {"every-tensorrt"}
    assert report.blockers[0].cause == report.failure.cause
    assert report.blockers_complete


class ThreeStages(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        values = torch.linalg.eigvals(x).abs()
        noisy = values + torch.rand_like(values)
        pooled = F.max_pool1d(noisy, 2, 1, 0, 2)
        return pooled[pooled > 1]


@pytest.mark.parametrize(("target", "count"), [("tensorrt", 4), ("onnx", 2)])
def test_blockers_of_later_stages_are_found_past_those_of_earlier_ones(diagnose, target, count):
    pytest.importorskip("tensorrt_rtx")
    report = diagnose(ThreeStages(), IMAGE, target=target, repairs="none").report
    found = {b.locations[0].line: (b.code, b.limit_of) for b in report.blockers}
    wanted = [
        (line_of("eigvals", ThreeStages), ("unsupported-operator", "every-tensorrt")),
        (line_of("rand_like", ThreeStages), ("random-output", "every-tensorrt")),
        (line_of("pool1d", ThreeStages), ("tensorrt-unsupported", "every-tensorrt")),
        (line_of("pooled > 1", ThreeStages), ("data-dependent-shape", "installed-tensorrt")),
    ]
    assert (found, len(report.blockers)) == (dict(wanted[:count]), count)


def test_a_later_step_that_would_be_repaired_is_no_blocker(diagnose):
    pytest.importorskip("tensorrt_rtx")
    report = diagnose(ThreeStages(), IMAGE, target="tensorrt", repairs="all").report
    codes = sorted(blocker.code for blocker in report.blockers)
    assert codes == ["random-output", "unsupported-operator"]


class InABranch(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        if bool(x.sum() > 0):
            x = F.max_pool2d(x.exp(), 3, 1, 1, 1)
            x = x + (x.int() | 1)
            x = F.pad(F.max_pool2d(x, 2, 1, 0, 2), [1, 1, 1, 1])
        return x.sin()


def test_blockers_inside_a_branch_are_told_apart(diagnose):
    report = diagnose(InABranch(), IMAGE, target="tensorrt", repairs="none").report
    assert lines_of(report) == [[line_of("| 1", InABranch)], [line_of("F.pad", InABranch)]]
    assert report.reproducer.nodes == 1


def test_blockers_past_a_custom_operator_are_found(diagnose, tmp_path):
    text = """g (float[3,3] x) => (float y) <float[3,3] a>
        { [warp] a = acme.Warp(x) [volume] y = Det(a) }"""
    path = making.onnx_file(text, tmp_path / "m.onnx", domains=', "acme": 1')
    report = diagnose(path, target="tensorrt").report
    assert sorted(blocker.locations[0].node for blocker in report.blockers) == ["volume", "warp"]


class Spectrum(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x * torch.linalg.eigvals(x).abs()[..., None]


@pytest.mark.parametrize(
    ("bad", "says"),
    [
        (lambda: nn.MaxPool2d(3, 1, 1, 2), "does not support dilations other than 1"),
        (lambda: nn.ConvTranspose2d(128, 128, 3, 2, 1, dilation=2), "Strided & Dilated Deconv"),
        (Spectrum, "aten::linalg_eigvals"),
    ],
    ids=["parser", "builder", "exporter"],
)
@pytest.mark.long
def test_one_bad_operator_in_resnet18_gives_a_tiny_reproducer(diagnose, bad, says):
    pytest.importorskip("tensorrt_rtx")
    model = torchvision.models.resnet18()
    model.layer2.append(bad())
    image = {"name": "x", "shape": [1, 3, 64, 64]}
    result = diagnose(model, image, target="tensorrt", repairs="none")
    about, file = result.report.reproducer, result.out / "reproducer.zip"
    assert result.report.failure.location.module == "layer2.2"
    assert (about.nodes, about.real_weights, about.exhaustive) == (1, False, True)
    with zipfile.ZipFile(file) as archive:
        content = b"".join(map(archive.read, archive.namelist()))
        assert b'"torch"' in archive.read("versions.json")
    assert not any(
        w.detach().numpy().tobytes()[:32] in content for w in model.layer2[2].parameters()
    )
    assert b"test_blockers" not in content
    status, output = reproduced(result)
    assert status == 1
    assert says in output


def test_a_weight_that_the_failure_needs_stays_and_is_declared(diagnose, tmp_path):
    text = """g (float[5000] x) => (float[4000] y) <float[1] k = {4000}, float[3] w = {1, 2, 3}>
        { count = Cast<to=7>(k) y, places = TopK(x, count) }"""
    result = diagnose(
        making.onnx_file(text, tmp_path / "m.onnx"), target="tensorrt", repairs="none"
    )
    reproduced(result)
    kept = onnx.load(result.out / "unpacked/model.onnx").graph.initializer
    assert [np.ravel(onnx.numpy_helper.to_array(tensor)).tolist() for tensor in kept] == [[4000]]
