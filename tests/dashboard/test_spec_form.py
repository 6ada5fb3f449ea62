"""Between a spec and the form's fields."""

import pytest

from app.dashboard.spec_form import Offered, SpecForm
from modelkiln import Spec

X = {"inputs[0].name": "x", "inputs[0].shape": "2x4"}


def sent(form):
    """As a browser sends it."""
    cells = {
        f"{table}[{index}].{column}": text
        for table, rows in form.rows.items()
        for index, row in enumerate(rows)
        for column, text in row.items()
    }
    return SpecForm.typed(form.values | cells)


def test_a_spec_comes_back_unchanged():
    ranged = {"shape": [2, 3], "min_shape": [1, 3], "max_shape": [4, 3], "axes": ["batch", None]}
    constants = ["nearest", "3", "True", "", " a", "a\nb", None, False, 0, 2.0, [1, {"a": 2}]]
    spec = {
        "inputs": [
            {"name": "a.0", "low": 0, "high": 1e-7, **ranged},
            {"name": "count", "shape": [], "dtype": "int64", "low": -3, "high": 0},
            {"name": "past", "shape": [8], "max_shape": [16], "axes": ["past"], "multiple_of": [4]},
            {"name": "mask", "shape": [10], "min_shape": [9], "max_shape": [20]}
            | {"axes": ["past + batch"], "values": "mask"},
            {
                "name": "at",
                "shape": [2],
                "axes": ["min(a, b)"],
                "values": "indices",
                "into": "past",
            },
        ],
        "constants": {f"c{index}": value for index, value in enumerate(constants)},
        "method": "encode",
        "state": "explicit",
        "target": "onnx",
        "precision": "int8",
        "accuracy": {"top1": 0.98, "error": 0.1},
        "bundles": ["triton"],
        "repairs": "none",
        "cache": False,
        "max_repair_nodes": 7,
        "tolerance": {"rtol": 0.0, "atol": 1e-05},
        "require_validation": True,
        "opset": 17,
        "output_names": ["a, b", "c"],
        "name": "a name",
        "labels": {"a=b": "c", "empty": ""},
    }
    back = sent(SpecForm.of(spec)).spec(Offered(), has_samples=False)
    assert back.model_dump_json() == Spec.model_validate(spec).model_dump_json()


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("True", True),
        ("true", True),
        ("None", None),
        (".5", 0.5),
        ("(2, 2)", [2, 2]),
        ("'3'", "3"),
        ("bilinear", "bilinear"),
        ("NaN", "NaN"),
        ("{1, 2}", "{1, 2}"),
        ('"\\ud800"', '"\\ud800"'),
        pytest.param("[" * 5000, "[" * 5000, id="deep"),
    ],
)
def test_a_constant_is_read_as_python_or_json_or_else_as_text(text, value):
    form = SpecForm.typed(X | {"constants[0].key": "c", "constants[0].value": text})
    assert form.spec(Offered(), has_samples=False).constants == {"c": value}


@pytest.mark.parametrize(
    ("typed", "field", "says"),
    [
        ({"inputs[0].shape": ""}, "inputs[0].shape", "give the usual shape"),
        ({"inputs[0].shape": "1x3x?x?"}, "inputs[0].shape", "in place of each ?"),
        ({"inputs[0].shape": "Nx3"}, "inputs[0].shape", "not a size"),
        ({"inputs[0].name": ""}, "inputs[0].name", "is required"),
        ({"inputs[0].min_shape": "4"}, "inputs[0].min_shape", "has 1 axes"),
        ({"inputs[0].multiple_of": "1x3"}, "inputs[0].shape", "“Multiples of” has 3"),
        ({"inputs[0].multiple_of": "4"}, "inputs[0].multiple_of", "has 1 axes"),
        ({"inputs[0].values": "offsets"}, "inputs[0].values", "need a bound"),
        ({"inputs[0].values": "indices", "inputs[0].into": "n"}, "inputs[0].into", "no axis"),
        ({"inputs[0].axes": "a, a + b"}, "inputs[0].axes", "no axis is named 'b'"),
        ({"inputs[0].low": "0"}, "inputs[0].high", "both “Lowest value” and “Highest value”"),
        ({"inputs[0].low": "zero", "inputs[0].high": "1"}, "inputs[0].low", "number"),
        ({"inputs[7].name": "x", "inputs[7].shape": "1"}, "inputs[1].name", "two inputs"),
        ({"tolerance.rtol": "0.1"}, "tolerance.atol", "is required"),
        ({"output_names": "a\r\na"}, "output_names", "two tensors"),
        ({"pool": "my pool"}, "pool", "letters, digits"),
        ({"more": "opset: 17"}, "more", "a field of its own"),
        ({"more": "engine: {speed: 1}"}, "more", "at engine.speed: unknown field"),
        ({"more": "callback: {url: a}"}, "more", "only the API"),
        ({"constants[0].value": "1"}, "constants[0].key", "is required"),
        ({"labels[0].key": "a", "labels[1].key": "a"}, "labels[1].key", "twice"),
        ({"labels[0].key": "a.b", "labels[0].value": "c" * 2000}, "labels[0].value", "at most"),
    ],
)
def test_an_error_is_laid_at_its_field(typed, field, says):
    form = SpecForm.typed(X | typed)
    assert form.spec(Offered(), has_samples=False) is None
    assert list(form.errors) == [field]
    assert says in form.errors[field]


@pytest.mark.parametrize(
    "typed", [{"values": "samples"}, {"max_shape": "8x4"}, {"dtype": "float16"}, {"name": "image"}]
)
def test_what_is_said_of_an_input_is_not_dropped_because_samples_give_the_shapes(typed):
    first = SpecForm.of({"inputs": [{"name": "x", "shape": None, "dtype": "float32"}]})
    offered, form = Offered(first.rows["inputs"]), sent(first)
    assert form.spec(offered, has_samples=True).inputs is None
    form.rows["inputs"][0] |= typed
    assert (form.spec(offered, has_samples=True), list(form.errors)) == (None, ["inputs[0].shape"])


@pytest.mark.parametrize(("largest", "is_kept"), [(None, False), ([8, 4], True)])
def test_samples_stand_for_a_shape_that_the_file_offered_but_not_for_its_range(largest, is_kept):
    first = SpecForm.of({"inputs": [{"name": "x", "shape": [1, 4], "max_shape": largest}]})
    spec = sent(first).spec(Offered(first.rows["inputs"]), has_samples=True)
    assert (spec.inputs is not None) == is_kept


def test_removing_a_row_keeps_the_others():
    form = SpecForm.typed(X | {"inputs[1].name": "y", "inputs[1].shape": "5"})
    form.edit("remove:inputs:0")
    assert [(i.name, i.shape) for i in form.spec(Offered(), has_samples=False).inputs] == [
        ("y", [5])
    ]


@pytest.mark.parametrize(
    ("typed", "field"),
    [
        ({"target": "dlc", "precision": "fp16"}, "precision"),
        ({"target": "executorch", "bundles.device": "on"}, "bundles"),
        ({"target": "dlc", "inputs[0].max_shape": "8x4"}, "inputs[0].max_shape"),
        ({"precision": "fp16", "accuracy.top1": "0.9"}, "accuracy.top1"),
        ({"precision": "int8", "accuracy.cosine": "2"}, "accuracy.cosine"),
    ],
)
def test_what_the_target_or_the_precision_does_not_take_is_shown_at_its_field(typed, field):
    form = SpecForm.typed(X | typed)
    assert (form.spec(Offered(), has_samples=False), list(form.errors)) == (None, [field])
