"""Corners of .pt2 and ONNX uploads, of the tolerance, and of where the results go."""

import numpy as np
import onnx
import pytest
import torch
from torch import nn
from torch.export import Dim

from modelkiln import Input
from modelkiln.contracts.domain import ValueRange
from modelkiln.targets.input_ranges import value_range
from modelkiln.verify.compare import applied, compare
from tests import making
from tests.making import FREE_X, X

ONES = np.ones((2, 4), np.float32)
RELU = "g (float[2, 4] x) => (float[2, 4] y) { y = Relu(x) }"


def named(*names):
    return [X | {"name": name} for name in names]


class Difference(nn.Module):
    def forward(self, a, b):
        return a - b


class Keyed(nn.Module):
    def forward(self, batch):
        return batch["a"] - batch["b"]


class Configured(nn.Module):
    def forward(self, x, options):
        return x * options["scales"][1] + options["shift"]


class Grouped(nn.Module):
    def forward(self, x, weights):
        return x.view(-1, 4).sum(1) * weights


class WithConstants(nn.Module):
    def forward(self, x):
        return x + 1, 3, None, 0.5, True


@pytest.mark.parametrize(("names", "value"), [(("b", "a"), -2), (("p", "q"), 2)])
def test_pt2_inputs_bind_by_name_or_else_by_position(convert, tmp_path, names, value):
    model = making.exported(Difference(), tmp_path / "m.pt2", torch.ones(2, 4), torch.ones(2, 4))
    result = convert(model, *named(*names))
    assert [item.name for item in result.report.inputs] == list(names)
    assert (result.run(**{names[0]: 3 * ONES, names[1]: ONES})["output"] == value).all()


def test_pt2_parts_bind_by_key(convert, tmp_path):
    batch = {"a": torch.ones(2, 4), "b": torch.ones(2, 4)}
    model = making.exported(Keyed(), tmp_path / "m.pt2", batch)
    result = convert(model, *named("given.b", "given.a"))
    assert (result.run(**{"given.a": 3 * ONES, "given.b": ONES})["output"] == 2).all()
    result = convert(model, *named("given.a", "given.c"))
    assert result.code == "spec-mismatch"
    assert "batch.a, batch.b" in result.report.failure.cause


def test_pt2_nested_constants_may_be_repeated_but_not_changed(convert, tmp_path):
    options = {"scales": [2, 3], "shift": 0.5}
    model = making.exported(Configured(), tmp_path / "m.pt2", torch.ones(2, 4), options)
    assert (convert(model, X, constants={"options": options}).run(x=ONES)["output"] == 3.5).all()
    result = convert(model, X, constants={"options": options | {"scales": [2, 4]}})
    assert result.code == "spec-mismatch"
    assert "options.scales.1=4" in result.report.failure.cause


def test_pt2_derived_dimension_keeps_its_range(convert, tmp_path):
    n = Dim("n", min=2, max=6)
    example, free = (torch.ones(12), torch.ones(3)), ({0: 4 * n}, {0: n})
    result = convert(making.exported(Grouped(), tmp_path / "m.pt2", *example, dynamic_shapes=free))
    assert [item.ranges() for item in result.report.inputs] == [[(8, 12, 24)], [(2, 3, 6)]]
    got = result.run(x=np.ones(20, np.float32), weights=np.arange(5, dtype=np.float32))
    assert got["output"].tolist() == [0, 4, 8, 12, 16]


def test_pt2_constant_outputs_become_scalars(convert, tmp_path):
    model = making.exported(WithConstants(), tmp_path / "m.pt2", torch.ones(2, 4))
    tensor, *numbers = convert(model).run(x=ONES).values()
    assert (tensor == 2).all()
    assert [(number.dtype.kind, number.tolist()) for number in numbers] == [
        ("i", 3),
        ("f", 0.5),
        ("b", True),
    ]


@pytest.mark.parametrize("filler", [-1e4, -1e9, np.finfo(np.float32).min, -np.inf, 1e9])
def test_a_masks_filler_does_not_widen_the_tolerance(filler):
    wanted = np.array([filler, 2, 0, filler], np.float32)
    assert compare(wanted + np.float32(1e-4), wanted, applied(None)).agrees
    assert compare(wanted + np.float32(0.01), wanted, applied(None)).differing.tolist() == [1, 2]


def test_a_large_value_that_is_no_filler_does_widen_it():
    wanted = np.array([2e4, 2, 0], np.float32)
    assert compare(wanted + 1, wanted, applied(None)).agrees


@pytest.mark.parametrize(
    "given", [X | {"shape": [2, 5]}, X | {"shape": [8]}, FREE_X, X | {"dtype": "float16"}]
)
def test_a_spec_that_does_not_fit_an_onnx_file(convert, tmp_path, given):
    result = convert(making.onnx_file(RELU, tmp_path / "m.onnx"), given)
    assert result.code == "spec-mismatch"
    assert "'x' is float32[2, 4]" in result.report.failure.cause


def test_an_onnx_dimension_of_minus_one_is_free(convert, tmp_path):
    model = making.onnx_file(RELU.replace("2, 4", "-1, 4"), tmp_path / "m.onnx")
    got = convert(model, FREE_X).run(x=np.full((7, 4), -1, np.float32))
    assert got["y"].tolist() == [[0] * 4] * 7


def test_the_default_domain_may_be_called_ai_onnx(convert, tmp_path):
    model = onnx.load(path := making.onnx_file(RELU, tmp_path / "m.onnx", opset=17))
    model.opset_import[0].domain = model.graph.node[0].domain = "ai.onnx"
    onnx.save(model, path)
    result = convert(path)
    assert result.report.model.opset == 17
    assert result.report.stage("verify").status == "succeeded"
    assert (result.run(x=-ONES)["y"] == 0).all()


def test_a_repeated_onnx_output_gets_a_name_of_its_own(convert, tmp_path):
    text = "g (float[2, 4] x) => (float[2, 4] y, float[2, 4] y) { y = Neg(x) }"
    result = convert(making.onnx_file(text, tmp_path / "m.onnx"))
    got = result.run(x=ONES)
    assert list(got) == [output.name for output in result.report.outputs]
    assert [value.tolist() for value in got.values()] == [(-ONES).tolist()] * 2


def test_a_bfloat16_output_is_checked(convert, tmp_path):
    text = "g (float[2, 4] x) => (bfloat16[2, 4] y) { y = Cast<to = 16>(x) }"
    report = convert(making.onnx_file(text, tmp_path / "m.onnx")).report
    assert (report.outputs[0].dtype, len(report.checks)) == ("bfloat16", 1)


def test_onnx_dropout_is_random_only_in_training_mode(convert, tmp_path):
    text = """g (float[2, 4] x) => (float[2, 4] y) <float ratio = {0.5}, bool training = {MODE}> {
        y = Dropout(x, ratio, training)
    }"""
    result = convert(making.onnx_file(text.replace("MODE", "1"), tmp_path / "m.onnx"))
    assert (result.code, result.report.failure.op) == ("random-output", "Dropout")
    result = convert(making.onnx_file(text.replace("MODE", "0"), tmp_path / "m.onnx"))
    assert (result.run(x=ONES)["y"] == 1).all()


def test_a_sparse_initializer_is_refused_by_name(convert, tmp_path):
    path = making.onnx_file(RELU.replace("Relu(x)", "Add(x, w)"), tmp_path / "m.onnx")
    values = onnx.numpy_helper.from_array(np.ones(1, np.float32), "w")
    places = onnx.numpy_helper.from_array(np.array([2]))
    model = onnx.load(path)
    model.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(values, places, [4]))
    onnx.save(model, path)
    failure = convert(path).report.failure
    assert failure.code == "invalid-onnx"
    assert "'w'" in failure.cause
    assert "Sparse initializers" in failure.hints[0]


def test_a_shape_tensors_values_span_the_samples_and_the_bounds():
    size = Input(name="size", shape=[2], dtype="int64")
    samples = [{"size": np.array(values)} for values in ([4, 6], [3, 8], [5, 2])]
    assert value_range(size, ValueRange.of(size), samples) == [[3, 2], [4, 6], [5, 8]]
    bounded = Input(name="size", shape=[2], dtype="int64", low=1, high=9)
    assert value_range(bounded, ValueRange.of(bounded), samples) == [[1, 1], [4, 6], [9, 9]]


def test_a_shape_tensors_profile_comes_from_the_samples(convert, tensorrt, tmp_path):
    """The default values, 0 and 1, give no shape of eight elements, and would not build."""
    text = "g (float[8] x, int64[2] size) => (float[?, ?] y) { y = Reshape(x, size) }"
    samples = {"x": ONES.ravel(), "size": np.array([2, 4])}
    model = making.onnx_file(text, tmp_path / "m.onnx")
    inputs = {"name": "x", "shape": [8]}, {"name": "size", "shape": [2]}
    result = convert(model, *inputs, samples=samples, target="tensorrt")
    assert result.run(**samples)["y"].shape == (2, 4)
    assert (result.out / "model.engine").stat().st_size


class Pooled(nn.Module):
    def __init__(self):
        super().__init__()
        self.wide = nn.Linear(4, 128)  # large enough to stay out of the converter's round trip

    def forward(self, x):
        return self.wide(x).reshape(x.size(0), 2, 64).mean(2).softmax(1)


@pytest.mark.parametrize("opset", [13, 17])
def test_conversion_down_to_an_older_opset(convert, opset):
    result = convert(model := Pooled(), FREE_X, opset=opset)
    x = torch.randn(5, 4)
    np.testing.assert_allclose(result.run(x=x)["output"], model(x).detach(), atol=1e-6)
    saved = onnx.load(result.out / "model.onnx")
    onnx.checker.check_model(saved, full_check=True)
    assert {entry.domain: entry.version for entry in saved.opset_import}[""] == opset
    assert [value.name for value in saved.graph.input] == ["x"]
    assert [attempt.lost for attempt in result.report.attempts] == [None]
