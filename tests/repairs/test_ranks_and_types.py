import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from modelkiln.repairs.structure.high_rank import HighRank
from modelkiln.repairs.structure.narrow_integers import NarrowIntegers
from modelkiln.repairs.structure.wider_interface import WiderInterface
from tests.repairing import (
    assert_builds,
    assert_same,
    parse,
    repaired,
    run,
    through_the_loop,
)

STEPS = {
    "nothing": "c = Identity(b)",
    "broadcast": "m = ReduceMax(b, axes) c = Sub(b, m)",
    "mean": "c = ReduceMean<keepdims=0>(b, axes)",
    "softmax": "c = Softmax<axis=3>(b)",
    "concat": "m = Relu(b) c = Concat<axis=-2>(b, m)",
    "slice": "c = Slice(b, ones, ends, axes)",
    "gather": "c = Gather<axis=4>(b, first)",
    "expand": "u = Unsqueeze(b, axes) s = Shape(u) t = Max(s, ends1) c = Expand(u, t)",
}


def high(sizes, perm, step):
    text = f"""g (float[n,{np.prod(sizes)}] x) => (float[?] y) {{
        a = Reshape(x, split) b = Transpose<perm={list(perm)}>(a) {STEPS[step]} y = Reshape(c, flat)
    }}"""
    weights = {"split": [-1, *sizes], "flat": [-1], "axes": [1, 5], "ones": [0, -1]}
    return parse(text, **weights, ends=[1, 9], ends1=[2], first=np.int64(0))


@settings(max_examples=16)
@given(
    st.lists(st.integers(1, 2), min_size=9, max_size=9),
    st.permutations(range(10)),
    st.sampled_from(list(STEPS)),
)
def test_steps_on_ten_axes_give_the_same_values(sizes, perm, step):
    rng = np.random.default_rng(0)
    feeds = [{"x": rng.integers(-3, 3, (n, np.prod(sizes))).astype("f")} for n in (1, 3)]
    context = assert_same(HighRank(), high(sizes, perm, step), *feeds, rtol=1e-5, atol=1e-6)
    values = [value for node in context.model.graph for value in node.outputs]
    assert max(map(context.sizes.rank, values)) <= 8


@pytest.mark.parametrize("step", ["broadcast", "slice"])
def test_they_build(step, tensorrt, tmp_path):
    x = np.arange(1024, dtype="f").reshape(2, 512)
    x[0, :2] = np.inf, -np.inf
    model = high([2] * 9, [9, 1, 0, 3, 2, 5, 7, 6, 4, 8], step)
    assert through_the_loop(model, {"x": x}, folder=tmp_path)[0] == ["high-rank"]


OPERATORS = ["Add(a, b)", "Sub(a, b)", "Mul(a, b)", "Abs(a)", "Div(a, w)"]
OPERATORS += ["Mod(a, w)", "BitwiseNot(a)", "Transpose(a)", "Concat<axis=0>(a, w)"]


def narrow(dtype, step):
    code = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    text = f"""g (int64[n] x, int64[n] z) => (int64[?] y) {{
        a = Cast<to={code}>(x) b = Cast<to={code}>(z) c = {step} y = Cast<to=7>(c)
    }}"""
    return parse(text, w=np.array([7], dtype))


def edges(dtype):
    least, most = np.iinfo(dtype).min, np.iinfo(dtype).max
    values = np.array([least, least + 1, -1, 0, 1, 3, most - 1, most, most + 5])
    x, z = (grid.ravel() for grid in np.meshgrid(values, values))
    return [{"x": x, "z": z}, {"x": x[:0], "z": z[:0]}]


@pytest.mark.parametrize("dtype", ["uint8", "int8", "uint16", "int16", "uint32"])
def test_narrow_integers_wrap_as_before(dtype):
    shifts = ['BitShift<direction="LEFT">(a, w)', 'BitShift<direction="RIGHT">(a, w)']
    for step in OPERATORS + shifts * (dtype in ("uint8", "uint32")):
        assert_same(NarrowIntegers(), narrow(dtype, step), *edges(dtype))


@pytest.mark.parametrize("dtype", ["uint8", "int16", "uint32"])
def test_narrow_integers_build(dtype, tensorrt, tmp_path):
    codes, _ = through_the_loop(narrow(dtype, "Mul(a, w)"), *edges(dtype), folder=tmp_path)
    assert codes == ["narrow-integers"]


def test_bytes_stay_bytes_at_the_interface(tensorrt, tmp_path):
    model = parse(
        """g (uint8[1,1,n,4] x) => (uint8[1,1,?,?] y, uint8[1,1,?,?] p) {
            p = MaxPool<kernel_shape=[1,2]>(x) y = Add(p, p)
        }"""
    )
    x = np.random.default_rng(0).integers(0, 256, (1, 1, 3, 4), np.uint8)
    assert through_the_loop(model, {"x": x}, folder=tmp_path)[0] == ["narrow-integers"]


def test_a_carried_narrow_value_is_widened_inside_its_loop(tensorrt, tmp_path):
    text = """g (uint8[4] x) => (uint8[4] y) {
        y = Loop(turns, yes, x) <body = b (int64 i, bool c, uint8[4] a) => (bool on, uint8[4] d) {
            on = Identity(c) d = Mul(a, x)
        }>
    }"""
    model = parse(text, turns=np.int64(3), yes=np.True_)
    through_the_loop(model, {"x": np.array([0, 3, 200, 255], np.uint8)}, folder=tmp_path)


def test_bytes_that_a_branch_reads_are_widened_before_it(tensorrt, tmp_path):
    text = """g (uint8[4] x, bool c) => (float[4] y) {
        y = If(c) <then_branch = p () => (float[4] t) { t = Cast<to=1>(x) },
            else_branch = q () => (float[4] e) {
                s = Shape(x) d = Add(x, x) r = Reshape(d, s) e = Cast<to=1>(r)
            }>
    }"""
    feeds = [{"x": np.array([0, 3, 200, 255], np.uint8), "c": c} for c in (True, False)]
    assert through_the_loop(parse(text), *feeds, folder=tmp_path)[0] == ["narrow-integers"]


def test_uint64_that_can_pass_int64_is_declined():
    context = repaired(NarrowIntegers(), narrow("uint64", "Add(a, b)"))
    assert (context.changes, "2**63" in context.declined[0].reason) == ([], True)


def test_a_type_that_tensorrt_lacks_is_widened_at_the_interface(tensorrt):
    model = parse("g (int16[n] x) => (int16[n] y) { y = Add(x, x) }")
    context = repaired([NarrowIntegers(), WiderInterface(), NarrowIntegers()], model)
    x = np.array([-32768, -1, 20000, 32767], np.int16)
    [got] = run(context.model, {"x": x.astype(np.int32)})
    np.testing.assert_array_equal(got, (x + x).astype(np.int32), strict=True)
    assert (context.shapes.inputs[0].dtype, context.outputs[0].dtype) == ("int32", "int32")
    assert_builds(context)
