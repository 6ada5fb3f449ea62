import numpy as np
import onnx
import onnx_ir as ir
import pytest

from modelkiln.graph import older_opset
from tests.repairing import assert_agree, context_of, parse

X = np.random.default_rng(0).standard_normal((2, 3, 7, 5)).astype(np.float32)


def graph(body, opset, result="float[a,b,c,d]"):
    constants = (
        "int64[1] two = {2}, int64[2] last = {-1, 2}, int64[4] pads = {1, 0, 2, 3}, "
        "float[2] scales = {2, 3}, int64[2] sizes = {4, 9}, int64[4] sizes4 = {2, 3, 5, 7}"
    )
    text = f"g (float[2,3,n,5] x) => ({result} y) <{constants}> {{ {body} }}"
    return context_of(parse(text, opset)).model


@pytest.mark.parametrize(
    ("body", "opset"),
    [
        ("y = ReduceMean(x, last)", 18),
        ("y = ReduceMax<noop_with_empty_axes=1>(x)", 18),
        ("y = ReduceL2<noop_with_empty_axes=1>(x, two)", 18),
        ("a, b, y = Split<axis=2, num_outputs=3>(x)", 18),
        ("a, y = Split<axis=-1, num_outputs=2>(x)", 18),
        ("y = Pad(x, pads, , last)", 19),
        ("s = Shape(x) y = Pad(x, s, , last)", 18),
        ('y = Resize<axes=[3, 2], mode="linear", antialias=0>(x, , scales)', 19),
        ("y = Resize<axes=[-1, 2]>(x, , , sizes)", 18),
        ("y = Reshape<allowzero=1>(x, sizes4)", 21),
        ("s = Shape<start=1, end=-1>(x) y = Resize<axes=[2, 3]>(x, , , s)", 18),
        ("y = AveragePool<kernel_shape=[2, 2], dilations=[1, 1]>(x)", 19),
        ("i = Cast<to=7, saturate=1>(x) y = CastLike(i, x)", 21),
    ],
)
def test_a_node_is_spelt_for_opset_13_with_the_same_results(body, opset):
    older = (model := graph(body, opset)).clone()
    assert older_opset.respell(older, 13) == {}
    onnx.checker.check_model(ir.to_proto(older))
    assert older.opset_imports[""] == 13
    assert_agree(older, model, [{"x": X}], atol=1e-6)


@pytest.mark.parametrize(
    ("body", "opset", "words"),
    [
        ("y = Gelu(x)", 20, "no Gelu"),
        ('y = Pad<mode="wrap">(x, pads, , last)', 19, "mode = wrap"),
        ('y = Resize<axes=[2, 3], mode="linear", antialias=1>(x, , scales)', 18, "antialias = 1"),
        ("s = Shape<end=1>(x) y = ReduceMax(x, s)", 18, "such `axes`"),
        ("s = Shape(x) y = Reshape<allowzero=1>(x, s)", 18, "allowzero = 1"),
        ("i = Cast<to=7>(x) r = Relu(i) y = Cast<to=1>(r)", 18, "Relu of int64"),
        ('i = Cast<to=7>(x) y = ScatterElements<reduction="add">(x, i, x)', 18, "reduction = add"),
    ],
)
def test_a_node_with_no_older_form_is_named(body, opset, words):
    [(node, why)] = older_opset.respell(graph(body, opset), 13).items()
    assert words in why
    assert node.op_type in why
