"""Small graphs through the table and its repairs, against ONNX Runtime's results."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from modelkiln.contracts.releases import release_of
from modelkiln.graph import graphs
from modelkiln.targets import repair_trials, target_for
from modelkiln.targets.base import BuildOrder
from modelkiln.targets.releases import fitting
from tests.repairing import assert_agree, context_of, parse

CONSTANTS = """int64 one = {1}, int64 three = {3}, int64 minus = {-3}, float half = {0.75},
    float[4] w = {1, -2, 3, 0.5}, float[2] pair = {2, -1}, int64[2] pads = {2, 3},
    int64[1] first = {0}, int64[1] last = {-1}, int64[4] larger = {1, 1, 7, 9},
    int64[4] image = {1, 1, -1, 4}, int64[4] points = {1, -1, 2, 2}, int64[3] cube = {-1, 2, 2}"""
INTEGERS = "c = Cast<to=7>(x)"
FEEDS = [
    {"x": (np.random.default_rng(n).standard_normal((n, 4)) * 3).clip(-9, 9).astype(np.float32)}
    for n in (1, 4, 9)
]


def through_the_table(body, release, folder, opset=18, least=1):
    text = f"g (float[n,4] x) => (float[m] y) <{CONSTANTS}> {{ {body} f = Cast<to=1>(z) "
    model = parse(text + "y = Reshape(f, last) }", opset)
    ranges = {"x": (-9, 9), "n": (least, 4, 9)}
    start = context_of(model.clone(), ranges, tensorrt_release=release)
    order = BuildOrder(folder, start.shapes, [], (), True, folder, lambda *_: None)
    target, rules = target_for(start.spec, start.shapes), repair_trials.rules_for(start.spec)
    repairer, passed = repair_trials.until_built(start, rules, target, order)
    return model, repairer, passed


@pytest.mark.parametrize(
    ("body", "release", "gone", "opset"),
    [
        ("z = LayerNormalization(x, w, w)", "8.5", "LayerNormalization", 18),
        ("z = RMSNormalization(x, w)", "10.3", "RMSNormalization", 23),
        ("z = GroupNormalization<num_groups=2>(x, w, w)", "10.3", "GroupNormalization", 21),
        ("z = Gelu(x)", "8.6", "Gelu", 20),
        ('z = Gelu<approximate="tanh">(x)', "8.6", "Gelu", 20),
        ("m = Mish(x) z = HardSwish(m)", "8.2", "Mish HardSwish", 18),
        ("z = Hardmax(x)", "8.6", "Hardmax", 18),
        ("f0 = Floor(x) r = Reciprocal(f0) z = IsInf(r)", "8.2", "IsInf Reciprocal", 18),
        ("z = Mod<fmod=1>(x, half)", "8.2", "Mod", 18),
        (f"{INTEGERS} a = Mod(c, minus) b = Mod(c, three) z = Sub(a, b)", "8.2", "Mod", 18),
        ("z = Trilu<upper=0>(x, one)", "8.2", "Trilu", 18),
        (f"{INTEGERS} m = Mod(c, three) z = OneHot<axis=1>(m, three, pair)", "8.2", "OneHot", 18),
        ("a = Less(x, half) b = Greater(x, w) z = Xor(a, b)", "8.2", "Xor", 18),
        ('z = Pad<mode="wrap">(x, pads, , last)', "8.6", "Pad", 19),
        (f"{INTEGERS} s = Sign(c) r = Relu(c) z = Add(s, r)", "8.6", "Sign Relu", 18),
        (f"{INTEGERS} z = Pow(c, three)", "10.3", "Pow", 18),
        (f"{INTEGERS} z = ArgMax<axis=1>(c)", "8.5", "", 18),
        ("a = Less(x, half) b = Cast<to=9>(x) z = Equal(a, b)", "8.2", "", 18),
        ("a = Less(x, half) z = Gather<axis=1>(a, one)", "8.2", "", 18),
        ("a = Less(x, half) z = ReduceMax(a, first)", "10.3", "", 20),
        ("k = Shape<end=1>(x) z, i = TopK<axis=0>(x, k)", "8.5", "", 18),
        ('p = Reshape(x, image) z = Resize<mode="cubic">(p, , , larger)', "8.2", "Resize", 18),
        ("p = Reshape(x, image) z = Conv(p, p)", "8.2", "Conv", 18),
        (
            "p = Reshape(x, image) t = Tanh(x) q = Reshape(t, points) z = GridSample(p, q)",
            *("8.2", "GridSample", 18),
        ),
        ('z = Einsum<equation="...j,...j,j->...">(x, x, w)', "8.6", "", 18),
        (
            f'{INTEGERS} i = Mod(c, three) z = ScatterElements<axis=1, reduction="add">(x, i, x)',
            *("8.6", "", 18),
        ),
    ],
)
def test_what_a_release_lacks_is_written_in_what_it_has(body, release, gone, opset, tmp_path):
    model, repairer, passed = through_the_table(body, release, tmp_path, opset)
    assert passed, repairer.declined
    assert repairer.steps
    delivered = fitting.for_release(repairer.current.model, repairer.current.spec)
    onnx.checker.check_model(ir.to_proto(delivered))
    assert delivered.opset_imports[""] <= release_of(release).opset
    assert {node.op_type for node in delivered.graph.all_nodes()}.isdisjoint(gone.split())
    assert_agree(delivered, model, FEEDS, 2e-5, 2e-5)


def test_a_release_that_has_an_operator_keeps_it(tmp_path):
    _, repairer, passed = through_the_table("z = LayerNormalization(x, w, w)", "8.6", tmp_path)
    assert (passed, repairer.steps) == (True, [])


@pytest.mark.parametrize("least", [0, 1])
def test_opset_13_reshapes_to_a_size_that_can_be_zero(least, tmp_path):
    body = "n = Shape<end=1>(x) s = Concat<axis=0>(w4, n) z = Reshape<allowzero=1>(x, s)"
    body = f"w4 = Constant<value_ints=[4]>() {body}"
    model, repairer, passed = through_the_table(body, "8.2", tmp_path, least=least)
    assert passed
    delivered = fitting.for_release(repairer.current.model, repairer.current.spec)
    assert delivered.opset_imports[""] == 13
    assert_agree(delivered, model, [{"x": np.ones((least, 4), np.float32)}, *FEEDS])
    assert any(node.op_type == "Pad" for node in delivered.graph) == (least == 0)


def test_integers_that_float32_would_round_are_not_ordered_in_it(tmp_path):
    body = f"{INTEGERS} big = Constant<value_int=100000000>() s = Add(c, big) z = ArgMax<axis=1>(s)"
    _, repairer, passed = through_the_table(body, "8.5", tmp_path)
    assert not passed
    assert "float32 rounds them" in repairer.declined[0].reason


def test_a_shape_in_a_branch_is_spelt_for_tensorrt_8_too(tmp_path):
    side = "g () => (int64[1] s) { s = Shape<start=%d, end=%d>(x) }"
    text = f"""g (float[n,4] x, bool c) => (int64[1] y)
        {{ y = If(c) <then_branch = {side % (0, 1)}, else_branch = {side % (1, 2)}> }}"""
    model, release = context_of(parse(text, 17)).model, release_of("8.6")
    assert len(list(fitting.misread(model, release))) == 2
    spelt, lacking = fitting.spelt(model, release)
    assert (lacking, list(fitting.misread(spelt, release))) == ({}, [])
    onnx.checker.check_model(graphs.save(spelt, tmp_path / "model.onnx")[0])
    assert_agree(spelt, model, [FEEDS[2] | {"c": c} for c in (True, False)])


HALVES = "h = Cast<to=10>(x) {} y = Cast<to=1>(r)"


@pytest.mark.parametrize(
    ("body", "release"),
    [
        (HALVES.format("r = Clip(h, low, high)"), "8.4"),
        (HALVES.format("r = Clip(h, , high)"), "8.2"),
        (HALVES.format("r = Pad(h, pads, high)"), "8.2"),
        (HALVES.format("r = InstanceNormalization(h, scale, scale)"), "8.6"),
        ("c = Cast<to=7>(x) r = Pad(c, pads, seven) y = Cast<to=1>(r)", "8.2"),
        ("at = Constant<value_ints=[1, 0]>() y = Gather<axis=1>(x, at)", "8.6"),
        ("y = ReduceSum(x, none)", "8.6"),
    ],
)
def test_what_an_old_parser_misreads_is_spelt_in_a_form_that_it_reads(body, release):
    text = f"g (float[1,2,n] x) => (float[a,b,c] y) {{ {body} }}"
    weights = {"low": np.float16(0), "high": np.float16(2), "scale": np.float16([1, 2])}
    weights |= {"pads": [0, 0, 1, 0, 0, 2], "seven": 7, "none": np.zeros(0, np.int64)}
    model, release = context_of(parse(text, 13, **weights)).model, release_of(release)
    assert len(list(fitting.misread(model, release))) == 1
    spelt, lacking = fitting.spelt(model, release)
    assert (lacking, list(fitting.misread(spelt, release))) == ({}, [])
    onnx.checker.check_model(ir.to_proto(spelt), full_check=True)
    assert_agree(spelt, model, [{"x": FEEDS[2]["x"][None, :2]}], 2e-3, 2e-3)
