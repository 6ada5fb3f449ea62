"""`state: "explicit"`: what a module keeps between calls becomes inputs and outputs."""

import numpy as np
import torch
from torch import Tensor, nn

from tests.making import X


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


def test_state_that_has_no_tensor_form_is_refused(convert):
    failure = convert(Remembers(), X, state="explicit").report.failure
    assert failure.code == "stateful-model"
    assert "'last'" in failure.cause
