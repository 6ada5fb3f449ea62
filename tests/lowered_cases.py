"""One small graph for each rule of the repairs and of the edge targets."""

import numpy as np

from tests.lowered import Case

_RNG = np.random.default_rng(0)
LINE, ROWS, IMAGE = "float[96] x", "float[6,16] x", "float[2,2,8,9] x"
VOLUME, PAIR = "float[1,2,4,5,4] x", f"{ROWS}, float[6,16] z"
FINITE, INFINITE = ("finite",), ("finite", "infinite")
UNMASKED = ("finite", "infinite", "nan")
"""Sums of float32's lowest overflow in one order and not in another."""
NUMBERS = ("finite", "infinite", "masked")
"""ONNX leaves open what a NaN does to a maximum or a sort, so the export spells that out."""


def floats(*shape):
    return _RNG.normal(size=shape).astype(np.float32)


def case(inputs, body, *, ranges=None, odd=UNMASKED, relative=False, spares_nan=False, **weights):
    return Case(inputs, body, weights, ranges or {}, odd, relative, spares_nan)


def each(template, operators):
    """One output for each operator."""
    return " ".join(f"y{n} = {template.format(op)}" for n, op in enumerate(operators.split()))


EVERY = (*UNMASKED, "masked")
ELEMENTWISE = {
    **{
        op: case(LINE, f"y = {op}(x)", odd=EVERY, relative=True)
        for op in (
            *("Abs", "Asinh", "Atan", "Ceil", "Celu<alpha=2.0>", "Cosh", "Elu", "Erf", "Exp"),
            *("Floor", "LeakyRelu", "Log", "Reciprocal", "Relu", "Round", "Selu"),
            *("Sigmoid", "Sign", "Sinh", "Softplus", "Softsign", "Sqrt", "Tanh", "IsInf", "IsNaN"),
            *("ThresholdedRelu", "Cast<to=9>"),
        )
    },
    **{
        op: case(LINE, f"y = {op}(x)", odd=EVERY)
        for op in ("Gelu", 'Gelu<approximate="tanh">', "HardSigmoid", "HardSwish", "Mish")
    },
    **{op: case(LINE, f"y = {op}(x)") for op in ("Sin", "Cos")
    },
    "inverse functions": case(
        LINE, each("{}(x)", "Asin Atanh Acosh"), odd=UNMASKED, relative=True
    ),
    "acos": case(LINE, "y = Acos(x)"),
    "large positive": case(
        LINE, "p = Neg(x) " + each("{}(p)", "Sigmoid Sqrt Log Asinh Acosh Softplus Tanh"),
        odd=["masked"], relative=True,
    ),
    "far angles": case(LINE, "a = Mul(x, far) y = Sin(a) y1 = Cos(a)", far=np.float32(1e7)),
    "clamps": case(LINE, "y = Clip(x, zero, six) y1 = Clip(x, half) y2 = Clip(x, , half)"),
    "computed clamp": case(f"{LINE}, float low", "y = Clip(x, low, six)"),
    "five axes": case(VOLUME, each("{}(x)", "Relu Log Sign Reciprocal") + " y4 = Max(x, zero)"),
    "prelu": case(ROWS, "y = PRelu(x, w)", w=floats(16)),
    "casts": case(LINE, "y = Cast<to=7>(x) y1 = Cast<to=6>(x)", odd=FINITE),
    "to bytes": case(LINE, "y = Cast<to=2>(x)", odd=FINITE),
    "sigmoid's tail": case(
        ROWS, "p = Sigmoid(x) y = Log(p) s = ReduceSum(p, v1) y1 = Div(p, s)", odd=FINITE
    ),
    "softmax's tail": case(ROWS, "p = Softmax(x) y = Log(p)", odd=FINITE, ranges={"x": (-30, 30)}),
    "division": case(PAIR, "y = Div(x, z) y1 = Div(z, x)", relative=True),
    "division by a negated zero": case(PAIR, "n = Neg(z) y = Div(x, n)", odd=FINITE),
    "extremes of two": case(PAIR, "y = Max(x, z) y1 = Max(z, x) y2 = Min(x, z) y3 = Min(z, x)"),
    "comparisons": case(PAIR, each("{}(x, z)", "Equal Less LessOrEqual Greater GreaterOrEqual")),
    "remainder": case(PAIR, "y = Mod<fmod=1>(x, z) y1 = Mod<fmod=1>(z, x)"),
    "remainder by a constant": case(LINE, "y = Mod<fmod=1>(x, by)", by=np.float32(0.1)),
    "powers": case(
        PAIR, "y = Pow(x, half) y1 = Pow(x, six) y2 = Pow(x, m) y3 = Pow(x, z)", m=np.float32(-1)
    ),
    "choice": case(f"{PAIR}, bool[6,1] c", "y = Where(c, x, z) y1 = Trilu(x)", odd=EVERY),
    "quantized": case(
        ROWS, "q = QuantizeLinear(x, half, at) y = DequantizeLinear(q, half, at)",
        odd=NUMBERS, at=np.uint8(9),
    ),
    "quantized by its range": case(
        ROWS, "q, s, at = DynamicQuantizeLinear(x) y = DequantizeLinear(q, s, at)", odd=FINITE
    ),
}  # fmt: skip

LONG = "float[2,200000] x"
ALONG_AXES = {
    "sums": case(ROWS, each("{}(x, v1)", "ReduceSum ReduceMean ReduceL1 ReduceL2 ReduceSumSquare")),
    "extremes": case(ROWS, "y = ReduceMax(x, v1) y1 = ReduceMin(x, v0)", odd=NUMBERS),
    "positions": case(ROWS, "y = ArgMax<axis=1>(x) y1 = ArgMin(x)", odd=NUMBERS),
    "position in a vector": case(LINE, "y = ArgMax(x) y1 = Softmax(x)", odd=NUMBERS),
    "log-sum-exp": case(ROWS, "y = ReduceLogSumExp(x, v1)", odd=EVERY),
    "product": case(ROWS, "y = ReduceProd(x, v0)"),
    "softmax": case(ROWS, "y = Softmax(x) y1 = LogSoftmax(x) y2 = Softmax<axis=0>(x)", odd=EVERY),
    "running sum": case(ROWS, "y = CumSum(x, i1)"),
    "long sums": case(LONG, "a = Abs(x) y = ReduceSum(a, v1) y1 = ReduceMean(a, v1)", odd=FINITE),
    "long running sum": case("float[1,200000] x", "a = Abs(x) y = CumSum(a, i1)", odd=FINITE),
    "mean of a large image": case(
        "float[1,1,480,640] x", "a = Abs(x) y = GlobalAveragePool(a)", odd=FINITE
    ),
    "unit vectors": case(ROWS, "y = LpNormalization(x) y1 = LpNormalization<p=1>(x)", odd=FINITE),
    "layer norm": case(ROWS, "y = LayerNormalization(x, w)", w=floats(16)),
    "layer norm of a sum": case(
        ROWS, "h = MatMul(x, m) s = Add(h, x) y = LayerNormalization(s, w)",
        w=floats(16), m=floats(16, 16) / 1e4, odd=FINITE,
    ),
    "layer norm along time": case(
        "float[1,1,16] x", "h = Conv(x, k) y = LayerNormalization(h, w)",
        w=floats(16), k=np.ones((16, 1, 1), "f") * np.arange(-8, 8, dtype="f").reshape(16, 1, 1),
        odd=FINITE,
    ),
    "instance norm": case(IMAGE, "y = InstanceNormalization(x, w, w)", w=floats(2)),
    "instance norm of a large image": case(
        "float[1,1,480,640] x", "y = InstanceNormalization(x, w, w)", w=floats(1), odd=FINITE
    ),
    "batch norm": case(
        IMAGE, "y = BatchNormalization(x, w, w, w, v)", w=floats(2), v=np.float32([1, 2])
    ),
    "sort": case(ROWS, "y, y1 = TopK(x, k) y2, y3 = TopK<largest=0>(x, k)", k=[16], odd=NUMBERS),
    "best few": case(ROWS, "y, at = TopK(x, v3) y1 = GatherElements<axis=1>(x, at)", odd=NUMBERS),
    "long sort": case("float[4200] x", "y, y1 = TopK(x, k)", k=[4200], odd=INFINITE),
    "matrix products": case(
        ROWS, 'y = MatMul(x, w) y1 = Einsum<equation="Ab,bc->cA">(x, w) '
        "y2 = Gemm<alpha=2.0>(x, w, b)", w=floats(16, 3), b=floats(6, 1),
    ),
    "broadcast product": case(
        "float[2,1,2,9] x", "p = MatMul(w, x) y = Reshape(p, to)", w=floats(1, 12, 2),
        to=[2, 3, 4, 9],
    ),
    "determinant": case("float[5,2,2] x", "y = Det(x)", odd=FINITE, ranges={"x": (-5, 5)}),
    "fourier": case("float[2,12,1] x", "y = DFT<onesided=1>(x, , i1)", odd=FINITE),
    **{
        op: case(
            "float[3,2,4] x", f"y, y1 = {op}<hidden_size=2>(x, w, r)", odd=FINITE,
            w=floats(1, gates, 4), r=floats(1, gates, 2),
        )
        for op, gates in (("LSTM", 8), ("GRU", 6), ("RNN", 2))
    },
}  # fmt: skip


def pooled(op, window, inputs=IMAGE, results="y"):
    return case(inputs, f"{results} = {op}<{window}>(x)", odd=NUMBERS if "Max" in op else UNMASKED)


def resized(options, size=(11, 20)):
    body = f"y = Resize<{options}>(x, , , to)"
    return case(IMAGE, body, to=[2, 2, *size], spares_nan="nearest" not in options)


def sampled(mode, outside):
    """The shift keeps tiny coordinates off a pixel's centre, where rounding picks the taps."""
    options = f'mode="{mode}", padding_mode="{outside}"'
    body = f"f = Mul(z, far) g = Add(f, shift) y = GridSample<{options}>(x, g)"
    far = np.float32([1, 3, 0.25, 1 if outside == "reflection" else 1e10]).reshape(4, 1, 1)
    return case(
        f"{IMAGE}, float[2,4,5,2] z",
        body,
        far=far,
        shift=np.float32(0.013),
        ranges={"z": (-20, 20)} if outside == "reflection" else {},
        spares_nan=True,
    )


PLACING = "coordinate_transformation_mode"
PADDED = "kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]"
BOXES = f"{IMAGE}, float[5,4] z, int64[5] i"
WINDOWS = {
    "max pooling": pooled("MaxPool", "kernel_shape=[2,2], strides=[2,2]"),
    "padded max pooling": pooled("MaxPool", PADDED),
    "rounded-up max pooling": pooled("MaxPool", "kernel_shape=[2,2], strides=[2,2], ceil_mode=1"),
    "dilated max pooling": pooled("MaxPool", "kernel_shape=[2,2], dilations=[2,1]"),
    "uneven max pooling": pooled("MaxPool", "kernel_shape=[2,3], strides=[2,1]"),
    "max pooling of a line": pooled("MaxPool", "kernel_shape=[3], pads=[1,1]", "float[2,3,9] x"),
    "max pooling of a volume": pooled("MaxPool", "kernel_shape=[2,2,2], strides=[2,2,2]", VOLUME),
    "max pooling with positions": pooled("MaxPool", PADDED, results="y, y1"),
    "global pooling": case(IMAGE, "y = GlobalMaxPool(x) y1 = GlobalAveragePool(x)", odd=INFINITE),
    "average pooling": pooled("AveragePool", "kernel_shape=[2,2], strides=[2,2]"),
    "padded average pooling": pooled("AveragePool", PADDED),
    "average with its padding": pooled("AveragePool", f"{PADDED}, count_include_pad=1"),
    "rounded-up average": pooled("AveragePool", "kernel_shape=[3,2], strides=[2,2], ceil_mode=1"),
    "average of a padded image": case(
        IMAGE, "a = Pad(x, p) y = AveragePool<kernel_shape=[3,3]>(a)", p=[0, 0, 1, 0, 0, 0, 1, 2]
    ),
    "dilated average": pooled("AveragePool", "kernel_shape=[2,2], dilations=[2,1]"),
    "unpooling": case(
        IMAGE, "p, at = MaxPool<kernel_shape=[2,2], strides=[2,2]>(x) "
        "y = MaxUnpool<kernel_shape=[2,2], strides=[2,2]>(p, at, to)", to=[2, 2, 8, 9], odd=NUMBERS,
    ),
    "convolution": case(IMAGE, "y = Conv<pads=[1,1,1,1]>(x, w)", w=floats(3, 2, 3, 3)),
    "depthwise convolution": case(IMAGE, "y = Conv<group=2>(x, w)", w=floats(2, 1, 1, 2)),
    "convolution and clamp": case(IMAGE, "c = Conv(x, w) y = Relu(c)", w=floats(3, 2, 1, 1)),
    "convolution of a volume": case(VOLUME, "y = Conv(x, w)", w=floats(2, 2, 2, 2, 2)),
    "deconvolution": case(IMAGE, "y = ConvTranspose<strides=[2,2]>(x, w)", w=floats(2, 3, 3, 3)),
    "dilated deconvolution": case(
        IMAGE, "y = ConvTranspose<strides=[2,2], dilations=[2,2]>(x, w)", w=floats(2, 3, 2, 2)
    ),
    "deconvolution of a volume": case(
        VOLUME, "y = ConvTranspose<strides=[2,1,2]>(x, w)", w=floats(2, 2, 2, 2, 3)
    ),
    "fold": case("float[1,8,9] x", "y = Col2Im(x, to, by)", to=[4, 4], by=[2, 2]),
    "linear resize": resized('mode="linear"'),
    "linear resize by corners": resized(f'mode="linear", {PLACING}="align_corners"', (15, 4)),
    "asymmetric resize": resized(f'mode="linear", {PLACING}="asymmetric"'),
    "cubic resize": resized('mode="cubic"'),
    "antialiased resize": resized('mode="linear", antialias=1, exclude_outside=1', (3, 4)),
    "nearest resize": resized(f'nearest_mode="floor", {PLACING}="asymmetric"'),
    "nearest resize by centres": resized('mode="nearest"', (4, 6)),
    **{
        f"{mode} sampling, {outside}": sampled(mode, outside)
        for mode, outside in (
            *(("linear", "zeros"), ("linear", "border"), ("linear", "reflection")),
            *(("nearest", "zeros"), ("nearest", "border")),
        )
    },
    "affine grid": case("float[2,2,3] x", "y = AffineGrid(x, to)", to=[2, 1, 3, 4], odd=FINITE),
    "deformable convolution": case(
        f"{IMAGE}, float[2,8,7,8] z", "y = DeformConv(x, w, z)", w=floats(2, 2, 2, 2), odd=FINITE
    ),
    "roi align": case(
        BOXES, "y = RoiAlign<output_height=2, output_width=3, sampling_ratio=2, "
        f'{PLACING}="output_half_pixel">(x, z, i)', ranges={"i": (0, 1)}, spares_nan=True,
    ),
    "roi pool": case(
        f"{IMAGE}, float[5,4] z", "b = Concat<axis=1>(first, z) "
        "y = MaxRoiPool<pooled_shape=[2,2]>(x, b)", first=np.zeros((5, 1), "f"), odd=FINITE,
    ),
    "pads": case(
        IMAGE, 'y = Pad(x, p, low) y1 = Pad<mode="reflect">(x, p) y2 = Pad<mode="edge">(x, p)',
        p=[0, 0, 1, 2, 0, 0, 2, 1], low=np.float32("-inf"), odd=EVERY,
    ),
}  # fmt: skip

INDEXED, PLACES = f"{PAIR}, int64[6,16] i", {"i": (-6, 5)}
KEPT = f"{ROWS}, bool[6] c"
SUPPRESSION = "y = NonMaxSuppression<center_point_box={}>(z, x, v7, overlap)"
SELECTING = {
    "gathers": case(
        INDEXED, "y = Gather(x, i) y1 = GatherElements(x, i)", ranges=PLACES, odd=EVERY
    ),
    "scatter": case(INDEXED, "y = ScatterElements(z, i, x)", ranges=PLACES, odd=EVERY),
    "crowded scatter": case(
        f"{LINE}, float[6] z, int64[96] i", "y = ScatterElements(z, i, x)", ranges=PLACES
    ),
    **{
        f"scatter by {how}": case(
            INDEXED, f'y = ScatterElements<reduction="{how}">(z, i, x)', ranges=PLACES,
            odd=UNMASKED if how in ("add", "mul") else NUMBERS,
        )
        for how in ("add", "mul", "max", "min")
    },
    "scatter of rows": case(
        f"{PAIR}, int64[6,1] i", 'y = ScatterND(z, i, x) y1 = ScatterND<reduction="add">(z, i, x)',
        ranges=PLACES,
    ),
    "one hot": case(
        "int64[9] i", "y = OneHot(i, i6, levels)", ranges=PLACES, levels=np.float32(["-inf", 0])
    ),
    "nonzero": case(ROWS, "y = NonZero(x)"),
    "kept rows": case(KEPT, "y = Compress<axis=0>(x, c) y1 = ReduceSum(y, v0)"),
    "sorted rows": case(
        f"{LINE}, bool[96] c", "a = Compress(x, c) k = Shape(a) y, y1 = TopK(a, k) "
        "y2, y3 = TopK<largest=0>(a, k)", odd=EVERY,
    ),
    "distinct": case("float[24] x", "y, y1, y2, y3 = Unique(x)", odd=NUMBERS),
    "computed k": case(
        f"{LINE}, bool[96] c", "f = Cast<to=7>(c) k = ReduceSum(f) y, y1 = TopK(x, k)", odd=NUMBERS
    ),
    **{
        name: case(
            "float[1,2,12] x, float[1,12,4] z", SUPPRESSION.format(centred),
            overlap=np.float32([0.25]), odd=NUMBERS,
        )
        for centred, name in enumerate(("suppression", "suppression of centred boxes"))
    },
    "branch": case(
        f"{ROWS}, bool c", "y = If<then_branch=t () => (float[6,16] a) { a = Sqrt(x) }, "
        "else_branch=e () => (float[6,16] b) { b = Reciprocal(x) }>(c)",
    ),
    "loop": case(
        ROWS, "y = Loop<body=b (int64 t, bool c, float[6,16] a) => (bool d, float[6,16] e) "
        "{ d = Identity(c) e = Max(a, zero) }>(i3, , x)",
    ),
}  # fmt: skip

WHOLE = "int64[6,8] i, int64[6,8] j"


def integers(bits):
    """Their operands are as large as results of that many bits allow."""

    def within(body, room, inputs=WHOLE, **weights):
        ends = (-(2**room) + 1, 2**room - 1)
        return case(inputs, body, ranges={"i": ends, "j": ends}, **weights)

    odd = "e = Mul(j, i2) d = Add(e, i1) "
    cases = {
        "arithmetic": within(each("{}(i, j)", "Add Sub Max Min Equal Less"), bits - 1),
        "signs": within(each("{}(i)", "Abs Neg Sign Cast<to=9> Cast<to=1> Cast<to=2>"), bits),
        "products": within("y = Mul(i, j) t = Transpose(j) y1 = MatMul(i, t)", bits // 2 - 2),
        "product along an axis": within("y = ReduceProd(i, v0)", bits // 6),
        "powers": within("y = Pow(i, i3)", bits // 3),
        "quotients": within(odd + each("{}(i, d)", "Div Mod") + " y2 = Mod(i, i7)", bits - 2),
        "sums": within("y = ReduceSum(i, v1) y1 = CumSum(i, i1) y2 = ReduceSum(i, v0)", bits - 3),
        "extremes": within("y = ReduceMax(i, v1) y1 = ReduceMin(i, v1)", bits),
        "positions": within("y = ArgMax<axis=1>(i) y1 = ArgMin(i)", bits),
        "sort": within("y, y1 = TopK(i, v7) y2, y3 = TopK<largest=0>(i, v3)", bits),
        "distinct": within("y, y1 = Unique(i)", bits, "int64[16] i"),
        "clamp": within("y = Clip(i, low, high)", bits, low=-(2**24) - 1, high=2**29 + 3),
        "bits": within(each("Bitwise{}(i, j)", "And Or Xor") + " y3 = BitwiseNot(i)", bits - 1),
        "pad": within("y = Pad(i, p, fill)", bits, p=[1, 0, 0, 2], fill=2**30 + 1),
        "kept extremes": within(
            "a = Compress<axis=0>(i, c) b = Concat<axis=0>(j, a) y = ReduceMax(b, v0) "
            "y1 = ReduceMin(b, v0)", bits, f"{WHOLE}, bool[6] c",
        ),
        "scatter": within(
            'k = Mod(j, i6) y = ScatterElements<reduction="add">(j, k, i) '
            'y1 = ScatterElements<reduction="max">(j, k, i)', bits - 6,
        ),
    }  # fmt: skip
    return {f"{name} of {bits + 1} bits": each for name, each in cases.items()}


SMALL = {
    "open clamp": case(
        "int64[9] i", "y = Clip(i, i1, far)", ranges={"i": (-9, 9)}, far=2**63 - 1
    ),
    "bytes": case(
        "uint8[40] i, uint8[40] j", each("{}(i, j)", "Add Sub Mul Max BitwiseXor"),
        ranges={"i": (0, 255), "j": (0, 255)},
    ),
    "shifts": case(
        "uint8[40] i, uint8[40] j", each('BitShift<direction="{}">(i, j)', "LEFT RIGHT"),
        ranges={"i": (0, 255), "j": (0, 7)},
    ),
    "quantized product": case(
        "uint8[3,300] i", "y = MatMulInteger(i, w)", ranges={"i": (0, 255)},
        w=np.full((300, 2), 255, np.uint8),
    ),
}  # fmt: skip
NARROW, WIDE = integers(31) | SMALL, integers(63)
CASES = ELEMENTWISE | ALONG_AXES | WINDOWS | SELECTING | NARROW | WIDE
