"""Whole jobs, in the confined child."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import Tensor, nn

from modelkiln import Spec
from tests import making
from tests.running import ROOT

pytestmark = pytest.mark.usefixtures("executorch")

LUMA = {
    "name": "luma",
    "shape": [1, 1, 9, 9],
    "min_shape": [1, 1, 8, 8],
    "max_shape": [2, 1, 12, 16],
}


class Halving(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        while bool(x.abs().max() > 0.1):
            x = x * 0.5
        return x


class Sums(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.tanh().cumsum(0)


class Peaks(nn.Module):
    def forward(self, x: Tensor, cell: Tensor) -> Tensor:
        return x.scatter_reduce(0, cell, x * 2, "amax")


def test_a_lite_archive_becomes_a_pte_that_ran_across_its_range(convert):
    archive = ROOT / "tests/corpus/archives/super_resolution_lite_torch_1_7_1.ptl"
    result = convert(archive, LUMA, target="executorch")
    report = result.report
    assert (report.status, report.stage("validate").status) == ("succeeded", "succeeded")
    assert (result.out / "model.pte").read_bytes()[4:6] == b"ET"
    check = report.checks[-1]
    assert check.runner == f"ExecuTorch {report.pte.runtime_version}"
    shapes = [trial.shapes["luma"] for trial in check.trials]
    assert LUMA["min_shape"] in shapes
    assert LUMA["max_shape"] in shapes
    assert report.pte.delegated > 0
    assert "aten::convolution" not in {entry.op for entry in report.pte.not_delegated}
    assert "conv2d" in result.dump("build", "exported.txt")
    assert "XNNPACK's piece 0" in result.dump("build", "lowered.txt")


def test_what_is_not_delegated_is_listed_with_its_line(convert, tmp_path):
    file = making.exported(Sums(), tmp_path / "m.pt2", torch.zeros(2, 4))
    pte = convert(file, target="executorch").report.pte
    [left] = pte.not_delegated
    assert (left.op, left.count, pte.delegated, pte.operators) == ("aten::cumsum", 1, 1, 2)
    assert "cumsum(0)" in left.locations[0].source
    assert pte.kernels == ["aten::cumsum.out"]


@pytest.mark.long
def test_a_loop_runs_for_as_long_as_the_data_says(convert):
    report = convert(Halving(), making.X, target="executorch").report
    assert (report.status, report.repairs) == ("succeeded", [])


def test_a_step_that_has_no_kernel_fails_with_its_line_and_keeps_the_onnx_file(convert):
    cell = making.X | {"name": "cell", "dtype": "int64"}
    result = convert(Peaks(), making.X, cell, target="executorch", repairs="none")
    assert result.code == "executorch-unsupported"
    assert "scatter_reduce(0" in result.report.failure.location.source
    assert [artifact.name for artifact in result.report.artifacts] == ["model.onnx"]


def test_steps_on_a_selection_that_is_empty_keep_their_meaning(convert, tmp_path):
    text = """g (float[4, 2] x) => (float[?, 4] joined, float[?, 1] best, float[2, 2] product) {
        across = Constant<value_ints = [1]>()
        zero = Constant<value_float = 0.0>()
        score = ReduceMax<keepdims = 0>(x, across)
        keep = Greater(score, zero)
        rows = Compress<axis = 0>(x, keep)
        joined = Concat<axis = 1>(rows, rows)
        best = ReduceMax(rows, across)
        columns = Transpose(rows)
        product = MatMul(columns, rows)
    }"""
    report = convert(making.onnx_file(text, tmp_path / "m.onnx"), target="executorch").report
    assert report.failure is None


def test_large_integers_divide_exactly_and_a_size_past_its_bounds_is_an_error(convert, tmp_path):
    text = """g (int64[4] x, int64[1] n) => (int64[?] y) {
        start = Constant<value_ints = [0]>()
        first = Slice(x, start, n)
        seven = Constant<value_int = 7>()
        y = Div(first, seven)
    }"""
    x = {"name": "x", "shape": [4], "dtype": "int64", "low": -(2**60), "high": 2**60}
    n = {"name": "n", "shape": [1], "dtype": "int64", "low": 2, "high": 3}
    result = convert(making.onnx_file(text, tmp_path / "m.onnx"), x, n, target="executorch")
    assert result.report.failure is None
    from modelkiln.targets.executorch.runner import PteRuntimeError, pte_runner

    with pte_runner(result.out / "model.pte", ["x", "n"], ["y"]) as runner:
        feed = {"x": np.int64([7, 14, 21, 28]), "n": np.int64([3])}
        assert runner.run(feed)["y"].tolist() == [1, 2, 3]
        with pytest.raises(PteRuntimeError):
            runner.run(feed | {"n": np.int64([4])})


def test_axes_that_are_multiples_or_sums_hold_across_their_range(convert, tmp_path):
    text = """g (float["p + n"] mask, float[p] past, float[n] new) => (float[?, 4] y, float[?] z) {
        both = Concat<axis = 0>(past, new)
        z = Mul(both, mask)
        rows = Constant<value_ints = [-1, 4]>()
        y = Reshape(past, rows)
    }"""
    inputs = [
        {"name": name, "axes": [axis], "min_shape": [least], "shape": [usual], "max_shape": [most]}
        for name, axis, least, usual, most in (
            ("mask", "p + n", 5, 10, 19),
            ("past", "p", 4, 8, 16),
            ("new", "n", 1, 2, 3),
        )
    ]
    inputs[1]["multiple_of"] = [4]
    file = making.onnx_file(text, tmp_path / "m.onnx")
    result = convert(file, *inputs, target="executorch")
    assert (result.report.failure, result.report.stage("validate").status) == (None, "succeeded")


def test_a_file_that_the_runtime_cannot_run_is_compared_with_onnxs_evaluator(convert, tmp_path):
    text = "g (double[4] x) => (double[4] y) { y = Asinh(x) }"
    result = convert(making.onnx_file(text, tmp_path / "m.onnx"), target="executorch")
    assert (result.code, result.report.stage("validate").status) == (None, "succeeded")
    assert result.report.model.evaluated


def test_another_precision_is_refused_with_the_one_that_works():
    with pytest.raises(ValueError, match="executorch takes fp32"):
        Spec(target="executorch", precision="fp16")


@pytest.mark.long
def test_other_jobs_do_not_import_it():
    code = (
        "import sys, modelkiln.sandbox.child; from modelkiln.targets import TARGETS;"
        "TARGETS['executorch'](); assert 'executorch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True, cwd=ROOT)
