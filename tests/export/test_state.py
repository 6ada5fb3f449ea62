"""`state: "explicit"`: what a module keeps between calls becomes inputs and outputs."""

import numpy as np
import pytest
import torch
from torch import Tensor, nn

from tests.making import FREE_X, X


class Average(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.ones(4))
        self.calls = 0

    def forward(self, x: Tensor) -> Tensor:
        self.calls += 1
        self.total += x.sum(0)
        return self.total / self.calls


def test_state_is_refused_by_default_with_the_way_out(convert):
    failure = convert(nn.Sequential(Average()), X).report.failure
    assert failure.code == "stateful-model"
    assert '"state": "explicit"' in failure.hints[0]


def test_passing_the_state_along_gives_what_the_module_gives_call_after_call(convert):
    model = nn.Sequential(Average())
    result = convert(model, X, state="explicit")
    with np.load(result.out / "state.npz") as saved:
        state = dict(saved)
    assert sorted(state) == ["state.0.calls", "state.0.total"]
    for x in torch.randn(3, 2, 4):
        results = result.run(x=x.numpy(), **state)
        np.testing.assert_allclose(results["output"], model(x), rtol=1e-5)
        state = {name: results[f"next_{name}"] for name in state}
    assert state["state.0.calls"] == 3


class Remembers(nn.Module):
    last: Tensor | None

    def __init__(self):
        super().__init__()
        self.last = None

    def forward(self, x: Tensor) -> Tensor:
        last, self.last = self.last, x
        return x if last is None else x - last


class Sums(nn.Module):
    def __init__(self):
        super().__init__()
        self.total = torch.zeros(0)

    def forward(self, x: Tensor) -> Tensor:
        if len(self.total) == 0:
            self.total = torch.zeros_like(x)
        self.total = (self.total + x).tanh()
        return self.total * 2


class StartsFromItsInput(Sums):
    def forward(self, x: Tensor) -> Tensor:
        self.total = x if self.total.numel() == 0 else torch.maximum(self.total, x)
        return self.total + 1


class Window(Sums):
    def forward(self, x: Tensor) -> Tensor:
        self.total = torch.cat([self.total, x])[-9:]
        return self.total.mean(0)


class Grows(Sums):
    def forward(self, x: Tensor) -> Tensor:
        self.total = torch.cat([self.total, x])
        return self.total.mean(0)


GROWING = {"name": "state.total", "shape": [4, 4], "min_shape": [0, 4], "max_shape": [40, 4]}


@pytest.mark.parametrize(
    ("model", "inputs", "rows"),
    [
        (Remembers, [X], 2),
        (Sums, [X], 2),
        (Sums, [FREE_X], 5),
        (StartsFromItsInput, [X], 2),
        (Window, [FREE_X], 2),
        (Grows, [X, GROWING], 2),
    ],
)
def test_state_that_is_made_on_the_first_call_or_grows_is_followed(convert, model, inputs, rows):
    result, fresh = convert(model(), *inputs, state="explicit"), model()
    assert any("call 6 in a row" in trial.label for trial in result.report.checks[0].trials)
    with np.load(result.out / "state.npz") as saved:
        state = dict(saved)
    for x in torch.randn(12, rows, 4) - 1:
        results = result.run(x=x.numpy(), **state)
        np.testing.assert_allclose(results["output"], fresh(x), atol=1e-5)
        state = {name: results[f"next_{name}"] for name in state}


class StartsOtherwise(Remembers):
    def forward(self, x: Tensor) -> Tensor:
        last, self.last = self.last, x
        return x * 3 if last is None else x - last


@pytest.mark.parametrize(
    ("model", "says"),
    [(Grows, "'total' still grows"), (StartsOtherwise, "'last' is saved as None")],
)
def test_state_that_no_input_can_hold_is_refused(convert, model, says):
    failure = convert(model(), X, state="explicit").report.failure
    assert (failure.code, says in failure.cause) == ("stateful-model", True)
    assert says.split("'")[1] in failure.location.source


class Peak(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("peak", torch.full([2], 60.0))

    def forward(self, x: Tensor) -> Tensor:
        self.peak[0] = torch.maximum(self.peak[0], x.max())
        return x / self.peak[0]


class CountsOutliers(nn.Module):
    def __init__(self):
        super().__init__()
        self.count = 0

    def forward(self, x: Tensor) -> Tensor:
        for _ in range(int((x > 60).sum())):
            self.count += 1
        return x + self.count


@pytest.mark.parametrize(("model", "name"), [(Peak, "peak"), (CountsOutliers, "count")])
def test_state_that_no_test_input_moves_is_still_state(convert, model, name):
    failure = convert(model(), X).report.failure
    assert (failure.code, f"state in {name}" in failure.cause) == ("stateful-model", True)
    assert convert(model(), X, state="explicit").report.inputs[-1].name == f"state.{name}"


class CacheAndScratch(nn.Module):
    def __init__(self):
        super().__init__()
        self.grid = torch.zeros(1)
        self.register_buffer("scratch", torch.zeros(4))

    def forward(self, x: Tensor) -> Tensor:
        if self.grid.size(0) != x.size(0):
            self.grid = torch.arange(x.size(0)).float()
        self.scratch.copy_(x[0])
        return x + self.grid[:, None] + self.scratch


def test_a_cache_and_a_scratch_buffer_are_not(convert):
    assert convert(CacheAndScratch(), FREE_X).code is None
