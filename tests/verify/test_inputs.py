"""Where shapes come from, and how inputs and outputs are named."""

from typing import NamedTuple

import numpy as np
import onnx
import pytest
import torch
from torch import Tensor, nn

from tests import making
from tests.making import FREE_X, X

ONES = np.ones((2, 4), np.float32)


class Lookup(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(50, 4)

    def forward(self, ids: Tensor, gain: Tensor) -> Tensor:
        return self.table(ids) * gain


def shapes(report):
    return [(item.name, item.shape, item.dtype) for item in report.inputs]


def test_a_trace_tells_its_own_shapes_and_types(convert, tmp_path):
    example = torch.zeros(2, 5, dtype=torch.int64), torch.tensor(1.0)
    path = making.traced(Lookup().eval(), tmp_path / "m.pt", *example)
    assert shapes(convert(path).report) == [("ids", [2, 5], "int64"), ("gain", [], "float32")]
    given = convert(path, {"name": "a", "shape": [1, 9], "high": 49}, {"name": "b", "shape": []})
    assert given.code is None
    assert shapes(given.report)[0] == ("a", [1, 9], "int64")


def test_a_scripted_model_needs_shapes(convert):
    failure = convert(Lookup()).report.failure
    assert failure.code == "input-shapes-needed"
    assert "'ids', 'gain'" in failure.cause


def test_samples_give_the_range_and_are_tested(convert):
    samples = {
        "0/gain": np.ones(4),
        "0/ids": np.array([[3, 40]]),
        "1/gain": np.ones(4),
        "1/ids": np.array([[5, 6, 7, 8]]),
    }
    report = convert(Lookup(), samples=samples).report
    ids = report.inputs[0]
    assert (ids.name, ids.min_shape, ids.max_shape) == ("ids", [1, 2], [1, 4])
    assert (report.domain[0].low, report.domain[0].high) == (0, 49)  # and not only the samples'
    assert {"sample 0", "sample 1"} <= {trial.label for trial in report.checks[0].trials}


def test_one_more_axis_makes_a_stack_of_samples(convert, linear):
    report = convert(linear, X, samples={"x": np.zeros((3, 2, 4))}).report
    assert sum(trial.label.startswith("sample") for trial in report.checks[0].trials) == 3


@pytest.mark.parametrize(
    ("samples", "says"),
    [
        ({"y": ONES}, "['y']"),
        ({"x": np.ones((9, 4))}, "[9, 4]"),
        ({"x": np.array([{}], dtype=object)}, "not an array of real numbers"),
        ({"x": np.array(["a"])}, "real numbers"),
    ],
)
def test_wrong_samples_are_refused(convert, linear, samples, says):
    result = convert(linear, FREE_X, samples=samples)
    assert result.code == "bad-samples"
    assert says in result.report.failure.cause


def test_a_free_batch_with_no_range_is_fixed_with_a_warning(convert, tmp_path):
    text = "g (float[N,4] x) => (float[N,4] y) { y = Relu(x) }"
    result = convert(making.onnx_file(text, tmp_path / "m.onnx"))
    assert shapes(result.report) == [("x", [1, 4], "float32")]
    assert "free-axis-fixed" in result.warnings
    result = convert(making.onnx_file(text.replace("4", "L"), tmp_path / "m.onnx"))
    assert result.code == "input-shapes-needed"


def test_onnx_inputs_bind_by_name_where_the_names_match(convert, tmp_path):
    text = "g (float[1] a, float[1] b) => (float[1] y) { y = Sub(a, b) }"
    path, one = making.onnx_file(text, tmp_path / "m.onnx"), np.ones(1, np.float32)
    result = convert(path, {"name": "b", "shape": [1]}, {"name": "a", "shape": [1]})
    assert result.run(a=one * 5, b=one)["y"] == 4
    result = convert(path, {"name": "y", "shape": [1]}, {"name": "q", "shape": [1]})
    assert result.run(y=one * 5, q=one)["y_out"] == 4


def test_a_program_gives_its_bounds_as_the_range(convert, tmp_path):
    free = ({0: torch.export.Dim("batch", min=1, max=16)},)
    path = making.exported(
        nn.Linear(4, 3), tmp_path / "m.pt2", torch.zeros(2, 4), dynamic_shapes=free
    )
    result = convert(path)
    [item] = result.report.inputs
    assert (item.min_shape, item.shape, item.max_shape) == ([1, 4], [2, 4], [16, 4])
    assert result.run(input=np.ones((11, 4), np.float32))["output"].shape == (11, 3)


class Keywords(nn.Module):
    def forward(self, pair, count, *, gain):
        return {"sum": (pair[0] - pair[1]) * gain + count}


def test_a_program_with_nested_and_keyword_arguments_converts(convert, tmp_path):
    pair, gain = [torch.zeros(2), torch.ones(2)], {"gain": torch.ones(1)}
    result = convert(making.exported(Keywords(), tmp_path / "m.pt2", pair, 7, kwargs=gain))
    feed = {"pair.0": np.float32([5, 6]), "pair.1": np.float32([1, 1]), "gain": np.float32([2])}
    assert result.run(**feed)["sum"].tolist() == [15, 17]


class Pair(NamedTuple):
    left: Tensor
    right: Tensor


class Nested(nn.Module):
    def forward(
        self,
        scale: float,
        batch: dict[str, Tensor],
        pair: Pair,
        mode: str = "add",
        mask: Tensor | None = None,
    ) -> tuple[Pair, int, Tensor | None]:
        total = batch["a.b"] * scale + (pair.left if mode == "add" else -pair.left)
        return Pair(total, pair.right), total.shape[0], mask


def test_nested_arguments_constants_defaults_and_results(convert):
    names = ["batch.a.b", "pair.right", "pair.left"]
    result = convert(Nested(), *(FREE_X | {"name": n} for n in names), constants={"scale": 3})
    outputs = result.run(**{name: ONES * (index + 1) for index, name in enumerate(names)})
    assert {name: value.flat[0] for name, value in outputs.items()} == {
        "output_0.left": 6,
        "output_0.right": 2,
        "output_1": 2,
    }
    assert [(o.dtype, o.shape) for o in result.report.outputs][-1] == ("int64", [])


@pytest.mark.parametrize(
    ("names", "constants", "says"),
    [
        (["batch.a"], {"scale": 1}, "nothing for the argument 'pair'"),
        (["batch.a", "pair.0", "pair.1"], {}, "nothing for the argument 'scale'"),
        (["batch.a", "pair.0", "pair.1"], {"scale": "big"}, "takes float"),
        (["batch.a", "pair.0", "pair.1"], {"scales": 1}, "no argument 'scales'"),
        (["batch", "pair.0", "pair.1"], {"scale": 1}, "Dict[str, Tensor]"),
        (["batch.a", "pair.0", "pair.1", "m", "n"], {"scale": 1}, "left for the input 'n'"),
    ],
)
def test_a_spec_that_does_not_fit_the_signature_says_how(convert, names, constants, says):
    result = convert(Nested(), *(X | {"name": name} for name in names), constants=constants)
    assert result.code == "spec-mismatch"
    assert says in result.report.failure.cause


@pytest.mark.parametrize(
    ("case", "names"),
    [("traced_dict_result", ["out", "aux"]), ("plain_named_tuple_result", ["mean", "spread"])],
)
def test_outputs_take_keys_and_fields(convert_case, case, names):
    result = convert_case(case)
    assert [output.name for output in result.report.outputs] == names
    assert [output.name for output in onnx.load(result.out / "model.onnx").graph.output] == names


class Passing(nn.Module):
    def forward(self, x: Tensor, unused: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        y = x * 2
        return x, y, y


def test_unused_inputs_and_repeated_outputs_keep_their_places(convert):
    result = convert(Passing(), X | {"name": "0"}, X, output_names=["a", "b", "c"])
    outputs = result.run(**{"0": ONES, "x": ONES})
    assert {name: value.flat[0] for name, value in outputs.items()} == {"a": 1, "b": 2, "c": 2}
    assert convert(Passing(), X | {"name": "0"}, X, output_names=["a"]).code == "spec-mismatch"


def test_inspecting_suggests_a_spec_with_null_for_what_is_unknown(converter, linear, tmp_path):
    assert converter.inspect(linear).suggested_spec == {
        "inputs": [{"name": "input", "shape": [2, 4], "dtype": "float32"}]
    }
    spec = converter.inspect(making.scripted(Nested(), tmp_path / "m.pt")).suggested_spec
    assert [item["name"] for item in spec["inputs"]] == ["batch.KEY", "pair.0", "pair.1"]
    assert (spec["inputs"][0]["shape"], spec["constants"]) == (None, {"scale": None})
