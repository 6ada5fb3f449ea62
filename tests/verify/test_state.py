"""State that the check's own inputs could hide, or that outgrows its range."""

import pytest
import torch
from torch import Tensor, nn

from modelkiln.contracts.refusal import Refusal
from tests import making
from tests.lifting import fixed


class LearnsOnce(nn.Module):
    def __init__(self):
        super().__init__()
        self.ready, self.centre = False, torch.zeros(4)

    def forward(self, x: Tensor) -> Tensor:
        if not self.ready:
            self.ready, self.centre = True, x.float().mean(0)
        return x - self.centre


class KeepsItsPeak(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("peak", torch.zeros(()))

    def forward(self, x):
        self.peak.copy_(torch.maximum(self.peak, x.float().abs().max()))
        return x / (self.peak + 1)


def test_state_that_probing_an_input_sets_is_still_seen(bench, tmp_path):
    program = making.exported(KeepsItsPeak(), tmp_path / "m.pt2", torch.ones(2, 4).short())
    for model in (LearnsOnce(), program):
        with pytest.raises(Refusal, match="can depend on earlier calls"):
            bench(model, fixed("x", [2, 4], "int16"))


class Remembers(nn.Module):
    def __init__(self, every, width):
        super().__init__()
        self.every, self.calls, self.memory = every, 0, torch.zeros(1, width)

    def forward(self, x: Tensor) -> Tensor:
        self.calls += 1
        if self.calls % self.every == 0:
            self.memory = torch.cat([self.memory, x])
        return x + self.memory[-1:]


@pytest.mark.parametrize(("every", "width"), [(100, 4), (1, 2**16)], ids=["seldom", "fast"])
def test_state_that_grows_without_end_needs_a_range(convert, every, width):
    failure = convert(
        Remembers(every, width), fixed("x", [1, width]), state="explicit"
    ).report.failure
    assert failure.code == "stateful-model"
    assert "List 'state.memory' among `inputs`" in failure.hints[0]
