import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from modelkiln import Input, Spec
from modelkiln.contracts.dimensions import ShapeRange
from modelkiln.contracts.parsing import SpecError, validate_spec
from tests.spec_text import parse_spec


def one_input(**fields):
    return {"inputs": [{"name": "x", "shape": [2, 4]} | fields]}


@pytest.mark.parametrize(
    ("spec", "field", "says"),
    [
        ({"taget": "onnx"}, "taget", "did you mean 'target'"),
        (one_input(max_shap=[2, 4]), "inputs[0].max_shap", "did you mean 'max_shape'"),
        (one_input(shape=[-1, 4]), "inputs[0].shape[0]", "min_shape and max_shape"),
        (one_input(shape=[True, 4]), "inputs[0].shape[0]", "integer"),
        (one_input(min_shape=[1]), "inputs[0].min_shape", "has 1 axes"),
        (one_input(min_shape=[3, 4]), "inputs[0].min_shape", "axis 0 is 3"),
        (one_input(max_shape=[2, 3]), "inputs[0].max_shape", "axis 1 is 3"),
        (one_input(max_shape=[2**20, 2**20]), "inputs[0].max_shape", "limit"),
        (one_input(dtype="f32"), "inputs[0].dtype", "float32"),
        (one_input(low=2, high=1), "inputs[0].low", "above high"),
        (one_input(low=0), "inputs[0].high", "both"),
        (one_input(low="a", high=1), "inputs[0].low", "number"),
        (one_input(dtype="uint8", low=0, high=256), "inputs[0].high", "uint8"),
        (one_input(dtype="int64", low=0.5, high=2), "inputs[0].low", "int64"),
        ({"inputs": one_input()["inputs"] * 2}, "inputs[1].name", "two inputs"),
        (one_input() | {"output_names": ["x"]}, "output_names", "two tensors"),
        (one_input(max_shape=[4, 8], axes=["n", "n"]), "inputs[0].axes", "range"),
        (
            {"target": "executorch", "precision": "fp16"},
            "precision",
            "takes fp32; fp16 is for tensorrt and onnx",
        ),
        ({"target": "dlc", "bundles": "triton"}, "bundles", "tensorrt and onnx"),
        (
            {"target": "dlc", "inputs": [{"name": "x", "shape": [1], "max_shape": [2]}]},
            "inputs[0].max_shape",
            "fixed shapes",
        ),
        ({"accuracy": {"cosine": 0.9}}, "accuracy", "is for int8"),
        ({"precision": "int8", "accuracy": {}}, "accuracy.cosine", "at least one"),
        ({"callback": {"url": "https://example.com"}}, "callback", "not available"),
        ({"opset": 7}, "opset", "9"),
        ({"tolerance": {"rtol": 0.1}}, "tolerance.atol", "required"),
        ({"name": "a\0b"}, "name", "control"),
    ],
)
def test_a_wrong_spec_names_the_field(spec, field, says):
    with pytest.raises(SpecError) as caught:
        parse_spec(json.dumps(spec))
    [error] = caught.value.errors
    assert error.field == field
    assert says in error.message


@pytest.mark.parametrize(
    "text",
    ["{", "[]", '{"cache": true, "cache": false}', '{"constants": {"a": NaN}}', "[" * 100_000],
    ids=["cut", "list", "repeated key", "nan", "deep"],
)
def test_text_that_is_not_one_json_object_is_refused(text):
    with pytest.raises(SpecError, match=r"^spec: "):
        parse_spec(text)


def test_deep_yaml_is_refused_before_the_rest_is_read():
    with pytest.raises(SpecError, match="the limit is 64 levels"):
        parse_spec("a: " + "[" * 65 + "@")
    assert parse_spec("constants: {a: " + "[" * 30 + "]" * 30 + "}").constants


def test_an_error_does_not_repeat_a_secret():
    with pytest.raises(SpecError) as caught:
        parse_spec('{"callback": {"secret": "whsec_private"}}')
    assert "whsec_private" not in str(caught.value)


def test_repairs_and_cache_are_accepted():
    spec = parse_spec('{"repairs": "all", "cache": false}')
    assert (spec.repairs, spec.cache) == ("all", False)


KEYS = st.sampled_from([*Spec.model_fields, *Input.model_fields])
SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4)
VALUES = st.recursive(SCALARS, lambda v: st.lists(v, max_size=3) | st.dictionaries(KEYS, v))


@given(st.dictionaries(KEYS, VALUES, max_size=2), st.dictionaries(KEYS, VALUES, max_size=2))
def test_any_json_is_either_refused_or_survives_a_round_trip(top, inner):
    try:
        spec = parse_spec(json.dumps(one_input(**inner) | top))
    except SpecError:
        return
    assert parse_spec(spec.model_dump_json()) == spec


def ranged(name, **fields):
    return Input(name=name, shape=[2, 8], min_shape=[1, 4], max_shape=[4, 16], **fields)


def test_axes_set_dimensions_apart_and_name_them():
    shapes = ShapeRange([ranged("a", axes=["batch", None]), ranged("b", axes=["batch", None])])
    assert [d.name for d in shapes.dynamic] == ["batch", "a_dim1", "b_dim1"]


def cached(**mask):
    past = {"name": "past", "shape": [4], "min_shape": [0], "max_shape": [60], "axes": ["past"]}
    new = {"name": "ids", "shape": [2], "min_shape": [1], "max_shape": [4], "axes": ["new"]}
    whole = {"name": "mask", "shape": [6], "min_shape": [1], "max_shape": [64]}
    return {"inputs": [past, new, whole | {"axes": ["past + new"]} | mask]}


def test_an_axis_that_is_a_sum_follows_its_terms():
    shapes = ShapeRange(validate_spec(cached()).inputs)
    past, new = shapes.dynamic
    assert shapes.shapes_at({past: 10, new: 3}) == {"past": [10], "ids": [3], "mask": [13]}


@pytest.mark.parametrize(
    ("spec", "says"),
    [
        (
            cached(max_shape=[60]),
            r"inputs\[2\].max_shape.*is 60.*inputs\[2\].axes.*64.*'past' is 60",
        ),
        (cached(axes=["past + nwe"]), r"inputs\[2\].axes.*did you mean 'new'"),
        (cached(multiple_of=[2]), r"inputs\[2\].min_shape.*multiple_of has 2"),
        (cached(axes=None, multiple_of=[0]), "multiple_of.*1 allows any size"),
        (cached(values="indices"), r"inputs\[2\].values.*`into` or `high`"),
        (cached(values="indices", into="pats"), r"inputs\[2\].into.*did you mean 'past'"),
        (cached(into="past"), r"inputs\[2\].into.*needs `values`"),
        (
            cached() | {"engine": {"profiles": [["past:8", "ids:1", "mask:8"]]}},
            r"makes that \[9, 9",
        ),
    ],
)
def test_a_relation_that_cannot_hold_names_its_fields(spec, says):
    with pytest.raises(SpecError, match=says):
        validate_spec(spec)


@pytest.mark.parametrize("name", ["batch-size", "height*width", "past_sequence_length + 1"])
def test_an_axis_may_have_the_name_that_an_exporter_gave_it(name):
    [item] = validate_spec({"inputs": [dict(ranged("a", axes=[name, None]))]}).inputs
    assert ShapeRange([item]).dynamic[0].name == name
