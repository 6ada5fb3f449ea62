"""Padding passes through each family of operators, with none, one, some and all rows kept."""

import numpy as np
import pytest

from modelkiln.repairs.registry import rules_in
from tests.padding import (
    ROWS,
    RULES,
    after_a_mask,
    assert_same_when_trimmed,
    outputs_of,
    pad,
    selections,
)
from tests.repairing import assert_builds, repaired
from tests.repairs.one_operator import RULES as OPERATOR_RULES

rng = np.random.default_rng(0)
WEIGHTS = {
    name: rng.standard_normal(shape).astype(np.float32)
    for name, shape in {
        "w": (4, 3),
        "bias": (3,),
        "gain": (4,),
        "table": (3, 4),
        "kernel": (4, 4, 3),
        "picture": (1, 2, 5, 5),
        "gates": (2, 6, 4),
        "loops": (2, 6, 2),
    }.items()
}
WEIGHTS |= {
    "rowwise": np.array([0, 2, 2]),
    "pairs": np.array([-1, 2]),
    "squares": np.array([-1, 1, 2, 2]),
    "margins": np.array([1, 0, 2, 1]),
    "crop": np.array([-1, 0, 1, 0]),
    "twice": np.array([2, 2]),
    "scales": np.float32([1, 1, 2, 2]),
    "levels": np.float32([-1, 3]),
    "step": np.float32(0.25),
    "centre": np.int8(0),
}
# One clip whose length is the count, as [1, 4, count].
CLIP = "t = Transpose(a) clip = Unsqueeze(t, v0) "
OTHER = "first = Gather<axis=1>(a, i0) up = Greater(first, zero) b = Compress<axis=0>(a, up) "

FROM_NONE = {
    "unary": "e = Exp(a) y = Clip(e, zero, one)",
    "broadcast": "u = Unsqueeze(j, v1) f = Cast<to=1>(u) p = Mul(a, f) y = Add(p, gain)",
    "integer division": "d = Mul(j, j) e = Add(d, i1) g = Min(e, i5) y = Div(j, g) y1 = Mod(i5, g)",
    "division by padding": "p = Greater(j, i0) d = Compress(j, p) y = Div(i5, d)",
    "pairs": "u = Unsqueeze(a, v1) d = Sub(u, a) y = ReduceSum<keepdims=0>(d, v1)",
    "sum": "y = ReduceSum(a, v0) y1 = ReduceSum<keepdims=0>(a) y2 = ReduceSum(a, v1)",
    "norms": "y = ReduceL2(a, v0) y1 = ReduceL1(a) y2 = ReduceSumSquare(a)",
    "product": "y = ReduceProd(a, v0)",
    "mean": "y = ReduceMean(a, v0) y1 = ReduceMean(a, m1)",
    "running sum": "y = CumSum(a, i0) y1 = CumSum<reverse=1, exclusive=1>(a, i0)",
    "softmax": "y = Softmax<axis=0>(a) y1 = LogSoftmax<axis=0>(a) y2 = Softmax(a)",
    "shape": "y = Shape(a) y1 = Size(a) y2 = Shape<start=1>(a)",
    "flat": "y = Reshape(a, m1) y1 = Reshape(a, pairs) y2 = Flatten<axis=0>(a)",
    "flat across": "t = Transpose(a) y = Reshape(t, m1) y1 = Reshape(t, pairs)",
    "split across": "f = Reshape(a, m1) z = Concat<axis=0>(v4, s) y = Reshape<allowzero=1>(f, z)",
    "slices": "y = Slice(a, v1, v3) y1 = Slice(a, m2, far) y2 = Slice(a, v1, m1, v0, v2)",
    "reversed": "y = Slice(a, m1, near, v0, m1) y1 = Slice(a, v3, v0, v0, m2)",
    "slice by the count": "y = Slice(table, v0, s) y1 = Slice(gain, s, far)",
    "split": "y, y1 = Split<axis=1>(a, twice)",
    "split at the count": "b = Concat<axis=0>(a, table) z = Concat<axis=0>(s, v3) "
    "y, y1 = Split(b, z)",
    "concat": OTHER + "y = Concat<axis=0>(a, table, b, a) y1 = Concat<axis=1>(a, a)",
    "concat with free": "o = Shape(x) z = ConstantOfShape(o) y = Concat<axis=0>(a, z, a)",
    "pad": "y = Pad(a, margins, one)",
    "tile": "y = Tile(a, twice) y1 = Tile(gain, s)",
    "expand": "z = Concat<axis=0>(s, v4) y = Expand(gain, z) y1 = ConstantOfShape(z)",
    "range": "y = Range(i1, c, i2) y1 = Range(c, i0, i1)",
    "one hot": "y = OneHot(j, i3, levels)",
    "lookup": "y = Gather(table, j) u = Unsqueeze(j, v1) y1 = GatherND(table, u)",
    "gather elements": "u = Unsqueeze(j, v1) y = GatherElements<axis=1>(a, u)",
    "assignment": "u = Unsqueeze(at, v1) e = Exp(a) y = ScatterND(x, u, e)",
    "assignment by element": "f = Cast<to=7>(mask) y = ScatterElements(f, at, j)",
    "scatter sum": 'f = Gather<axis=1>(a, i0) y = ScatterElements<reduction="add">(bias, j, f)',
    "scatter rows": 'u = Unsqueeze(j, v1) y = ScatterND<reduction="max">(table, u, a)',
    "scatter across": "u = Unsqueeze(j, v1) f = Cast<to=1>(u) y = ScatterElements<axis=1>(a, u, f)",
    "linear": "y = MatMul(a, w) y1 = Gemm(a, w, bias)",
    "gram": "t = Transpose(a) y = MatMul(t, a) y1 = Gemm<transA=1>(a, a)",
    "attention": "t = Transpose(a) p = MatMul(a, t) q = Softmax(p) y = MatMul(q, a)",
    "layer norm": "y = LayerNormalization(a, gain)",
    "triangle": "y = Trilu(a, m1)",
    "quantized": "q = QuantizeLinear(a, step, centre) y = DequantizeLinear(q, step, centre)",
    "regions": "b = Abs(a) z = Mul(j, i0) y = RoiAlign<sampling_ratio=2>(picture, b, z)",
    "selection of a selection": OTHER + "y = Identity(b)",
    "selection of two axes": "p = Greater(a, zero) t = Transpose(p) y = NonZero(t)",
}
FROM_ONE = {
    "extremes": "y = ReduceMax(a, v0) y1 = ReduceMin(a) y2 = ReduceMax(j) y3 = ReduceLogSumExp(a)",
    "last row": "y = Gather(a, m1)",
    "one row for all": "b = Slice(a, v0, s) h = Slice(a, m1, far) y = Add(b, h)",
    "crop": "y = Pad(a, crop)",
    "edge": 'y = Pad<mode="edge">(a, margins)',
    "einsum": 'y = Einsum<equation="ni,nj->ij">(a, a) y1 = Einsum<equation="ni,ik->nk">(a, w)',
    "convolution": CLIP + "y = Conv<pads=[1,1], strides=[2]>(clip, kernel)",
    "deconvolution": CLIP + "y = ConvTranspose<pads=[1,0], strides=[2]>(clip, kernel)",
    "pooling": CLIP
    + "y = MaxPool<kernel_shape=[3], pads=[1,1]>(clip) y1 = GlobalAveragePool(clip) "
    "y2 = GlobalMaxPool(clip) "
    "y3 = AveragePool<kernel_shape=[3], pads=[1,1], count_include_pad=1>(clip)",
    "instance norm": CLIP + "y = InstanceNormalization(clip, gain, gain)",
    **{
        f"{mode} resize, {how}": CLIP
        + "big = Concat<axis=0>(v1, v4, v5) z = Concat<axis=0>(v1, v2, s, v3) "
        + " ".join(
            f'{y} = Resize<mode="{mode}", coordinate_transformation_mode="{how}"{more}>'
            f"({x}, , , {to})"
            for y, x, to in (("y", "clip", "big"), ("y1", "picture", "z"))
        )
        for mode, how, more in [
            ("linear", "half_pixel", ""),
            ("linear", "pytorch_half_pixel", ""),
            ("linear", "align_corners", ""),
            ("nearest", "asymmetric", ', nearest_mode="floor"'),
            ("nearest", "half_pixel", ""),
        ]
    },
    "batch norm": CLIP + "p = Abs(gain) y = BatchNormalization(clip, gain, gain, gain, p)",
    "resize": 'b = Reshape(a, squares) y = Resize<mode="linear">(b, , scales)',
    "sampling": "g = Reshape(a, rowwise) u = Unsqueeze(g, v0) y = GridSample(picture, u)",
    "steps": "u = Unsqueeze(a, v1) "
    'y, y1 = GRU<hidden_size=2, direction="bidirectional">(u, gates, loops)',
}
IN_ORDER = {
    "positions": "y = ArgMax(a) y1 = ArgMin<select_last_index=1>(a) y2 = ArgMax<axis=1>(a)",
    "sort": "y, y1 = TopK<axis=0>(a, s) y2, y3 = TopK<axis=0, largest=0>(a, s)",
    "best few": "z = Min(s, v2) y, y1 = TopK<axis=0>(a, z) y2, y3 = TopK(j, v1)",
    "sort rows": "y, y1 = TopK(a, v2)",
}
FROM_THREE = {"reflect": 'y = Pad<mode="reflect">(a, margins)'}
CASES = {
    name: (body, least)
    for least, table in ((0, FROM_NONE), (1, FROM_ONE | IN_ORDER), (3, FROM_THREE))
    for name, body in table.items()
}


QUICK = ("flat across", "concat", "assignment", "attention", "sort", "convolution")


@pytest.mark.parametrize("name", CASES)
def test_the_valid_rows_are_the_originals(name):
    body, least = CASES[name]
    feeds = [*selections(least), *(selections(least, awkward=True) if name in IN_ORDER else ())]
    assert_same_when_trimmed(after_a_mask(body, **WEIGHTS), feeds)


def test_a_symmetric_resize_to_a_count():
    body = 'z = Concat<axis=0>(v1, v2, s, v3) y = Resize<mode="linear", {}>(picture, , , z)'
    body = CLIP + body.format('coordinate_transformation_mode="half_pixel_symmetric"')
    assert_same_when_trimmed(after_a_mask(body, 19, **WEIGHTS), selections(least=1))


@pytest.mark.usefixtures("tensorrt")
@pytest.mark.parametrize(
    "name", [n if n in QUICK else pytest.param(n, marks=pytest.mark.long) for n in CASES]
)
def test_tensorrt_builds_it(name):
    rules = [*RULES, *rules_in("modelkiln.repairs.structure"), *OPERATOR_RULES]
    model = after_a_mask(CASES[name][0], **WEIGHTS)
    assert_builds(repaired(rules, model, {"n": (1, 5, 7)}, repairs="all"))


def test_a_count_of_one_broadcasts_against_another_count():
    model = after_a_mask(OTHER + "y = Add(a, b)")
    x = np.float32([[1, 2, 3, 4], [-5, 6, 7, 8], [9, 1, 2, 3], [-1, 0, 0, 0]])
    masks = [[1, 1, 0, 1], [1, 0, 1, 0], [0, 1, 0, 0], [0, 0, 0, 0]]
    feeds = [{"x": x, "k": np.zeros(4, np.int64), "mask": np.array(m, bool)} for m in masks]
    assert_same_when_trimmed(model, feeds)


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("t = Transpose(a) p = MatMul(a, t) y = Det(p)", "through Det here: there is no"),
        ("y = Squeeze(a)", "through Squeeze here: it drops the axis"),
        (CLIP + "y = AveragePool<kernel_shape=[3], pads=[1,1]>(clip)", "size of axis 2 depends"),
        ("t = Transpose(a) y = MatMul(a, t)", "2 axes of the output 'y'"),
    ],
)
def test_what_is_not_known_to_be_safe_is_declined_by_name(body, words):
    context = repaired(RULES, after_a_mask(body, **WEIGHTS), ROWS, repairs="all")
    assert not context.changes
    assert words in context.declined[0].reason


def test_an_output_is_padded_with_zeros():
    got = outputs_of(pad(after_a_mask("y = Exp(a)")), next(selections(2)))
    assert got["y_count"] == 2
    np.testing.assert_array_equal(got["y"][2:], np.zeros((5, 4)))
