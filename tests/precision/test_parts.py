"""The simulation, the search, the budget and the samples, each by itself."""

import math

import numpy as np
import onnx_ir as ir
import pytest
from hypothesis import given
from hypothesis import strategies as st

from modelkiln.contracts.dimensions import ShapeRange
from modelkiln.contracts.inputs import Input
from modelkiln.contracts.refusal import Refusal
from modelkiln.contracts.spec import Accuracy
from modelkiln.precision.search import MOST_SINGLED_OUT, cheap_set, small_set
from modelkiln.runners.onnx_runtime import OnnxRuntimeRunner
from modelkiln.runners.simulation import Simulation
from modelkiln.sources.samples import Samples
from modelkiln.verify import budget
from modelkiln.verify.tally import same_fillers
from tests import making


def squared_and_rooted(half, folder):
    types = ", ".join(f"{half.name.lower()}[N] {name}" for name in "abc")
    text = f"""g (float[N] x) => (float[N] y) <{types}> {{
        a = Cast<to={int(half)}>(x)
        b = Mul(a, a)
        c = Sqrt(b)
        y = Cast<to=1>(c)
    }}"""
    return making.onnx_file(text, folder / "m.onnx")


@pytest.mark.parametrize("half", [ir.DataType.FLOAT16, ir.DataType.BFLOAT16])
def test_the_simulation_rounds_after_each_node(half, tmp_path):
    x = np.random.default_rng(0).standard_normal(5000, np.float32) * 200

    def rounded(values):
        with np.errstate(over="ignore"):
            return values.astype(half.numpy()).astype(np.float32)

    runner = Simulation(ir.load(squared_and_rooted(half, tmp_path)), tmp_path / "s.onnx")
    np.testing.assert_array_equal(
        runner.run({"x": x})["y"], rounded(np.sqrt(rounded(rounded(x) ** 2)))
    )


def test_it_shows_an_overflow_that_the_runtime_hides(tmp_path):
    file, feed = squared_and_rooted(ir.DataType.FLOAT16, tmp_path), {"x": np.float32([300])}
    assert OnnxRuntimeRunner(file).run(feed)["y"] == 300
    assert Simulation(ir.load(file), tmp_path / "s.onnx").run(feed)["y"] == np.inf


@given(
    st.integers(1, 5000).flatmap(
        lambda n: st.tuples(st.just(n), st.sets(st.integers(0, n - 1), max_size=20))
    )
)
def test_the_search_takes_a_logarithm_of_runs_for_each_layer_found(case):
    count, culprits = case
    runs = []
    found = small_set(range(count), lambda kept: runs.append(1) or culprits <= set(kept))
    assert culprits <= set(found)
    if len(culprits) <= MOST_SINGLED_OUT:
        assert sorted(found) == sorted(culprits)
    assert len(runs) <= 1 + min(len(culprits), MOST_SINGLED_OUT) * (math.ceil(math.log2(count)) + 1)


def test_an_error_that_is_spread_keeps_the_kinds_that_do_little_work():
    """Each block has a costly product and a cheap norm. The norms add less error, each."""
    errors = {
        (kind, block): {"product": 3, "norm": 2}[kind]
        for kind in ("product", "norm")
        for block in range(20)
    }
    work = {layer: 100 if layer[0] == "product" else 1 for layer in errors}
    runs = []

    def is_enough(kept):
        runs.append(kept)
        return sum(error for layer, error in errors.items() if layer not in kept) <= 64

    found = cheap_set([*errors], work, lambda layer: layer[0], is_enough, most=1)
    assert {kind for kind, _ in found} == {"norm"}
    assert len(found) == 18
    assert len(runs) < 12


def test_a_dear_layer_is_not_kept_where_cheap_ones_will_do():
    work = {"product": 100, "norm": 1, "sum": 1}

    def is_enough(kept):
        return "product" in kept or {"norm", "sum"} <= set(kept)

    assert sorted(cheap_set([*work], work, str, is_enough)) == ["norm", "sum"]


def missed(got, wanted, **bounds):
    (tally := budget.Tally("y")).add(np.asarray(got), np.asarray(wanted))
    return budget.shortfall(tally.result(), Accuracy(**bounds) if bounds else budget.DEFAULT)


@pytest.mark.parametrize(
    ("got", "wanted", "bounds", "says"),
    [
        ([[1.01, 2.0]], [[1.0, 2.0]], {}, None),
        ([[2.0, 4.0]], [[1.0, 2.0]], {}, "relative error of 3.16"),
        ([[-9.1, -8.9]], [[-8.9, -9.1]], {}, "relative error of 2"),  # an offset hides nothing
        ([[2.0, 4.0]], [[1.0, 2.0]], {"cosine": 0.999}, None),
        ([[2.0, 1.0]], [[1.0, 2.0]], {"cosine": 0.9}, "cosine similarity of 0.8"),
        ([[9.0, 8.9], [0.0, 1.0]], [[8.9, 9.0], [0.0, 1.0]], {"top1": 0.9}, "agreement of 0.5"),
        ([5.0, 9.0], [1.0, 2.0], {"top1": 0.9}, "relative error"),  # a batch of numbers
        ([[5.0]], [[1.0]], {"top1": 0.9}, "relative error"),  # one class always agrees
        ([[2.0, 1.0, -1e9]], [[1.0, 2.0, -1e9]], {}, "relative error"),  # a mask swamps nothing
        ([[0.0, 0.0]], [[1.0, 2.0]], {"cosine": 0.5}, "cosine similarity of 0"),
        ([1, 2, 3], [1, 2, 4], {"cosine": 0.5}, "agreement of 0.667"),
    ],
)
def test_the_budget(got, wanted, bounds, says):
    found = missed(got, wanted, **bounds)
    assert says in found if says else found is None


def noise(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


@pytest.mark.parametrize(
    ("shape", "axis"), [((64, 5), 1), ((2, 200, 85), 2), ((2, 85, 200), 1), ((2, 6, 9, 9), 1)]
)
def test_a_small_channel_that_is_lost_misses_the_budget(shape, axis):
    wanted = noise(*shape) * 100 + 300
    np.moveaxis(wanted, axis, 0)[4] = np.moveaxis(noise(*shape), axis, 0)[4] / 10 + 0.5
    got = wanted * (1 + noise(*shape, seed=1) / 1000)
    assert missed(got, wanted) is None
    np.moveaxis(got, axis, 0)[4] = 0.5
    assert f"own scale at index 4 of axis {axis}" in missed(got, wanted)


def softmax(logits):
    return np.exp(logits) / np.exp(logits).sum(-1, keepdims=True)


@pytest.mark.parametrize(
    ("shape", "head"),
    [
        ((16, 1000), lambda x: x),
        ((16, 1000), lambda x: softmax(x * 2 + noise(1000, seed=2) * 3)),
        ((16, 10), lambda x: softmax(x * 2 + np.arange(10) * 2)),
        ((16, 1000), lambda x: x / 50 + noise(1000, seed=2)),
        ((4, 256, 7, 7), lambda x: np.maximum(x + noise(256, 1, 1, seed=2) * 2, 0)),
    ],
    ids=["logits", "probabilities", "rare classes", "mostly bias", "features"],
)
def test_ordinary_outputs_are_not_refused_for_one_channels_noise(shape, head):
    x = noise(*shape)
    assert missed(head(x + noise(*shape, seed=1) / 25), head(x)) is None


@pytest.mark.parametrize("head", [lambda x: x, softmax])
def test_close_calls_may_change_and_clear_decisions_may_not(head):
    wanted = noise(100, 10) * 3
    wanted[:20, 0], wanted[:20, 1] = 9, 8.95
    wanted[20, :2] = 9, 8
    got = wanted.copy()
    got[:20, :2] = 8.95, 9
    assert missed(head(got), head(wanted)) is None
    got[20, :2] = 8.4, 8.5
    assert "another top class in 1 of" in missed(head(got), head(wanted))
    assert missed(head(got), head(wanted), top1=0.7) is None


def test_a_new_nan_or_a_lost_mask_is_never_within_budget():
    wanted = np.float32([1, 2, -np.inf])
    assert same_fillers(np.float32([5, 5, -np.inf]), wanted)
    assert not same_fillers(np.float32([np.nan, 2, -np.inf]), wanted)
    assert not same_fillers(np.float32([1, 2, 0]), wanted)


def feeds(file):
    return Samples(file).feeds(ShapeRange([Input(name="x", shape=[2, 3])]))


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize(("order", "dtype"), [("C", "f4"), ("F", "f8"), ("C", ">f4"), ("C", "u1")])
def test_samples_are_read_as_numpy_wrote_them(save, order, dtype, tmp_path):
    stack = np.arange(24).reshape(4, 2, 3).astype(dtype, order=order)
    save(tmp_path / "s.npz", x=stack)
    found = np.stack([feed["x"] for feed in feeds(tmp_path / "s.npz")])
    np.testing.assert_array_equal(found, stack.astype(np.float32), strict=True)


@pytest.mark.parametrize(
    ("arrays", "says"),
    [
        ({"0/x": np.ones([2, 3]), "1/x": np.full([2, 3], np.nan)}, "'1/x' has NaN in 6"),
        ({"x": np.full([2, 3], 1e300)}, "'x' does not fit float32"),
        ({"x": np.ones([2, 4])}, r"'x' is \[2, 4\]"),
        ({"y": np.ones([2, 3])}, r"named \['y'\]"),
        ({"x": np.array([["a"] * 3] * 2)}, "'x' is not an array of real numbers"),
        ({"0/x": np.ones([2, 3]), "1/z": np.ones([2, 3])}, "'1' lacks 'x'"),
        ({"0/x": np.ones([2, 3]), "7/x": np.ones([2, 4])}, r"'7/x' is \[2, 4\]"),
        ({"0/x": np.ones([2, 3]), "7/x": np.full([2, 3], 1e300)}, "'7/x' does not fit"),
        ({"x": np.ones([0, 2, 3])}, "'x' is a stack of no samples"),
    ],
)
def test_a_bad_sample_is_refused_by_name(arrays, says, tmp_path):
    np.savez(tmp_path / "s.npz", **arrays)
    with pytest.raises(Refusal, match=says):
        feeds(tmp_path / "s.npz")


TWO = ShapeRange([Input(name="a", shape=[3]), Input(name="b", shape=[3])])


def test_stacks_of_different_lengths_are_refused_as_that(tmp_path):
    np.savez(tmp_path / "s.npz", a=np.ones([5, 3]), b=np.ones([4, 3]))
    with pytest.raises(Refusal, match="'a' stacks 5 samples, and 'b' 4"):
        Samples(tmp_path / "s.npz").feeds(TWO)


def test_positional_samples_go_by_their_numbers(tmp_path):
    np.savez(tmp_path / "s.npz", arr_1=np.ones(3), arr_0=np.zeros(3))
    [feed] = Samples(tmp_path / "s.npz").feeds(TWO)
    assert (feed["a"][0], feed["b"][0]) == (0, 1)


def test_samples_that_no_input_can_span_are_refused_by_name(tmp_path):
    np.savez(tmp_path / "s.npz", x=np.ones([0, 2**31], np.float32))
    with pytest.raises(Refusal, match="'x' cannot be an input"):
        Samples(tmp_path / "s.npz").as_inputs(["x"])


def test_no_figure_is_given_for_an_output_with_no_values():
    (tally := budget.Tally("y")).add(np.float32([]), np.float32([]))
    assert (tally.result().error, tally.result().cosine) == (None, None)


@pytest.mark.parametrize("half", [ir.DataType.FLOAT16, ir.DataType.BFLOAT16])
def test_the_simulation_rounds_in_a_branch_of_a_loop(half, tmp_path):
    kind = f"{half.name.lower()}[1]"
    text = f"""g (float[1] x, int64 n, bool go) => (float[1] y) {{
        y = Loop(n, go, x) <body = turn (int64 i, bool on, float[1] v) => (bool more, float[1] w) {{
            more = Identity(on)
            w = If(on) <
                then_branch = t () => (float[1] r) <{kind} a, {kind} b, {kind} c> {{
                    a = Cast<to={int(half)}>(v) b = Exp(a) c = Sub(b, a) r = Cast<to=1>(c)
                }},
                else_branch = e () => (float[1] s) {{ s = Identity(v) }}>
        }}>
    }}"""
    runner = Simulation(ir.load(making.onnx_file(text, tmp_path / "m.onnx")), tmp_path / "s.onnx")
    for x in np.float32([[0.75], [1.5], [12]]):
        with np.errstate(over="ignore"):
            wanted = np.exp(x).astype(half.numpy()) - x.astype(half.numpy())
        got = runner.run({"x": x, "n": np.array(1), "go": np.array(True)})["y"]
        assert got == wanted.astype(np.float32)
