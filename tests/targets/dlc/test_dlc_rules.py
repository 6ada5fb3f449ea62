"""Each rule keeps a graph's results, and QNN then computes them too."""

import numpy as np
import pytest

from modelkiln.targets import repair_trials
from modelkiln.targets.base import BuildOrder
from modelkiln.targets.dlc.repairs import RULES
from modelkiln.targets.dlc.target import DlcTarget
from tests import repairing
from tests.targets.dlc.test_dlc_values import MENDED_BY

RNG = np.random.default_rng(0)
OWN = {rule.code: rule for rule in RULES}
X, IMAGE, VOLUME = "float[2,3,4] x", "float[1,2,5,6] x", "float[2,4,5,4,3] x"
PAIR = "int64[40] i, int64[40] j"
NOT_ZERO = "e=Mul(j,two) b=Add(e,one) a=Mul(i,five)"


def floats(*shape):
    return RNG.normal(size=shape).astype("f")


def case(code, inputs, body, **constants):
    return pytest.param(code, inputs, body, constants, id=f"{code}: {body[:70]}")


def as_long(each):
    return pytest.param(*each.values, id=each.id, marks=pytest.mark.long)


def recurrent(op, gates, more=""):
    weights = {"w": floats(2, gates, 4), "r": floats(2, gates, 2), "b": floats(2, 2 * gates)}
    body = f'a,h={op}<hidden_size=2,direction="bidirectional"{more}>(x,w,r,b,,s) y=Add(a,h)'
    return case("recurrent", X, body, s=floats(2, 3, 2), **weights)


def sampled(mode, outside, corners):
    body = f'y=GridSample<mode="{mode}",padding_mode="{outside}",align_corners={corners}>(x,g)'
    return case("grid-sampling", f"{IMAGE}, float[1,4,7,2] g", body)


def pooled_negatives(window, inputs=IMAGE):
    return case("padded-pooling", inputs, f"a=Abs(x) n=Neg(a) y=MaxPool<{window}>(n)")


WRONG_IN_QNN = [
    pooled_negatives("kernel_shape=[3,3],strides=[2,2],pads=[1,1,1,1]"),
    case("narrowing-cast", "int64[20] i", "y=Cast<to=9>(i)"),
    case("negative-indices", "int64[20] i", "y=Gather(w,i)", w=[5, 6, 7]),
    case("negative-indices", "int64[20] i", "y=GatherElements(w,i)", w=[5, 6, 7]),
    case("negative-indices", "int64[20] i", "y=OneHot(i,n,v)", n=3, v=np.float32([0, 1])),
    case("negative-indices", "int64[9] i", "y=ScatterElements(w,i,u)", w=[5] * 30, u=[1] * 9),
    case("negative-indices", "int64[9,2] i", "y=ScatterND(w,i,u)", w=[[5] * 9] * 8, u=[1] * 9),
]
CASES = [
    case("constants", X, "s=Shape(x) c=ConstantOfShape(s) y=Add(x,c)"),
    case("float-gather", f"{X}, int64[5,2] i", "y=Gather<axis=1>(x,i)"),
    case("float-gather", X, "y=Gather<axis=-1>(x,i)", i=[[-3, 3]]),
    case("float-gather", f"{X}, int64[2,5,3] i", "y=GatherElements<axis=1>(x,i)"),
    case(
        "float-scatter", f"{X}, float[2,1,3] u, int64[2,1,3] i", "y=ScatterElements<axis=1>(x,i,u)"
    ),
    case("float-scatter", f"{X}, float[2,4] u", "y=ScatterND(x,i,u)", i=[[1, -1], [0, 1]]),
    case("float-where", f"{X}, bool[3,1] c", "y=Where(c,x,m)", m=np.float32("-inf")),
    case("edge-padding", X, 'y=Pad<mode="edge">(x,p)', p=[0, 1, 2, 0, 0, 3]),
    case("edge-padding", X, 'y=Pad<mode="wrap">(x,p)', p=[0, 1, 2, 0, 0, 3]),
    case("triangle", X, "y=Trilu<upper=0>(x,k)", k=1),
    *(
        case("formula", "float[500] x", f"y={op}(x)")
        for op in (
            *("Asinh", "Atan", "Celu<alpha=2.0>", "Cosh", "Elu<alpha=0.5>", "Erf", "Gelu"),
            *('Gelu<approximate="tanh">', "HardSigmoid", "Selu", "Sinh", "Softsign"),
            "ThresholdedRelu",
        )
    ),
    *(case("formula", X, f"a=Sin(x) y={op}(a)") for op in ("Asin", "Acos", "Atanh")),
    case("formula", X, "a=Abs(x) b=Add(a,one) y=Acosh(b)", one=np.float32(1)),
    case("formula", X, "a=Floor(x) b=Mul(a,half) y=Round(b)", half=np.float32(0.5)),
    case("formula", f"{X}, bool[4] c", "a=Where(c,x,m) y=IsInf(a)", m=np.float32("-inf")),
    case("computed-clip", f"{X}, float low", "y=Clip(x,low)"),
    case("in-int32", "int64[2,3] i", "y=Transpose(i)"),
    case("in-int32", "bool[6] a, bool[6] b", "y=Equal(a,b)"),
    case("in-int32", X, "y=Cast<to=7>(x)"),
    case("truncation", X, "y=Cast<to=6>(x)"),
    case("integer-division", PAIR, f"{NOT_ZERO} y=Div(a,b)", one=1, two=2, five=5),
    case("integer-division", PAIR, f"{NOT_ZERO} y=Mod(a,b)", one=1, two=2, five=5),
    case("integer-division", PAIR, f"{NOT_ZERO} y=Mod<fmod=1>(a,b)", one=1, two=2, five=5),
    case("integer-division", "int64[9] i", "a=Mul(i,far) y=Mod(a,b)", far=123456789, b=97),
    case("narrowing-cast", "int64[20] i", "a=Mul(i,far) y=Cast<to=2>(a)", far=201),
    case(
        "narrowing-cast", "int64[20] i", "a=Mul(i,far) b=Cast<to=5>(a) y=Cast<to=6>(b)", far=20001
    ),
    case("float-remainder", X, "y=Mod<fmod=1>(x,b)", b=np.float32(-0.75)),
    case("arithmetic", "int64[9] i", "a=Neg(i) b=Sign(a) c=Pow(i,p) y=Add(b,c)", p=3),
    case("integer-padding", "int64[2,3] i", "y=Pad(i,p,v)", p=[1, -1, 2, 1], v=7),
    *(
        case("reduction", X, f"y={op}<keepdims=0>(x,a)", a=[1, -1])
        for op in ("ReduceL1", "ReduceSumSquare", "ReduceLogSumExp", "ReduceProd")
    ),
    case("reduction", X, "y=LpNormalization<axis=1>(x)"),
    case("reduction", "float[2,11] x", "y=CumSum(x,a)", a=1),
    case("reduction", X, "y=CumSum<reverse=1,exclusive=1>(x,a)", a=1),
    case("normalisation", X, "y=LayerNormalization<axis=1>(x,w,b)", w=floats(3, 4), b=floats(3, 4)),
    case("normalisation", IMAGE, "y=InstanceNormalization(x,w,b)", w=floats(2), b=floats(2)),
    case(
        "normalisation",
        "float[1,2,2,3,4] x",
        "y=BatchNormalization(x,w,b,w,v)",
        w=floats(2),
        b=floats(2),
        v=np.float32([1, 2]),
    ),
    case("unfused", X, "a=Sub(x,h) s=Abs(x) r=Sqrt(s) y=Div(a,r)", h=np.float32(1)),
    case(
        "scaled-gemm",
        "float[3,2] x",
        "y=Gemm<alpha=2.0,transA=1>(x,w,c)",
        w=floats(3, 4),
        c=floats(2, 1),
    ),
    case("one-batch-axis", f"{VOLUME}, float[4,1,3,2] z", "y=MatMul(x,z)"),
    case("einsum", f"{X}, float[5,4,2] z", 'y=Einsum<equation="abc,dca->db">(x,z)'),
    case("einsum", f"{X}, float[1,5,4] z", 'y=Einsum<equation="...id,...jd">(x,z)'),
    case(
        "five-axes",
        "float[2,4,6,3] x",
        "a=Reshape(x,s) b=Transpose<perm=[0,1,3,2,4,5]>(a) y=Flatten(b)",
        s=[2, 2, 2, 3, 2, 3],
    ),
    case("flat-slice", VOLUME, "y=Slice(x,a,b,c,d)", a=[1, -1], b=[3, -9], c=[1, -1], d=[1, -2]),
    case("four-axes-slice", IMAGE, "y=Slice(x,a,b,c,d)", a=[1], b=[5], c=[2], d=[2]),
    case("flat-transpose", VOLUME, "y=Transpose<perm=[2,0,3,1,4]>(x)"),
    case("flat-slice", VOLUME, "a,y=Split<axis=2>(x,s)", s=[2, 3]),
    case("flat-reduction", VOLUME, "y=ReduceMax<keepdims=0>(x,a)", a=[1, 3]),
    case("flat-reduction", VOLUME, "y=ArgMax<axis=2,keepdims=0>(x)"),
    case("flat-reduction", VOLUME, "y=Pad(x,p)", p=[0, 0, 1, 0, 2, 0, 0, 0, 1, 1]),
    case(
        "volumes",
        VOLUME,
        "y=Conv<group=2,strides=[2,1,1],pads=[1,0,1,1,1,0]>(x,w,b)",
        w=floats(6, 2, 3, 2, 2),
        b=floats(6),
    ),
    case(
        "volumes", VOLUME, "y=MaxPool<kernel_shape=[3,2,2],strides=[2,2,1],pads=[1,0,0,1,0,0]>(x)"
    ),
    case("volumes", VOLUME, 'y=Conv<auto_pad="SAME_LOWER">(x,w)', w=floats(3, 4, 2, 2, 3)),
    case("volumes", VOLUME, 'y=MaxPool<kernel_shape=[2,3,2],auto_pad="SAME_UPPER">(x)'),
    pooled_negatives("kernel_shape=[2,2],strides=[2,2],ceil_mode=1"),
    pooled_negatives("kernel_shape=[3,3],strides=[2,2],pads=[1,1,1,1],ceil_mode=1"),
    pooled_negatives('kernel_shape=[2,4],auto_pad="SAME_LOWER"'),
    pooled_negatives('kernel_shape=[3,3],strides=[2,2],auto_pad="SAME_UPPER"'),
    pooled_negatives("kernel_shape=[3],pads=[1,1]", X),
    case("uneven-pooling", IMAGE, "y=MaxPool<kernel_shape=[2,3],strides=[2,1]>(x)"),
    case("deconvolution", IMAGE, "y=ConvTranspose<dilations=[2,2]>(x,w)", w=floats(2, 3, 2, 2)),
    case(
        "rounded-up-pooling",
        IMAGE,
        "y=AveragePool<kernel_shape=[3,3],strides=[2,2],ceil_mode=1>(x)",
    ),
    case("nearest-resize", IMAGE, "y=Resize(x,,,s)", s=[1, 2, 8, 11]),
    sampled("linear", "zeros", 0),
    sampled("linear", "reflection", 0),
    sampled("linear", "reflection", 1),
    sampled("nearest", "border", 1),
    recurrent("LSTM", 8),
    recurrent("GRU", 6),
    recurrent("GRU", 6, ",linear_before_reset=1"),
    recurrent("RNN", 2),
    case(
        "both-sides",
        f"{X}, bool c",
        "y=If<then_branch=t () => (a) {a=Relu(x)}, else_branch=e () => (b) {b=Neg(x)}>(c)",
    ),
    case(
        "unrolled-loop",
        X,
        "y=Loop<body=b (int64 t, bool c, float[2,3,4] a) => (bool d, float[2,3,4] z) "
        "{d=Identity(c) z=Sin(a)}>(n,,x)",
        n=3,
    ),
]


def graph(inputs, body, constants):
    model = repairing.parse(f"g ({inputs}) => (y) {{ {body} }}", 20, **constants)
    repairing.context_of(model)
    return model


def feed_for(model):
    def drawn(value):
        shape, dtype = list(value.shape), value.dtype.numpy()
        numbers = 2 * RNG.normal(size=shape) if dtype.kind == "f" else RNG.integers(-3, 3, shape)
        return np.asarray(numbers > 0 if dtype.kind == "b" else numbers).astype(dtype)

    return {value.name: drawn(value) for value in model.graph.inputs}


@pytest.mark.parametrize(("code", "inputs", "body", "constants"), CASES + WRONG_IN_QNN)
def test_a_rule_keeps_the_results(code, inputs, body, constants):
    model = graph(inputs, body, constants)
    feeds = feed_for(model), feed_for(model)
    repairing.assert_same(OWN[code], model, *feeds, rtol=2e-5, atol=1e-5)


@pytest.mark.parametrize(
    ("code", "inputs", "body", "constants"),
    [*WRONG_IN_QNN, *map(as_long, CASES)],
)
def test_qnn_computes_the_repaired_graph(qnn, tmp_path, code, inputs, body, constants):
    model, target = graph(inputs, body, constants), DlcTarget()
    start = repairing.context_of(model.clone(), target="dlc")
    order = BuildOrder(tmp_path, start.shapes, [], (), True, tmp_path, lambda *_: None)
    repairer, built = repair_trials.until_built(start, repair_trials.RULES["dlc"], target, order)
    assert built, repairer.declined
    with target.runner(built) as runner:
        got = runner.run(feed := feed_for(model))["y"]
    np.testing.assert_allclose(got, repairing.run(model, feed)[0], 1e-4, 2e-5, strict=True)


def test_a_window_that_would_start_in_the_padding_is_left_out():
    window = "kernel_shape=[2,2],strides=[2,2],pads=[1,1,1,1],ceil_mode=1"
    test_a_rule_keeps_the_results(*pooled_negatives(window).values)


def test_every_rule_is_tested():
    assert {each.values[0] for each in CASES + WRONG_IN_QNN} | set(MENDED_BY) == set(OWN)
