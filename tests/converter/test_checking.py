"""The comparison, given candidates that are known to be right or wrong."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from modelkiln.contracts.spec import Tolerance
from modelkiln.diagnose.refusal import Refusal
from modelkiln.verify.checking import Checker
from modelkiln.verify.compare import applied, compare
from modelkiln.verify.excuses import tie_warnings
from modelkiln.verify.references import Reference
from modelkiln.verify.runners import OnnxRuntimeRunner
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


@pytest.fixture
def check(tmp_path):
    def run(body, x, wanted, kind="int64"):
        text = f"g (float[A,B] x) => ({kind}[] y) {{ {body} }}"
        path = making.onnx_file(text, tmp_path / "candidate.onnx")
        checker = Checker([Reference("usual", {"x": x}, {(): wanted})], ["y"], DEFAULT)
        return checker.check(OnnxRuntimeRunner(path), TieProbe(path, tmp_path, DEFAULT), "verify")

    return run


ARGMAX = "h = Relu(x) y = ArgMax<axis=1, keepdims=0>(h)"


@pytest.fixture
def logits():
    return np.random.default_rng(0).uniform(1, 2, (20_000, 3)).astype(np.float32)


def test_an_argmax_that_differs_at_near_ties_passes_with_a_count(check, logits):
    logits[:10] = [5.000001, 5, 1]
    wanted = logits.argmax(1)
    wanted[:10] = 1
    result = check(ARGMAX, logits, wanted)
    assert result.ties == 10
    assert "10 integers" in tie_warnings(result)[0].summary


@pytest.mark.parametrize(
    ("row", "winner", "rows"),
    [
        ([5.1, 5, 1], 1, 1),  # not near
        ([5.000001, 5, 1], 2, 1),  # near, but not between these two
        ([5.000001, 5, 1], 1, 2000),  # too many for rounding
        ([-1, -1, -1], 2, 1),  # exact zeros, decided by another rule
    ],
)
def test_other_differences_in_an_argmax_fail(check, logits, row, winner, rows):
    logits[:rows] = row
    wanted = logits.argmax(1)
    wanted[:rows] = winner
    with pytest.raises(Refusal, match="other values"):
        check(ARGMAX, logits, wanted)


def test_a_rounding_tie_passes_but_not_on_the_input_itself(check, logits):
    logits[0, 0] = 1.9999999
    wanted = logits.astype(np.int64)
    wanted[0, 0] = 2
    assert check("h = Relu(x) y = Cast<to=7>(h)", logits, wanted).ties == 1
    with pytest.raises(Refusal, match="other values"):
        check("y = Cast<to=7>(x)", logits, wanted)


@pytest.mark.parametrize(
    ("body", "kind", "code"),
    [
        ("y = Transpose(x)", "float", "shape-mismatch"),
        ("y = Cast<to=11>(x)", "double", "type-mismatch"),
        ("y = Neg(x)", "float", "value-mismatch"),
        ("s = Constant<value_ints=[7]>() y = Reshape(x, s)", "float", "run-failed"),
    ],
)
def test_each_kind_of_disagreement_has_its_code(check, logits, body, kind, code):
    with pytest.raises(Refusal) as caught:
        check(body, logits, logits, kind)
    assert caught.value.code == code
    assert "x [20000, 3]" in caught.value.cause
