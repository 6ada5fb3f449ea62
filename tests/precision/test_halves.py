"""fp16 and bf16, from the upload to the engine."""

import inspect

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch
from torch import Tensor, nn

from modelkiln.precision.simulation import Simulation
from tests import making

X = {"name": "x", "shape": [2, 16], "min_shape": [1, 16], "max_shape": [4, 16]}
IMAGE = {"name": "x", "shape": [1, 3, 16, 16]}
HALVES = {"fp16": onnx.TensorProto.FLOAT16, "bf16": onnx.TensorProto.BFLOAT16}


def convnet():
    layers = [nn.Conv2d(3, 32, 3), nn.BatchNorm2d(32), nn.ReLU(), nn.MaxPool2d(2)]
    return nn.Sequential(*layers, nn.Conv2d(32, 32, 3), nn.Flatten(), nn.Linear(800, 10))


def line_of(module, mark):
    lines, first = inspect.getsourcelines(type(module))
    [index] = [index for index, line in enumerate(lines) if line.rstrip().endswith(f"# {mark}")]
    return first + index


def kept(result):
    assert result.report.status == "succeeded", result.report.failure
    return {
        (layer.location.line, layer.kept) for layer in result.report.lowering.layers if layer.kept
    }


def weights_of(result):
    model = onnx.load(result.out / "model.onnx")
    onnx.checker.check_model(model, full_check=True)
    return {tensor.data_type for tensor in model.graph.initializer if np.prod(tensor.dims) > 100}


@pytest.mark.parametrize("precision", HALVES)
def test_the_weights_are_halved_and_the_interface_is_not(convert, tensorrt, precision):
    result = convert(convnet(), IMAGE, precision=precision, target="tensorrt")
    assert kept(result) == set()
    assert weights_of(result) == {HALVES[precision]}
    graph = onnx.load(result.out / "model.onnx").graph
    assert {v.type.tensor_type.elem_type for v in (*graph.input, *graph.output)} == {1}
    sizes = {artifact.name: artifact.bytes for artifact in result.report.artifacts}
    assert sizes["model.onnx"] < 0.6 * result.report.lowering.float32_bytes
    assert sizes["model.engine"]
    check = result.report.checks[0]
    assert "simulation" in check.runner
    assert max(trial.max_error for trial in check.trials) > 1e-5  # it did round
    assert all(0 < layer.error < 0.05 for layer in result.report.lowering.layers)


class Overflows(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(16, 16), nn.Linear(16, 16)

    def forward(self, x: Tensor) -> Tensor:
        x = self.first(x).tanh()
        large = (x * 8 + 8).exp()  # overflows
        x = large.log1p()  # reads it
        return self.last(x)


def test_a_layer_that_would_overflow_is_kept_and_its_line_is_named(convert):
    result = convert(model := Overflows(), X, precision="fp16")
    lines = [line_of(model, "overflows"), line_of(model, "reads it")]
    assert kept(result) == {(line, "overflow") for line in lines}
    warnings = [found for found in result.report.warnings if found.code == "kept-in-float32"]
    assert [found.location.line for found in warnings] == lines
    assert weights_of(result) == {HALVES["fp16"]}
    x = torch.randn(3, 16)
    np.testing.assert_allclose(*result.run(x=x).values(), model(x).detach(), atol=0.05)


def test_ranges_are_measured_on_the_samples(convert):
    class Scales(nn.Module):
        def forward(self, x: Tensor) -> Tensor:
            return (x * 100).abs().sqrt()

    assert kept(convert(Scales(), X, precision="fp16")) == set()
    large = {"x": np.full([2, 16], 900.5, np.float32)}
    assert {why for _, why in kept(convert(Scales(), X, precision="fp16", samples=large))} == {
        "overflow"
    }


class Cancels(nn.Module):
    def __init__(self):
        super().__init__()
        self.before, self.after = (
            nn.Sequential(*(layer for _ in range(3) for layer in (nn.Linear(16, 16), nn.Tanh())))
            for _ in range(2)
        )

    def forward(self, x: Tensor) -> Tensor:
        x = self.before(x) + 1000.5  # shifts
        x = x - 1000.5  # shifts back
        return self.after(x * 8)


def test_the_search_finds_the_layers_that_no_range_gives_away(convert):
    result = convert(model := Cancels(), X, precision="fp16")
    assert kept(result) == {
        (line_of(model, mark), "accuracy") for mark in ("shifts", "shifts back")
    }
    assert result.report.lowering.runs <= 2 * 5 + 1
    assert max(trial.tolerance_used for trial in result.report.checks[0].trials) <= 0.5


class Controlled(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.branch = nn.Linear(16, 16), nn.Linear(16, 16)

    def forward(self, x: Tensor) -> Tensor:
        for _ in range(x.size(0) - 1):
            x = self.cell(x).tanh()
            x = (x * 3e4 * 9).tanh() * 1e-3 + x  # overflows in a loop
        if bool(x.sum() > 0):
            x = self.branch(x)
        elif bool(x.sum() < -1e4):
            x = x.sin()  # never runs
        return x


def test_loops_and_branches_are_measured_and_lowered_inside(convert):
    result = convert(model := Controlled(), X, precision="fp16")
    wanted = {
        (line_of(model, "overflows in a loop"), "overflow"),
        (line_of(model, "never runs"), "untested"),
    }
    assert wanted <= kept(result)
    assert weights_of(result) == {HALVES["fp16"]}


def test_positions_and_counts_stay_exact(convert):
    class Counts(nn.Module):
        def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
            thirds = (torch.arange(x.size(0)).float() / 3).floor()
            return (x > -9).float().cumsum(0), thirds

    long = {"name": "x", "shape": [100], "min_shape": [1], "max_shape": [5000]}
    result = convert(Counts(), long, precision="fp16")
    counts, thirds = result.run(x=torch.randn(4999)).values()
    np.testing.assert_array_equal(counts, np.arange(1, 5000))
    np.testing.assert_array_equal(thirds, np.arange(4999) // 3)
    assert any("No layer is in fp16" in found.summary for found in result.report.warnings)


def test_a_repaired_graph_is_lowered_too(convert, tensorrt):
    class Selects(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(16, 16)

        def forward(self, x: Tensor) -> Tensor:
            return self.layer(x)[x[:, 0] > 0]

    result = convert(Selects(), X, precision="fp16", target="tensorrt", repairs="all")
    assert result.report.repairs
    assert result.report.outputs[0].count
    assert weights_of(result) == {HALVES["fp16"]}
    assert [artifact.name for artifact in result.report.artifacts][:2] == [
        "model.onnx",
        "model.engine",
    ]
    assert "simulation" in result.report.checks[0].runner


def test_a_model_that_is_in_half_precision_gets_that_tolerance(convert):
    model = convnet().half()
    result = convert(model, IMAGE | {"dtype": "float16"}, precision="fp16")
    assert result.report.status == "succeeded", result.report.failure
    assert result.report.outputs[0].dtype == "float16"
    assert "kept-in-float32" not in result.warnings
    x = torch.randn(1, 3, 16, 16).half()
    assert result.run(x=x)["output"].dtype == np.float16
    other = convert(
        nn.Linear(16, 2).half(),
        X | {"dtype": "float16"},
        precision="bf16",
        tolerance={"rtol": 0.01, "atol": 0.01},
    )
    assert "No layer is in bf16" in other.warnings["kept-in-float32"].summary


def test_onnx_runtime_loads_a_linear_layer_after_a_transposed_batch(convert):
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.cell, self.head = nn.LSTM(16, 8, batch_first=True), nn.Linear(8, 16)

        def forward(self, x: Tensor) -> Tensor:
            return self.head(self.cell(x)[0])

    result = convert(model := Recurrent(), "x:2x3x16", precision="fp16")
    x = torch.randn(2, 3, 16)
    np.testing.assert_allclose(result.run(x=x)["output"], model(x).detach(), atol=0.01)


def test_an_epsilon_still_guards_against_zero(convert):
    class Normalises(nn.Module):
        def forward(self, x: Tensor) -> Tensor:
            return (nn.functional.normalize(x) + x * (x.square().mean() + 1e-12).rsqrt()).tanh()

    result = convert(Normalises(), X, precision="fp16")
    runner = Simulation(ir.load(result.out / "model.onnx"), result.out / "simulated.onnx")
    assert not runner.run({"x": np.zeros([2, 16], np.float32)})["output"].any()


def test_an_offset_does_not_excuse_a_result_that_is_rounded_flat(convert):
    class Offset(nn.Module):
        def forward(self, x: Tensor) -> Tensor:
            return x.tanh() + 288  # offsets

    assert kept(convert(model := Offset(), X, precision="bf16")) == {
        (line_of(model, "offsets"), "accuracy")
    }


def test_a_model_that_cannot_be_run_is_not_lowered_unchecked(convert, tmp_path):
    text = "g (float[2,16] x) => (float[2,16] y) { y = acme.Thing(x) }"
    file = making.onnx_file(text, tmp_path / "m.onnx", domains=', "acme": 1')
    result = convert(file, precision="fp16")
    assert (result.code, result.report.artifacts) == ("validation-required", [])
