"""Each graph that classic TensorRT would compute wrongly, before and after its repair."""

from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir
import pytest

from modelkiln.export.spelling import spell_out
from modelkiln.repairs.application import matching
from modelkiln.repairs.padding.rules import PaddedOutputs
from modelkiln.runners.gpu import find_gpu
from modelkiln.targets.repair_trials import RULES
from modelkiln.targets.tensorrt import flavour
from modelkiln.targets.tensorrt.network import Network
from modelkiln.targets.tensorrt.repairs.miscomputed import Miscomputed
from tests import classic, repairing

FAULTS = {rule.code: rule for rule in RULES["tensorrt"] if isinstance(rule, Miscomputed)}
INF = np.float32("inf")


def noise(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def floats(*numbers):
    return np.array(numbers, np.float32)


def boxes(*shape):
    corners = np.abs(noise(*shape, 2)) * 4
    return np.concatenate([corners, corners + 3], -1)


@dataclass
class Case:
    code: str | None
    """None if the export spells it out."""
    text: str
    feed: dict
    weights: dict = field(default_factory=dict)
    opset: int = 18
    ranges: dict | None = None

    def model(self):
        return repairing.parse(f"g {self.text}", self.opset, **self.weights)


CLASSES = """(float[2,n,4] b, float[2,3,n] s) => (int64[k,3] y)
    { y = NonMaxSuppression(b, s, most, overlap, least) }"""
LIMITS = {"most": [3], "overlap": floats(0.3), "least": floats(-0.5)}
STACKING = """(float[3] x) => (float[3] last, float[k,3] y) {
    last, y = Loop(most, yes, x) <body = b (int64 i, bool c, float[3] a) => (bool on, float[3] d,
    float[3] row) { d = Add(a, a) row = Neg(d) top = ReduceMax<keepdims=0>(d) on = Less(top, ten) }>
}"""
TURNS = {"most": 9, "yes": True, "ten": np.float32(10)}
SHARE = """(float[n] x) => (float[k] y) {
    size = Shape(x) wide = Cast<to=11>(size) part = Mul(wide, share) end = Cast<to=7>(part)
    y = Slice(x, zero, end) }"""
ALIGN = "(float[1,2,6,6] x, float[2,4] r) => (float[2,2,2,2] y) {{ y = RoiAlign<{}>(x, r, i) }}"
CELLS = "output_height=2, output_width=2"
GRID = """(float[1,1,4,4] x, float[1,2,2,2] g) => (float[1,1,2,2] y)
    { y = GridSample<mode="linear">(x, g) }"""
GRID_FEED = {"x": noise(1, 1, 4, 4), "g": noise(1, 2, 2, 2) / 3}
POOL = """(float[1,1,n,5] x) => (float[1,1,a,b] y)
    { y = MaxPool<kernel_shape=[2,2], strides=[2,2], pads=[1,1,1,1], ceil_mode=1>(x) }"""
CASES = {
    "classes": Case("exact-nms", CLASSES, {"b": boxes(2, 9), "s": noise(2, 3, 9)}, LIMITS),
    "gather": Case(
        "negative-indices",
        "(float[n,2] x) => (float[2,2] y) { y = Gather(x, i) }",
        {"x": noise(5, 2)},
        {"i": [-2, 1]},
        ranges={"n": (2, 4, 9)},
    ),
    "gather-nd": Case(
        "negative-indices",
        "(float[n,3] x, int64[2,2] i) => (float[2] y) { y = GatherND(x, i) }",
        {"x": noise(5, 3), "i": [[-1, 0], [1, -2]]},
    ),
    "scatter": Case(
        "negative-indices",
        "(float[4] x, int64[2] i, float[2] u) => (float[4] y) { y = ScatterElements(x, i, u) }",
        {"x": noise(4), "i": [-1, 0], "u": floats(7, 8)},
    ),
    "scatter-nd": Case(
        "negative-indices",
        "(float[4,2] x, float[1,2] u) => (float[4,2] y) { y = ScatterND(x, i, u) }",
        {"x": noise(4, 2), "u": floats([7, 8])},
        {"i": [[-1]]},
    ),
    "one-hot": Case(
        "negative-indices",
        "(int64[2] i) => (float[2,3] y) { y = OneHot(i, depth, values) }",
        {"i": [-1, 0]},
        {"depth": 3, "values": floats(0, 1)},
    ),
    "corner": Case(
        "corner-scatter",
        """(float[3,4] x, float[2,2] u) => (float[3,4] y)
        { y = ScatterElements<reduction="add">(x, i, u) }""",
        {"x": noise(3, 4), "u": noise(2, 2)},
        {"i": [[1, 2], [1, 0]]},
    ),
    "pooling": Case("extra-window", POOL, {"x": noise(1, 1, 5, 5)}),
    "resize": Case(
        "fractional-scale",
        '(float[1,1,n,4] x) => (float[1,1,a,2] y) { y = Resize<mode="linear">(x, "", s) }',
        {"x": noise(1, 1, 7, 4)},
        {"s": floats(1, 1, 0.5, 0.5)},
        ranges={"n": (2, 4, 9)},
    ),
    "computed-bias": Case(
        "deconvolution-border",
        """(float[1,1,3] x, float[1] b) => (float[1,1,7] y)
        { y = ConvTranspose<strides=[2], output_padding=[1]>(x, w, b) }""",
        {"x": noise(1, 1, 3), "b": floats(5)},
        {"w": noise(1, 1, 2)},
    ),
    "output-shape": Case(
        "deconvolution-border",
        """(float[1,1,3] x) => (float[1,1,6] y)
        { y = ConvTranspose<strides=[2], output_shape=[6]>(x, w) }""",
        {"x": noise(1, 1, 3)},
        {"w": noise(1, 1, 3)},
    ),
    "deform": Case(
        "uneven-deform-conv",
        """(float[1,1,4,4] x, float[1,18,4,4] o) => (float[1,1,4,4] y)
        { y = DeformConv<pads=[1,2,1,2], dilations=[1,2]>(x, w, o) }""",
        {"x": noise(1, 1, 4, 4), "o": noise(1, 18, 4, 4)},
        {"w": noise(1, 1, 3, 3)},
        19,
    ),
    "empty-box": Case(
        "empty-regions",
        ALIGN.format(f"{CELLS}, sampling_ratio=0"),
        {"x": noise(1, 2, 6, 6), "r": floats([1, 1, 5, 5], [2, 1, 2, 4])},
        {"i": [0, 0]},
    ),
    "grid": Case("sampling-mode", GRID, GRID_FEED, opset=20),
    "log-sum-exp": Case(
        "shifted-log-sum-exp",
        "(float[3,2] x) => (float[3] y) { y = ReduceLogSumExp<keepdims=0>(x, axes) }",
        {"x": floats([100, 99], [-200, -201], [0, 1])},
        {"axes": [-1]},
    ),
    "causal-mask": Case(
        "infinite-triangle",
        "(float[n,n] x) => (float[n,n] y) { m = Sub(x, inf) y = Trilu<upper=1>(m, k) }",
        {"x": noise(3, 3)},
        {"inf": INF, "k": 1},
    ),
    "log-product": Case(
        "infinite-running-sum",
        "(float[2,n] x) => (float[2,n] y) { logs = Log(x) y = CumSum(logs, axis) }",
        {"x": floats([0, 2, 3], [1, 2, 0])},
        {"axis": 1},
    ),
    "mean": Case(
        "half-mean",
        "(float16[2] a, float16[2] b) => (float16[2] y) { y = Mean(a, b) }",
        {"a": np.float16([1, 2]), "b": np.float16([3, 8])},
    ),
    "early-exit": Case("stacked-turns", STACKING, {"x": floats(1, 2, 3)}, TURNS),
    "share": Case(
        "size-arithmetic",
        SHARE,
        {"x": noise(90)},
        {"share": [0.7], "zero": [0]},
        ranges={"n": (1, 50, 4000)},
    ),
    "no-threshold": Case(
        None,
        """(float[1,4,4] b, float[1,1,4] x) => (int64[k,3] y)
        { logs = Log(x) s = Add(logs, masks) y = NonMaxSuppression(b, s, most) }""",
        {"b": floats(*([n, n, n + 1, n + 1] for n in range(4)))[None], "x": floats([[0, 1, 1, 9]])},
        {"most": [9], "masks": floats(0, np.finfo("f").min, -1, 0)},
        ranges={"x": (0, 9)},
    ),
    "no-side": Case(None, "(float[3,3] x) => (float[3,3] y) { y = Trilu(x) }", {"x": noise(3, 3)}),
    "no-ratio": Case(
        None,
        ALIGN.format(CELLS),
        {"x": noise(1, 2, 6, 6), "r": floats([1, 1, 5, 5], [0, 1, 5, 4])},
        {"i": [0, 0]},
    ),
    "selu": Case(None, "(float[3] x) => (float[3] y) { y = Selu(x) }", {"x": floats(-9, -1, 1)}),
    "named-mode": Case(None, GRID, GRID_FEED, opset=20),
}


def agree(got, wanted):
    return all(
        a.shape == b.shape and np.allclose(a, b, 1e-5, 1e-6)
        for a, b in zip(got, wanted, strict=True)
    )


def mended(case, **spec):
    if case.code:
        return repairing.repaired(FAULTS[case.code], case.model(), case.ranges, **spec)
    context = repairing.context_of(case.model(), case.ranges, **spec)
    spell_out(context.model, context.shapes)
    return context


def faults_in(context):
    return [code for code, rule in FAULTS.items() if matching(rule, context)]


def test_every_fault_has_a_case():
    assert set(FAULTS) <= {case.code for case in CASES.values()}


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_classic_computes_the_graph_wrongly_and_the_mended_one_rightly(case):
    wanted = repairing.run(case.model(), case.feed)
    assert not agree(classic.run(case.model(), case.feed), wanted)
    context = mended(case, target="onnx")
    assert agree(repairing.run(context.model, case.feed), wanted)
    assert agree(classic.run(context.model, case.feed), wanted)
    assert case.code is None or not faults_in(context)


@pytest.mark.parametrize(
    "name", ["gather", "scatter", "resize", "share", "causal-mask", "log-product", "log-sum-exp"]
)
def test_the_mended_graph_builds(name, tensorrt):
    repairing.assert_builds(mended(CASES[name], target="onnx"))


def test_the_installed_parser_keeps_the_extra_window_until_it_is_repaired(tensorrt, tmp_path):
    def width(model):
        ir.save(model, tmp_path / "model.onnx")
        [output] = Network(flavour.installed()[-1], tmp_path / "model.onnx").outputs()
        return output.shape[3]

    case = Case("extra-window", POOL.replace(",n,", ",5,"), CASES["pooling"].feed)
    assert repairing.run(case.model(), case.feed)[0].shape[3] == 3
    assert (width(case.model()), width(mended(case).model)) == (4, 3)


@pytest.mark.parametrize(
    ("text", "weights"),
    [
        ("(float[4,2] x) => (float[2] y) { y = Gather(x, i) }", {"i": -1}),
        ("(float[n,2] x) => (float[2] y) { i = ArgMax<keepdims=0>(x) y = Gather(x, i) }", {}),
        (POOL.replace("kernel_shape=[2,2]", "kernel_shape=[3,3]"), {}),
        (POOL.replace("n,5", "4,6"), {}),
        (
            '(float[1,1,n,4] x) => (float[1,1,a,2] y) { y = Resize(x, "", s) }',
            {"s": floats(1, 1, 2, 0.5)},
        ),
        ("(float[n,n] x) => (float[n,n] y) { t = Trilu(x) y = CumSum(t, axis) }", {"axis": 0}),
        (CLASSES.replace("2,3,n", "2,1,n"), LIMITS),
        (SHARE, {"share": [0.5], "zero": [0]}),
        (STACKING.replace("Less(top, ten)", "Identity(c)"), TURNS),
    ],
)
def test_an_ordinary_use_is_left_alone(text, weights):
    model = repairing.parse(f"g {text}", **weights)
    assert faults_in(repairing.context_of(model, {"n": (1, 4, 5000)}, target="onnx")) == []


@pytest.mark.parametrize("count", [0, 1, 9])
@pytest.mark.parametrize("most", [0, 2, 2**63 - 1])
def test_the_exact_suppression_takes_any_count_and_limit(count, most):
    model = repairing.parse(f"g {CLASSES}", **LIMITS | {"most": [most]})
    feed = {"b": boxes(2, count), "s": noise(2, 3, count).round(1)}
    repairing.assert_same(FAULTS["exact-nms"], model, feed, ranges={"n": (0, 4, 9)}, target="onnx")


def test_the_exact_suppression_builds_once_its_selection_is_padded(tensorrt):
    rules = [FAULTS["exact-nms"], PaddedOutputs()]
    context = repairing.repaired(rules, CASES["classes"].model(), target="onnx", repairs="all")
    assert "NonMaxSuppression" not in {node.op_type for node in context.model.graph}
    repairing.assert_builds(context)


def test_one_box_past_the_limit_anywhere_in_the_range_is_a_fault():
    model = repairing.parse(f"g {CLASSES.replace('2,3,n', '2,1,n')}", **LIMITS)
    context = repairing.context_of(model, {"n": (1, 4, 5001)}, target="onnx")
    assert faults_in(context) == ["exact-nms"]


@pytest.mark.parametrize(
    ("name", "bundles", "is_fault"),
    [
        ("classes", ["device"], False),
        ("log-sum-exp", [], False),
        ("log-sum-exp", ["device"], True),
        ("pooling", [], True),
    ],
)
def test_rtx_gets_the_repairs_that_it_or_a_device_needs(name, bundles, is_fault, monkeypatch):
    monkeypatch.setattr(flavour, "imported", lambda: flavour.Flavour("tensorrt-rtx", None))
    assert bool(faults_in(repairing.context_of(CASES[name].model(), bundles=bundles))) == is_fault


def converted(case, convert, folder, **spec):
    """Converts the case as an upload, with its feed as a sample."""
    ir.save(case.model(), folder / "upload.onnx")
    feed = {name: np.asarray(value) for name, value in case.feed.items()}
    inputs = [
        item.model_dump(exclude_none=True)
        | ({"low": -2, "high": 1} if feed[item.name].dtype.kind == "i" else {})
        for item in repairing.context_of(case.model(), case.ranges).shapes.inputs
    ]
    samples = {f"0/{name}": value for name, value in feed.items()}
    return convert(folder / "upload.onnx", *inputs, samples=samples, **spec)


@pytest.mark.long
@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_each_case_ends_in_an_engine_with_the_installed_tensorrt(case, convert, tmp_path, tensorrt):
    report = converted(case, convert, tmp_path, target="tensorrt", repairs="all").report
    assert report.status == "succeeded", report.failure


@pytest.mark.gpu
@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_the_engine_of_each_case_agrees_on_a_gpu(case, convert, tmp_path):
    if reason := flavour.installed()[-1].why_not_on(find_gpu()):
        pytest.skip(reason)
    # Under `all` the padding would take the place of TensorRT's own layers.
    level = "all" if flavour.imported().is_rtx else "safe"
    spec = {"target": "tensorrt", "repairs": level, "require_validation": True}
    report = converted(case, convert, tmp_path, **spec).report
    assert report.status == "succeeded", report.failure


def test_a_batch_first_recurrent_layer_is_repaired_or_fails_the_job(convert, tmp_path, tensorrt):
    text = "(float[2,3,4] x) => (float[2,3,1,5] y) { y = GRU<hidden_size=5, layout=1>(x, w, r) }"
    case = Case(None, text, {"x": noise(2, 3, 4)}, {"w": noise(1, 15, 4), "r": noise(1, 15, 5)})
    repaired = converted(case, convert, tmp_path, target="tensorrt").report
    assert (repaired.status, [each.code for each in repaired.repairs]) == (
        "succeeded",
        ["batch-first"],
    )
    left = converted(case, convert, tmp_path, target="tensorrt", repairs="none")
    assert left.code == "tensorrt-unsupported"
