"""Small ONNX graphs, each with many forms of a family of operators, for the ExecuTorch target."""

import re

import numpy as np
import onnx

from modelkiln import Spec
from modelkiln.contracts.dimensions import ShapeRange
from modelkiln.verify import trials
from tests import making

IMAGE = {"name": "x", "shape": [2, 4, 7, 6], "min_shape": [1, 4, 5, 4], "max_shape": [3, 4, 12, 9]}
FIXED_IMAGE = {"name": "x", "shape": [2, 4, 7, 6]}
VOLUME = {"name": "x", "shape": [1, 2, 4, 5, 5], "max_shape": [2, 2, 6, 5, 5]}
ROWS = {"name": "x", "shape": [5, 4], "min_shape": [1, 4], "max_shape": [9, 4]}
STEPS = {"name": "x", "shape": [3, 2, 4], "min_shape": [1, 1, 4], "max_shape": [6, 3, 4]}


def weight(name, *shape):
    values = np.random.default_rng(len(shape)).uniform(-1, 1, shape).round(3).reshape(-1)
    kind = f"float[{','.join(map(str, shape))}]"
    return f"{name} = Constant<value = {kind} {{{', '.join(map(str, values))}}}>()\n"


def ints(**lists):
    return "".join(
        f"{name} = Constant<value_int{'s' * isinstance(value, list)} = {value}>()\n"
        for name, value in lists.items()
    )


def floats(**lists):
    return "".join(
        f"{name} = Constant<value_float{'s' * isinstance(value, list)} = {value}>()\n"
        for name, value in lists.items()
    )


def resizes(target):
    return f"""
        y0 = Resize<mode = "linear">({target})
        y1 = Resize<mode = "linear", coordinate_transformation_mode = "align_corners">({target})
        y2 = Resize<mode = "linear", coordinate_transformation_mode = "asymmetric">({target})
        y3 = Resize<nearest_mode = "floor", coordinate_transformation_mode = "asymmetric">({target})
        y4 = Resize<mode = "cubic", coordinate_transformation_mode = "pytorch_half_pixel">({target})
        y5 = Resize<mode = "linear", antialias = 1, exclude_outside = 1>({target})
    """


POOLS = """
    y0 = MaxPool<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]>(x)
    y1 = MaxPool<kernel_shape = [3, 2], strides = [2, 2], ceil_mode = 1>(x)
    y2 = MaxPool<kernel_shape = [2, 2], dilations = [2, 1], pads = [0, 1, 1, 0]>(x)
    y3 = AveragePool<kernel_shape = [3, 3], pads = [1, 1, 1, 1]>(x)
    y4 = AveragePool<kernel_shape = [3, 3], pads = [1, 1, 1, 1], count_include_pad = 1>(x)
    y5 = AveragePool<kernel_shape = [3, 2], strides = [2, 2], ceil_mode = 1>(x)
    y6 = GlobalAveragePool(x)
"""

# The outputs are the values named y0, y1 and so on.
GRAPHS = {
    "activations": (ROWS, floats(low=-0.5, high=0.7, three=3.0) + weight("w", 4) + """
        y0 = Softplus(x)
        y1 = Selu(x)
        y2 = Celu<alpha = 2.0>(x)
        y3 = PRelu(x, w)
        y4 = Clip(x, low, high)
        y5 = Clip(x, , high)
        y6 = Gelu<approximate = "tanh">(x)
        y7 = HardSigmoid(x)
        gate = HardSigmoid<alpha = 0.16666667>(x)
        y8 = Mul(x, gate)
        y9 = Mul(x, y7)
        y10 = Pow(x, three)
        y11 = LogSoftmax<axis = 0>(x)
    """),
    "integers": (ROWS, floats(ten=10.0, step=0.1) + ints(by=-3) + """
        wide = Mul(x, ten)
        n = Cast<to = 7>(wide)
        y0 = Div(n, by)
        y1 = Mod(n, by)
        y2 = Mod<fmod = 1>(n, by)
        y3 = QuantizeLinear(x, step)
        y4 = DequantizeLinear(y3, step)
        y5 = Round(wide)
    """),
    "sizes": (ROWS, ints(zero=0, one=1, four=4, by=-3, back=-2) + floats(half=0.5) + """
        shape = Shape(x)
        n = Gather(shape, zero)
        less = Sub(n, four)
        y0 = Div(less, by)
        y1 = Mod(less, four)
        y2 = Mod<fmod = 1>(less, four)
        y3 = Less(n, four)
        y4 = Where(y3, less, n)
        real = Cast<to = 1>(less)
        y5 = Mul(real, half)
        y6 = Cast<to = 7>(y5)
        y7 = Ceil(y5)
        y8 = Range(n, zero, back)
        y9 = Equal(n, one)
    """),
    "slices": (ROWS, ints(a=[0], b=[-2], c=[3], far=[2**62], near=[-(2**62)])
        + ints(back=[-1], two=[2]) + """
        y0 = Slice(x, b, far, a)
        y1 = Slice(x, a, c, a, two)
        y2 = Slice(x, back, near, a, back)
        y3 = Slice(x, c, b, a)
        y4, y5 = Split<axis = 1, num_outputs = 2>(x)
        y6 = Gather(x, back)
        y7 = Trilu(x)
        y8 = Identity(x)
    """),
    "pads": (IMAGE, ints(p=[0, 0, 2, 1, 0, 0, 1, 3], cut=[0, 0, -1, 1, 0, 0, 2, -1])
        + floats(v=2.0) + """
        y0 = Pad(x, cut, v)
        y1 = Pad<mode = "reflect">(x, p)
        y2 = Pad<mode = "edge">(x, p)
        y3 = Pad<mode = "wrap">(x, p)
        y4 = DepthToSpace<blocksize = 2>(x)
        y5 = DepthToSpace<blocksize = 2, mode = "CRD">(x)
        y6 = SpaceToDepth<blocksize = 2>(y5)
    """),
    "reductions": (ROWS, ints(first=[0], axis=0) + """
        y0 = ReduceProd<keepdims = 0>(x, first)
        y1 = ReduceLogSumExp(x, first)
        y2 = ReduceL2(x)
        y3 = ReduceMin<keepdims = 0>(x)
        whole = Round(x)
        y4 = ArgMax(whole)
        y5 = ArgMin<select_last_index = 1>(whole)
        y6 = CumSum<exclusive = 1, reverse = 1>(x, axis)
    """),
    "ties_keep_their_order": (ROWS, ints(flat=[-1], k=[4]) + """
        whole = Round(x)
        line = Reshape(whole, flat)
        y0, y1 = TopK(line, k)
        y2, y3 = TopK<largest = 0>(whole, k)
        y4, y5, y6, y7 = Unique(line)
    """),
    "selections": (ROWS, floats(limit=1.0) + """
        big = Greater(x, limit)
        y0 = NonZero(big)
        at = Transpose(y0)
        y1 = GatherND(x, at)
        lower = Neg(y1)
        y2 = ScatterND(x, at, lower)
        y3 = ScatterND<reduction = "add">(x, at, y1)
        best = ArgMax<axis = 1>(x)
        y4 = GatherElements<axis = 1>(x, best)
        y5 = ScatterElements<axis = 1, reduction = "add">(x, best, y4)
    """),
    "empty_selections": (ROWS, floats(limit=0.0) + ints(across=[1], axis=0) + weight("w", 4)
        + floats(variance=[1.0, 2.0, 3.0, 4.0]) + """
        score = ReduceMin<keepdims = 0>(x, across)
        keep = Greater(score, limit)
        rows = Compress<axis = 0>(x, keep)
        both = SequenceConstruct(rows, rows)
        y0 = ConcatFromSequence<axis = 0, new_axis = 1>(both)
        y1 = ReduceMin(rows, across)
        y2 = CumSum<exclusive = 1>(rows, axis)
        y3 = Gemm<transA = 1>(rows, rows)
        y4 = BatchNormalization(rows, w, w, w, variance)
    """),
    "convolutions": (IMAGE, weight("w", 4, 2, 3, 3) + weight("b", 4) + """
        y0 = Conv<group = 2, pads = [1, 1, 1, 1], strides = [2, 2]>(x, w, b)
        y1 = Conv<group = 2, pads = [0, 1, 2, 1], dilations = [2, 1]>(x, w)
        y2 = Conv<group = 2, auto_pad = "SAME_UPPER", strides = [2, 2]>(x, w)
        y3 = ConvTranspose<strides = [2, 2], pads = [1, 0, 1, 2], output_padding = [1, 0]>(x, w)
        y4 = InstanceNormalization(x, b, b)
    """),
    "volumes": (VOLUME, weight("w", 2, 2, 3, 2, 2) + weight("b", 2) + """
        y0 = Conv<pads = [1, 0, 0, 1, 0, 0], strides = [2, 1, 1]>(x, w, b)
        y1 = ConvTranspose<strides = [2, 2, 1], pads = [1, 0, 0, 1, 0, 0]>(x, w, b)
        y2 = MaxPool<kernel_shape = [2, 2, 2], strides = [2, 2, 2]>(x)
    """),
    "pools": (FIXED_IMAGE, POOLS),
    "free_pools": (IMAGE, POOLS),
    "resizes": (FIXED_IMAGE, ints(to=[2, 4, 3, 11]) + resizes("x, , , to")),
    "free_resizes": (IMAGE, floats(by=[1.0, 1.0, 2.0, 1.5]) + resizes("x, , by")),
    "recurrent": (STEPS, weight("w", 2, 8, 4) + weight("r", 2, 8, 2) + weight("b", 2, 16)
        + weight("gw", 1, 6, 4) + weight("gr", 1, 6, 2) + weight("gb", 1, 12) + """
        y0, y1, y2 = LSTM<hidden_size = 2, direction = "bidirectional">(x, w, r, b)
        y3 = GRU<hidden_size = 2, linear_before_reset = 1>(x, gw, gr, gb)
        y4 = GRU<hidden_size = 2>(x, gw, gr, gb)
    """),
    "boxes": (ROWS, ints(front=[0], both=[0, 1], axis=[1], most=[3], zero=0)
        + floats(overlap=[0.1], floor=[0.5], four=4.0) + weight("image", 1, 2, 5, 6) + """
        boxes = Unsqueeze(x, front)
        best = ReduceMax<keepdims = 0>(x, axis)
        scores = Unsqueeze(best, both)
        y0 = NonMaxSuppression(boxes, scores, most, overlap, floor)
        regions = Mul(x, four)
        count = Shape(best)
        images = Expand(zero, count)
        y1 = RoiAlign<output_height = 2, output_width = 3, sampling_ratio = 2,
            coordinate_transformation_mode = "output_half_pixel">(image, regions, images)
    """),
    "branches_and_loops": (ROWS, ints(zero=0, one=1) + floats(nought=0.0, two=2.0, limit=3.0) + """
        total = ReduceSum<keepdims = 0>(x)
        up = Greater(total, nought)
        y0 = If(up) <
            then_branch = a () => (float[n, 4] p) { p = Mul(x, two) },
            else_branch = b () => (float[n, 4] q) { q = Neg(x) }
        >
        y1 = If(up) <
            then_branch = c () => (float[m, 4] r) { r = Concat<axis = 0>(x, y0) },
            else_branch = d () => (float[m, 4] s) { s = Relu(x) }
        >
        size = Abs(total)
        going = Less(size, limit)
        y2 = Loop(, going, size) <body = e (int64 i, bool g, float v) => (bool h, float w) {
            w = Add(v, two)
            h = Less(w, limit)
        }>
        shape = Shape(x)
        rows = Gather(shape, zero)
        turns = Sub(rows, one)
        y3, y4 = Loop(turns, , x) <body = f (int64 j, bool k, float[n, 4] t)
                => (bool l, float[n, 4] u, float[4] row) {
            l = Identity(k)
            row = Gather(t, j)
            u = Add(t, row)
        }>
    """),
}  # fmt: skip


NEEDS_THREE_ROWS = """g (float[8, 4] x, bool[8] keep, int64 n) => (float[?, 4] rows, float[4] y) {
    rows = Compress<axis = 0>(x, keep)
    start = Constant<value_floats = [0.0, 0.0, 0.0, 0.0]>()
    y = Loop(n, , start) <body = b (int64 i, bool c, float[4] sum) => (bool d, float[4] more) {
        d = Identity(c)
        w = Constant<value_floats = [1.0, 2.0, 3.0]>()
        product = MatMul(w, rows)
        more = Add(sum, product)
    }>
}"""
ROWS_AND_TURNS = (
    {"name": "x", "shape": [8, 4]},
    {"name": "keep", "shape": [8], "dtype": "bool"},
    {"name": "n", "shape": [], "dtype": "int64", "low": 0, "high": 3},
)


def saved(name, folder):
    """The file, and its inputs as a spec has them."""
    item, body = GRAPHS[name]
    spec = Spec.model_validate({"inputs": [item]})
    axes = ShapeRange(spec.inputs).axes["x"]
    shape = ",".join(str(getattr(size, "name", size)) for size in axes)
    outputs = ", ".join(dict.fromkeys(re.findall(r"\by\d+\b", body)))
    file = making.onnx_file(
        f"g (float[{shape}] x) => ({outputs}) {{ {body} }}", folder / "m.onnx", 20
    )
    onnx.save(onnx.shape_inference.infer_shapes(onnx.load(file)), file)
    return file, spec.inputs


def feeds(shapes):
    """At both ends of the range, and at sizes between."""
    rng = np.random.default_rng(0)
    ends = [{d: d.least for d in shapes.dynamic}, {d: d.most for d in shapes.dynamic}]
    between = [{d: int(rng.integers(d.least, d.most)) for d in shapes.dynamic} for _ in range(6)]
    return [trials.draw(shapes, trials.Trial("", sizes), rng) for sizes in (*ends, *between)]
