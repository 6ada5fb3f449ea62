"""Where the numbers part."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tests import making
from tests.diagnosing import line_of, reproduced
from tests.making import FREE_X


class LosesTails(nn.Module):
    """ONNX Runtime's log_softmax in float64 underflows, and torch's does not."""

    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(4, 9), nn.Linear(9, 2)

    def forward(self, x: Tensor) -> Tensor:
        y = self.first(x).log()
        if x.size(0) > 1:
            y = y.double().log_softmax(1).float()
        return self.last(y.nan_to_num().tanh())


@pytest.mark.parametrize("form", ["scripted", "traced"])
def test_the_first_step_that_differs_is_named_and_reproduced(diagnose, tmp_path, form):
    example = () if form == "scripted" else (torch.zeros(2, 4),)
    result = diagnose(
        getattr(making, form)(LosesTails().eval(), tmp_path / "m.pt", *example), FREE_X
    )
    failure, divergence = result.report.failure, result.report.failure.divergence
    assert (failure.code, failure.op, divergence.op) == (
        "value-mismatch",
        "aten::log_softmax",
        "LogSoftmax",
    )
    assert failure.location.line == line_of(".log_softmax", LosesTails)
    assert (divergence.shapes, divergence.output) == ({"x": [2, 4]}, "output")
    assert divergence.max_error > 0.01
    about = result.report.reproducer
    assert (about.nodes, about.real_weights, about.real_inputs) == (1, False, True)
    status, output = reproduced(result)
    assert status == 1
    assert "Not equal to tolerance" in output


class Pools(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(1, 2, 1), nn.BatchNorm2d(2))

    def forward(self, x):
        x = self.stem(x).relu()
        x = F.avg_pool2d(x, 2, divisor_override=1)
        return x.sin().mean()


class Counts(nn.Module):
    def forward(self, x):
        steps = torch.arange(0, 0.3, 0.1)
        return x.sum() * steps.exp()


class Scatters(nn.Module):
    def forward(self, x):
        index = torch.tensor([[0, 1], [1, 1]])
        y = torch.zeros(2, 4).scatter_add(1, index, x.sin()[0, 0, :2])
        return y + 1


@pytest.mark.parametrize("model", [Pools, Counts, Scatters])
def test_an_exported_program_that_torchs_exporter_gets_wrong_is_lifted(convert, tmp_path, model):
    file = making.exported(model().eval(), tmp_path / "m.pt2", torch.zeros(1, 1, 4, 4))
    report = convert(file).report
    assert (report.status, [each.route for each in report.attempts]) == ("succeeded", ["lifter"])


class Sums(nn.Module):
    def forward(self, x):
        return x.sum(1)


@pytest.mark.parametrize("is_sample", [False, True])
def test_a_reproducer_says_when_its_inputs_come_from_a_sample(diagnose, is_sample):
    """The step that differs reads the model's own input, so no earlier layer is in them."""
    sample = {"x": np.random.default_rng(0).standard_normal([4, 999], np.float32)}
    exactly = {"tolerance": {"rtol": 0, "atol": 0}, "samples": sample if is_sample else None}
    report = diagnose(Sums(), {"name": "x", "shape": [4, 999]}, **exactly).report
    assert report.reproducer.real_inputs == is_sample


class RanksThenLosesTails(nn.Module):
    def forward(self, x):
        order = x.round().flatten(1).topk(x.shape[2] * 4)[1]
        rows = x.flatten(1).gather(1, order).reshape(x.shape)
        rows = rows.log().double()
        rows = rows.log_softmax(2)
        return rows.float().nan_to_num().tanh()


def test_a_tie_before_the_fault_is_not_blamed_nor_a_size(diagnose, tmp_path):
    free = ({0: torch.export.Dim("batch", max=4)},)
    example = torch.zeros(2, 1, 4, 4)
    path = making.exported(RanksThenLosesTails(), tmp_path / "m.pt2", example, dynamic_shapes=free)
    failure = diagnose(path).report.failure
    assert failure.location.line == line_of("log_softmax", RanksThenLosesTails)
    assert failure.divergence.op == "LogSoftmax"
