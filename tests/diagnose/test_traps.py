"""Traces that kept something of their example, and specs that the model rejects."""

import numpy as np
import pytest
import torch
from torch import Tensor, nn

from tests import making
from tests.diagnosing import line_of

SCORES = {"name": "scores", "shape": [100], "low": 0, "high": 1}


class CopiesRows(nn.Module):
    def forward(self, scores):
        keep = torch.nonzero(scores > 0.3).squeeze(1)
        return torch.stack([scores[keep[row]] for row in range(len(keep))])


class IteratesRows(nn.Module):
    def forward(self, scores):
        return torch.stack([score * 2 for score in scores[scores > 0.3]])


class PicksRows(nn.Module):
    def forward(self, scores):
        return torch.stack([scores[row] for row in range(100) if scores[row] > 0.3])


class GuardsTheEmptyCase(nn.Module):
    def forward(self, scores):
        kept = scores[scores > 0.05]
        if kept.numel() == 0:
            return scores.sum() * 0
        return kept.max()


def traced(model, tmp_path):
    """On an example of which 23 rows are kept."""
    example = torch.zeros(100).index_fill(0, torch.randperm(100)[:23], 0.9)
    return making.traced(model().eval(), tmp_path / "m.pt", example)


@pytest.mark.parametrize(
    ("model", "text", "says"),
    [
        (CopiesRows, "torch.stack", "always takes 23 rows"),
        (PicksRows, "torch.stack", "always takes the same 23 rows"),
        (GuardsTheEmptyCase, "kept.max", "fails here when nothing is selected"),
    ],
)
def test_a_trace_that_kept_its_examples_count_is_warned_of(convert, tmp_path, model, text, says):
    warning = convert(traced(model, tmp_path), SCORES).warnings["trace-may-be-frozen"]
    assert says in warning.summary
    assert "Script that part" in warning.summary
    assert warning.location.line == line_of(text, model)


def test_one_that_then_takes_no_input_fails(convert, tmp_path):
    failure = convert(traced(IteratesRows, tmp_path), SCORES).report.failure
    assert (failure.code, failure.location.line) == ("frozen-trace", line_of("stack", IteratesRows))
    assert "23 rows" in failure.cause
    assert "Script that part" in failure.hints[0]


class CountsInPython(nn.Module):
    def forward(self, boxes, scores):
        return boxes[: int((scores > 0.5).sum())]


def test_an_argument_that_only_python_read_is_warned_of(convert, tmp_path):
    path = making.traced(CountsInPython().eval(), tmp_path / "m.pt", *torch.rand(2, 9))
    assert "argument 'scores'" in convert(path).warnings["trace-may-be-frozen"].summary


def test_a_size_that_a_trace_kept_is_not_blamed_on_the_spec(convert_case):
    assert convert_case("impossible_batch_fixed_in_reshape").code == "frozen-trace"


class Sound(nn.Module):
    def forward(self, scores: Tensor) -> Tensor:
        pairs = scores[torch.arange(100) >= 0].view(50, 2)
        return pairs[pairs[:, 0] > 0.001][:, 1] + sum([pairs[row, 0] for row in range(0, 50, 5)])


def test_a_sound_trace_gets_no_warning_and_is_tested_with_nothing_selected(convert, tmp_path):
    result = convert(traced(Sound, tmp_path), SCORES)
    assert list(result.warnings) == []
    assert "nothing selected" in [trial.label for trial in result.report.checks[0].trials]
    assert result.run(scores=np.zeros(100, np.float32))["output"].shape == (0,)


@pytest.mark.parametrize(
    ("layer", "given", "expected", "hint"),
    [
        (nn.Conv2d(3, 2, 1), {"shape": [1, 8, 8, 3]}, "3 channels", "float32[1, 3, 8, 8]"),
        (nn.Conv2d(3, 2, 1), {"shape": [1, 1, 8, 8]}, "3 channels", "float32[1, 3, 8, 8]"),
        (nn.Linear(4, 3), {"shape": [2, 5]}, "4 features", "float32[2, 4]"),
        (nn.Linear(4, 3), {"shape": [2, 4], "dtype": "float64"}, "Float", "float32[2, 4]"),
        (nn.Embedding(9, 3), {"shape": [2, 4]}, "integers", "int64[2, 4]"),
        (nn.Embedding(9, 3), {"shape": [9], "dtype": "int64", "high": 99}, "indices", "`high`"),
    ],
)
def test_a_rejected_spec_is_told_what_the_model_takes(convert, layer, given, expected, hint):
    failure = convert(nn.Sequential(layer), {"name": "x"} | given).report.failure
    assert (failure.code, failure.location.module) == ("model-rejects-input", "0")
    assert failure.cause.startswith("The spec does not fit")
    assert f"It expected {expected}" in failure.cause
    assert hint in failure.hints[0]
