"""The comparison, given candidates that are known to be right or wrong."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from modelkiln.contracts.refusal import Refusal
from modelkiln.contracts.spec import Tolerance
from modelkiln.runners.onnx_runtime import OnnxRuntimeRunner
from modelkiln.verify import channels, rows
from modelkiln.verify.checker import Checker
from modelkiln.verify.compare import applied, compare
from modelkiln.verify.references import Reference
from tests import making

DEFAULT = applied(None)
NAN, INF = np.nan, np.inf


@pytest.mark.parametrize(
    ("got", "wanted", "agrees"),
    [
        ([1.001], [1.0], True),
        ([1.002], [1.0], False),
        ([100, 0.009], [100, 0], True),
        ([100, 0.011], [100, 0], False),
        ([2e-4], [1e-4], False),  # small outputs get a small tolerance
        ([5e-7], [0], True),
        ([NAN, INF, 1], [NAN, INF, 1], True),
        ([NAN], [0], False),
        ([0], [NAN], False),
        ([-INF], [INF], False),
        ([INF, 5], [INF, 1], False),  # an infinity does not widen the tolerance
        ([], [], True),
    ],
)
def test_the_default_tolerance(got, wanted, agrees):
    assert compare(np.float32(got), np.float32(wanted), DEFAULT).agrees is agrees


def test_a_given_tolerance_is_absolute():
    tolerance = applied(Tolerance(rtol=0, atol=0.5))
    assert compare(np.float32([1e6, 0.4]), np.float32([1e6, 0]), tolerance).agrees
    assert not compare(np.float32([1e6, 0.6]), np.float32([1e6, 0]), tolerance).agrees


@given(st.integers(0, 599_999), st.sampled_from([np.float32, np.int64]))
def test_one_wrong_element_is_found_wherever_it_is(position, dtype):
    wanted = np.ones(600_000, dtype)
    got = wanted.copy()
    got[position] = 2
    assert compare(got, wanted, DEFAULT).differing.tolist() == [position]


def scaled(got, wanted, precision="fp16"):
    """Whether they agree, where the other test inputs are like this one."""
    [scales, *_] = channels.measure([wanted] * 8)
    return compare(got, wanted, applied(None, precision), scales).agrees


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_a_small_channel_beside_large_ones_has_its_own_scale(axis):
    wanted = np.random.default_rng(0).uniform(0, 640, (5, 5, 5)).astype(np.float32)
    score, box = ((slice(None),) * axis + (index,) for index in (4, 0))
    wanted[score] /= 640
    got = wanted.copy()
    got[box] += 2
    assert scaled(got, wanted)
    got[score] += 0.05
    assert not scaled(got, wanted)


def test_a_logit_that_happens_to_be_small_keeps_the_scale_of_the_others():
    results = list(np.random.default_rng(0).standard_normal((12, 1, 1000), np.float32))
    for wanted, scales in zip(results, channels.measure(results), strict=True):
        assert compare(wanted + 0.005, wanted, applied(None, "fp16"), scales).agrees


def test_an_output_that_is_tiny_on_every_input_is_still_compared():
    wanted = np.float32([1e-9, 2e-9])
    assert not scaled(wanted * 2, wanted, "fp32")


def test_rows_are_paired_around_those_that_came_or_went():
    wanted = np.arange(300).reshape(100, 3)
    got = np.insert(np.delete(wanted, [10, 11, 99], 0), 40, [-1, -1, -1], 0)
    assert np.flatnonzero(rows.unpaired(got, wanted, 0, 0)[:, 0]).tolist() == [10, 11, 42, 99]
    assert rows.unpaired(got[:, :2], wanted, 0, 0) is None


@pytest.mark.parametrize(
    ("body", "kind", "code"),
    [
        ("y = Transpose(x)", "float", "shape-mismatch"),
        ("y = Cast<to=11>(x)", "double", "type-mismatch"),
        ("y = Neg(x)", "float", "value-mismatch"),
        ("s = Constant<value_ints=[7]>() y = Reshape(x, s)", "float", "run-failed"),
    ],
)
def test_each_kind_of_disagreement_has_its_code(tmp_path, body, kind, code):
    x = np.ones((20, 3), np.float32)
    path = making.onnx_file(f"g (float[A,B] x) => ({kind}[] y) {{ {body} }}", tmp_path / "m.onnx")
    checker = Checker([Reference("usual", {"x": x}, {(): x})], ["y"], DEFAULT)
    with pytest.raises(Refusal) as caught:
        checker.check(OnnxRuntimeRunner(path), "verify")
    assert caught.value.code == code
    assert "x [20, 3]" in caught.value.cause


def sparse_scores_beside_boxes(rng):
    scores = rng.random((50, 80)) * (rng.random((50, 80)) < 0.3)
    return np.hstack([rng.uniform(0, 1280, (50, 4)), scores])


def boxes_and_then_scores(rng):
    count = rng.integers(4, 32)
    return np.hstack([rng.uniform(2, 1280, 4 * count), rng.random(count)])


@pytest.mark.parametrize("layout", [sparse_scores_beside_boxes, boxes_and_then_scores])
def test_scores_have_their_own_scale_however_they_are_joined_to_boxes(layout):
    rng = np.random.default_rng(0)
    results = [np.float32(layout(rng)) for _ in range(12)]
    for wanted, scales in zip(results, channels.measure(results), strict=True):
        assert compare(wanted + 0.05 * (wanted > 1), wanted, DEFAULT, scales).agrees
        assert not compare(wanted + 0.05 * (wanted < 1), wanted, DEFAULT, scales).agrees
