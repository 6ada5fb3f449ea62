"""What running the model itself must bring to light."""

import numpy as np
import pytest
import torch
from torch import Tensor, nn

from modelkiln import Input
from modelkiln.contracts.dimensions import ShapeRange
from modelkiln.verify import trials
from tests import making
from tests.making import FREE_X, X

IMAGE = Input(name="x", shape=[1, 64, 64], min_shape=[1, 32, 32], max_shape=[4, 512, 512])


def test_even_a_heavy_model_is_tried_at_the_ends_and_at_odd_oblong_sizes():
    shapes = ShapeRange([IMAGE])
    plan = trials.plan(shapes, weights=10**9, thresholds={300})
    tried = [shapes.shapes_at(trial.sizes)["x"] for trial in plan]
    assert all(end in tried for end in (IMAGE.shape, IMAGE.min_shape, IMAGE.max_shape))
    assert any(h > w for _, h, w in tried)
    assert any(h < w for _, h, w in tried)
    assert any(h % 2 and w % 2 for _, h, w in tried)
    assert {299, 300, 301} <= {w for _, _, w in tried}
    assert len(tried) < 20


def test_a_light_model_is_tried_at_every_size_of_a_small_range():
    shapes = ShapeRange([Input(name="x", shape=[5], min_shape=[1], max_shape=[60])])
    tried = {shapes.shapes_at(trial.sizes)["x"][0] for trial in trials.plan(shapes, 100, ())}
    assert tried == set(range(1, 61))


@pytest.mark.parametrize(
    ("dtype", "low", "high"), [("int64", -3, 3), ("uint8", 7, 7), ("bool", 0, 1)]
)
def test_integer_bounds_are_inclusive(dtype, low, high):
    shapes = ShapeRange([Input(name="x", shape=[500], dtype=dtype, low=low, high=high)])
    values = trials.draw(shapes, trials.Trial("usual", {}), np.random.default_rng(0))["x"]
    assert (values.dtype.name, set(values.tolist())) == (dtype, set(range(low, high + 1)))


class Noisy(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x + 1e-5 * torch.randn_like(x)


class SeldomNoisy(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x * (torch.rand(1) > 1e-6)


class DrawsAndIgnores(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x * 2 if bool(torch.rand([]) < 0.5) and self.training else x + 1


@pytest.mark.parametrize("model", [Noisy(), SeldomNoisy()])
def test_a_model_that_draws_random_numbers_is_refused(convert, model):
    failure = convert(model, X).report.failure
    assert failure.code == "random-output"
    assert "torch.rand" in failure.location.source
    assert "as an input" in failure.hints[0]


def test_a_trace_that_draws_and_ignores_the_number_converts(convert, tmp_path):
    path = making.traced(DrawsAndIgnores().eval(), tmp_path / "m.pt", torch.zeros(2, 4))
    assert convert(path).code is None


def test_a_random_onnx_upload_is_refused(convert, tmp_path):
    text = "g (float[9] x) => (float[9] y) { y = RandomNormalLike(x) }"
    assert convert(making.onnx_file(text, tmp_path / "m.onnx")).code == "random-output"


class LateCounter(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = 0

    def forward(self, x: Tensor) -> Tensor:
        self.calls += 1
        return x * 2 if self.calls > 100_000 else x


class FirstCallDecides(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(4))
        self.ready = False

    def forward(self, x: Tensor) -> Tensor:
        if not self.ready:
            self.centre.copy_(x.mean(0))
            self.ready = True
        return x - self.centre


class RemembersLast(nn.Module):
    def __init__(self):
        super().__init__()
        self.last = torch.zeros(2, 4)

    def forward(self, x: Tensor) -> Tensor:
        change = x - self.last
        self.last = x
        return change


@pytest.mark.parametrize(
    ("model", "attribute"),
    [(LateCounter(), "calls"), (FirstCallDecides(), "centre"), (RemembersLast(), "last")],
)
def test_state_kept_between_calls_is_refused(convert, model, attribute):
    failure = convert(model, X).report.failure
    assert failure.code == "stateful-model"
    assert attribute in failure.cause
    assert f"self.{attribute}" in failure.location.source


def test_a_cache_is_not_state(convert_case):
    assert convert_case("regrown_position_table").code is None


class Patches(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.reshape(-1, 32).sum(1)


def test_the_model_must_take_both_ends_of_the_range(convert):
    failure = convert(Patches(), {"name": "x", "shape": [64], "max_shape": [100]}).report.failure
    assert failure.code == "model-rejects-input"
    assert "largest shape (x float32[100])" in failure.cause
    assert failure.location.source == "return x.reshape(-1, 32).sum(1)"


def test_sizes_between_that_it_rejects_are_a_warning_and_others_are_found(convert):
    result = convert(Patches(), {"name": "x", "shape": [64], "min_shape": [32], "max_shape": [320]})
    assert "inputs-rejected" in result.warnings
    checked = {trial.shapes["x"][0] for trial in result.report.checks[0].trials}
    assert checked == set(range(32, 321, 32))


class Rare(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        if x.dim() != 2:
            raise ValueError("two axes")
        if bool(x.sum() > 0):
            x = x + 1
        if bool(x.max() > 5000):
            x = x / 255
        return x


def test_only_a_branch_that_no_input_of_the_domain_takes_is_reported(convert):
    assert not convert(Rare(), X).warnings
    [warning] = convert(Rare(), X | {"low": -9, "high": 9}).report.warnings
    assert warning.code == "branch-not-tested"
    assert warning.location.source == "if bool(x.max() > 5000):"
    assert "never true" in warning.summary


class NeverFinite(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return (x - 5000).sqrt()


def test_an_output_that_is_always_nan_proves_nothing(convert):
    assert convert(NeverFinite(), X).code == "no-finite-output"
    assert convert(NeverFinite(), X | {"low": 5000, "high": 6000}).code is None


class KeepsNone(nn.Module):
    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return x[x > 100], x * 0


def test_outputs_that_are_always_empty_or_zero_are_called_weak(convert):
    report = convert(KeepsNone(), X | {"low": 0, "high": 1}).report
    assert [warning.code for warning in report.warnings] == ["weak-check", "weak-check"]


class Rows(nn.Module):
    def forward(self, x: Tensor) -> list[Tensor]:
        return x.unbind(0)


def test_a_result_of_varying_length_is_refused(convert):
    assert convert(Rows(), FREE_X).code == "output-structure-varies"


def test_a_string_result_is_refused(convert_case):
    assert convert_case("impossible_string_result").code == "unsupported-output"


def test_a_stack_of_samples_that_is_taken_for_one_gets_the_shape_to_write(convert):
    stack = {"input": np.zeros((5, 2, 3, 8, 8), np.float32)}
    failure = convert(nn.Conv2d(3, 4, 3), samples=stack).report.failure
    assert failure.code == "model-rejects-input"
    assert "as float32[2, 3, 8, 8]" in failure.hints[0]
