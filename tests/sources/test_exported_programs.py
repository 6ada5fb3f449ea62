"""Programs from torch.export, and samples, in the forms that people save them."""

import numpy as np
import onnx
import pytest
import torch
from torch import nn
from torch.ao import quantization
from torch.nn import functional

from tests import making
from tests.in_process import converted, follow, succeeded
from tests.small_transformers import small_model


class Applied(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.linear = function, nn.Linear(4, 4)

    def forward(self, x):
        return self.function(self.linear(x))


def branch(x):
    return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))


def repeat(x):
    return torch.while_loop(lambda n, _: n < 3, lambda n, y: (n + 1, y * 2), (torch.tensor(0), x))[
        1
    ]


def without_gradients(x):
    with torch.no_grad():
        return x.tanh()


def masked_row(x):
    mask = torch.tensor([[True, False], [False, False]])
    return functional.scaled_dot_product_attention(x[None], x[None], x[None], mask)


def operators(result):
    return [node.op_type for node in onnx.load(result.out / "model.onnx").graph.node]


@pytest.mark.parametrize("function", [branch, repeat, without_gradients, masked_row])
def test_the_lifter_takes_a_program(function, tmp_path):
    model, x = Applied(function).eval().requires_grad_(False), torch.randn(2, 4)
    result = succeeded(making.exported(model, tmp_path / "model.pt2", x))
    assert [attempt.route for attempt in result.report.attempts] == ["lifter"]
    for given in (x * 9, x * -9):
        np.testing.assert_allclose(*result.run(x=given).values(), model(given), atol=1e-5)


def test_an_autocast_region_computes_in_its_type(tmp_path):
    def product(x):
        with torch.autocast("cpu", torch.bfloat16):
            return (x @ x.T).float()

    file = making.exported(Applied(product).eval(), tmp_path / "model.pt2", torch.randn(2, 4))
    assert succeeded(file).report.checks[0].tolerance.rtol == 8e-2


@pytest.mark.long
def test_a_transformers_program_loads_in_the_sandbox_and_is_as_lean_as_its_folder(
    convert, tmp_path
):
    model, ids = small_model("BertModel"), torch.randint(100, (2, 5))
    model.save_pretrained(tmp_path / "model")
    given, free = (
        (ids, ids.clamp(0, 1), ids * 0),
        {0: torch.export.Dim.AUTO, 1: torch.export.Dim.AUTO},
    )
    file = making.exported(model, tmp_path / "model.pt2", *given, dynamic_shapes=[free] * 3)
    sizes = {"shape": [2, 5], "min_shape": [2, 2], "max_shape": [4, 16], "dtype": "int64", "low": 0}
    highs = {"input_ids": 119, "attention_mask": 1, "token_type_ids": 1}
    result = convert(file, *(sizes | {"name": name, "high": high} for name, high in highs.items()))
    assert [output.name for output in result.report.outputs] == [
        "last_hidden_state",
        "pooler_output",
    ]
    assert len(operators(result)) <= 1.1 * len(operators(succeeded(tmp_path / "model")))


@pytest.mark.parametrize(("dtype", "rtol"), [(torch.float16, 1e-2), (torch.bfloat16, 8e-2)])
def test_a_model_in_halves_needs_nothing_in_the_spec(dtype, rtol, tmp_path, tensorrt):
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.GroupNorm(2, 4), nn.MaxPool2d(2)).eval().to(dtype)
    file = making.exported(model, tmp_path / "model.pt2", torch.randn(1, 3, 8, 8).to(dtype))
    report = succeeded(file, target="tensorrt").report
    assert {report.inputs[0].dtype, report.outputs[0].dtype} == {str(dtype).removeprefix("torch.")}
    assert report.checks[0].tolerance.rtol == rtol


def test_live_observers_are_named_and_the_hint_leads_to_qdq(tmp_path):
    model, x = nn.Sequential(quantization.QuantStub(), nn.Linear(4, 3)), torch.randn(64, 4)
    model.qconfig = quantization.get_default_qat_qconfig("qnnpack")
    (model := quantization.prepare_qat(model))(x)
    failure = converted(making.traced(model.eval(), tmp_path / "on.pt", x)).report.failure
    assert failure.code == "stateful-model"
    follow(failure.hints[0], model=model, torch=torch)
    assert "QuantizeLinear" in operators(succeeded(making.traced(model, tmp_path / "off.pt", x)))


def test_tensor_subclasses_are_named_and_the_hint_converts(convert, tmp_path):
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    model, x = nn.Sequential(nn.Linear(32, 8)).eval(), torch.randn(2, 32)
    quantize_(model, Int8WeightOnlyConfig())
    wanted = model(x).detach()
    failure = convert(making.exported(model, tmp_path / "own.pt2", x)).report.failure
    program = follow(failure.hints[0], model=model, torch=torch, example=(x,))["program"]
    torch.export.save(program, file := tmp_path / "plain.pt2")
    np.testing.assert_allclose(*convert(file).run(input=x).values(), wanted, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "save", "count"),
    [
        ("x.npy", lambda x, file: np.save(file, x), 1),
        ("x.pt", torch.save, 1),
        ("x.pt", lambda x, file: torch.save({"input": x}, file), 1),
        ("x.pt", lambda x, file: torch.save([(x,), (x + 1,), (x[:2] * 2,)], file), 3),
    ],
)
def test_samples_are_read_as_numpy_and_torch_save_them(linear, tmp_path, name, save, count):
    save(torch.randn(2, 4), file := tmp_path / name)
    trials = succeeded(linear, file).report.checks[0].trials
    assert sum(trial.label.startswith("sample") for trial in trials) == count


def test_a_pickled_object_among_samples_is_not_loaded(linear, tmp_path):
    torch.save(nn.ReLU(), file := tmp_path / "x.pt")
    assert "samples" in converted(linear, file).report.failure.cause
