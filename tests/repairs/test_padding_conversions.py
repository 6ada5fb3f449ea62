"""Padded outputs from an upload to the snippet that loads them, and the check that trims them."""

import subprocess
import sys

import numpy as np
import onnx_ir as ir
import pytest
import torch

from app.dashboard import snippets
from modelkiln.contracts.refusal import Refusal
from modelkiln.contracts.report import Count, Output
from modelkiln.verify.checker import Checker
from modelkiln.verify.compare import applied
from modelkiln.verify.excuses import tie_warnings
from modelkiln.verify.references import Reference
from tests.repairing import parse

ENGINE = {"target": "tensorrt", "repairs": "all"}
SCORES = {"name": "scores", "shape": [12], "low": 0, "high": 1}


class Rare(torch.nn.Module):
    def forward(self, scores):
        return scores[scores > 0.95][None]


class SumOfKept(torch.nn.Module):
    def forward(self, scores):
        return scores[scores > 0.5].exp().sum()


def labels(result):
    return {trial.label for trial in result.report.checks[-1].trials}


def run_snippet(result, fill):
    code = snippets.loaders(result.report)["model.onnx"].replace("[12], 0,", f"[12], {fill},")
    return subprocess.run(
        [sys.executable, "-c", code], cwd=result.out, text=True, capture_output=True
    )


@pytest.mark.usefixtures("tensorrt")
def test_a_padded_output_is_verified_with_all_kept_and_trimmed_by_the_snippet(convert):
    result = convert(Rare(), SCORES, **ENGINE)
    assert result.report.outputs[0].count == Count(output="output_count", axis=1)
    assert [repair.code for repair in result.report.repairs] == ["padded-output"]
    assert "everything selected" in labels(result)
    printed = [run_snippet(result, fill).stdout for fill in (0, 1)]
    assert printed == ["output (1, 0)\n", "output (1, 12)\n"]


@pytest.mark.usefixtures("tensorrt")
def test_inputs_past_pad_to_are_warned_of_and_stop_the_snippet(convert):
    result = convert(Rare(), SCORES, pad_to=4, **ENGINE)
    assert "past the spec's bound" in result.warnings["weak-check"].summary
    assert "OverflowError" in run_snippet(result, 1).stderr


@pytest.mark.usefixtures("tensorrt")
def test_a_hidden_count_needs_no_wider_setting(convert):
    result = convert(SumOfKept(), SCORES, target="tensorrt")
    assert [repair.code for repair in result.report.repairs] == ["hidden-count"]
    assert list(result.run(scores=np.zeros(12, np.float32)).items()) == [("output", 0)]


@pytest.mark.usefixtures("tensorrt")
def test_an_upload_at_an_old_opset_is_padded(convert, tmp_path):
    text = "g (float[12] scores) => (float[n] y) {p = Greater(scores, t) y = Compress(scores, p)}"
    ir.save(parse(text, 11, t=np.float32(0.9)), tmp_path / "upload.onnx")
    result = convert(tmp_path / "upload.onnx", SCORES, **ENGINE)
    got = result.run(scores=np.float32([0, 1] * 6))
    assert (got["y_count"], got["y"].tolist()) == (6, [1] * 6 + [0] * 6)


class Returning:
    name = "a runner"

    def __init__(self, **results):
        self.results = {name: np.asarray(value) for name, value in results.items()}

    def run(self, feed):
        return self.results | ({"overflow": np.True_, "n": np.int64(4)} if feed["x"] else {})


def check(runner, *labels):
    """The reference keeps [1, 2]. On each further input, the runner flags an overflow."""
    references = [
        Reference(label, {"x": np.array(index)}, {("y",): np.array([1.0, 2.0])})
        for index, label in enumerate(["usual", *labels])
    ]
    outputs = [Output(name="y", dtype="float64", count=Count(output="n", axis=0))]
    checker = Checker(references, ["y"], applied(None)).expecting(outputs, "overflow")
    return checker.check(runner, "validate")


def test_only_the_valid_rows_are_compared():
    result = check(Returning(y=[1, 2, np.nan], n=2, overflow=False), "high values")
    assert (len(result.trials), result.overflows) == (2, 1)
    assert "1 of 3 test inputs" in tie_warnings(result)[0].summary


@pytest.mark.parametrize(
    ("y", "count", "overflow", "words"),
    [
        ([1.0, 2, 0], 3, False, r"the shape \[3\]"),
        ([1.0, 2, 0], 1, False, r"the shape \[1\]"),
        ([1.0, 5, 0], 2, False, "other values"),
        ([1.0, 2], 3, False, "no overflow is flagged"),
        ([1.0, 2, 0], -1, False, "is -1"),
        ([1.0, 2, 0], 2, True, "an overflow is flagged"),
        ([1.0, 2, 0], 4, True, "Every test input"),
    ],
)
def test_a_wrong_count_or_flag_fails_the_check(y, count, overflow, words):
    with pytest.raises(Refusal, match=words):
        check(Returning(y=y, n=count, overflow=overflow))


def test_a_sample_must_be_within_the_bound():
    with pytest.raises(Refusal, match="Your sample 0 goes past"):
        check(Returning(y=[1.0, 2, 0], n=2, overflow=False), "sample 0")
