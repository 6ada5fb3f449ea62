"""Where Q/DQ nodes go, how they are calibrated, fp8, and detectors."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch
import torchvision
from torch import Tensor, nn

from modelkiln import Spec
from modelkiln.precision.formats import FORMATS
from modelkiln.precision.histograms import Histogram
from modelkiln.verify import tally
from tests import making
from tests.qdq_rules import breaches

IMAGE = {"name": "x", "shape": [2, 3, 16, 16]}


def draws(count, *shape):
    return {"x": np.random.default_rng(0).standard_normal([count, *shape], np.float32)}


def conv(inputs, outputs, size=3):
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, size, padding=size // 2), nn.BatchNorm2d(outputs)
    )


class Network(nn.Module):
    """Has a stem with pooling, both kinds of residual block, a concatenation and a narrow head."""

    def __init__(self):
        super().__init__()
        self.stem, self.a, self.b = conv(3, 32), conv(32, 32), conv(32, 32)
        self.c, self.d, self.shortcut = conv(32, 48), conv(48, 48), conv(32, 48, 1)
        self.branch, self.joined, self.head = conv(48, 32), conv(80, 32), nn.Linear(32, 5)

    def forward(self, x: Tensor) -> Tensor:
        x = torch.max_pool2d(self.stem(x).relu(), 2)
        x = (x + self.b(self.a(x).relu())).relu()
        x = (self.shortcut(x) + self.d(self.c(x).relu())).relu()
        x = self.joined(torch.cat([x, self.branch(x).relu() * 3], 1)).relu()
        return self.head(x.flatten(2).transpose(1, 2))


@pytest.mark.parametrize("precision", ["int8", "fp8"])
def test_a_network_is_quantized_by_nvidias_rules(convert, tensorrt, precision):
    spec = {"precision": precision, "target": "tensorrt", "accuracy": {"top1": 0.8}}
    result = convert(model := Network(), IMAGE, samples=draws(12, 2, 3, 16, 16), **spec)
    assert result.report.engine, result.report.failure
    onnx.checker.check_model(file := result.out / "model.onnx", full_check=True)
    assert breaches(ir.load(file), {"x": IMAGE["shape"]}) == []
    lowering = result.report.lowering
    narrow = {"head"} if precision == "int8" else {"stem.0", "head"}
    assert {x.location.module: x.kept for x in lowering.layers if x.kept} == dict.fromkeys(
        narrow, "speed"
    )
    assert set(lowering.multiply_adds) == {precision, "fp16"}
    assert lowering.multiply_adds[precision] > 0.95
    assert "kept-in-float32" not in result.warnings
    x = torch.randn(2, 3, 16, 16)
    wanted = model(x).detach().numpy()
    assert np.std(result.run(x=x)["output"] - wanted) < 0.1 * wanted.std()


def test_the_rules_find_a_graph_that_breaks_them(tmp_path):
    def qdq(name, scale="s"):
        steps = f"{name}q = QuantizeLinear({name}, {scale}, z)"
        return f"{steps} {name}d = DequantizeLinear({name}q, {scale}, z)"

    text = f"""g (float[1,16,4,4] x, float[16,16,1,1] w, float[4,4] v) => (float[1,32,4,4] y)
    <float s = {{0.1}}, float t = {{0.2}}, int8 z = {{0}}> {{
        {qdq("x")} {qdq("w")} {qdq("v")}
        a = Conv(xd, wd) {qdq("a")} b = Relu(ad) {qdq("b")}
        c = Conv(bd, wd) d = Add(c, x)
        e = Concat<axis=1>(b, d) {qdq("e", "t")} y = MatMul(ed, vd)
    }}"""
    model = ir.load(making.onnx_file(text, tmp_path / "m.onnx"))
    rules = {line.partition(":")[0] for line in breaches(model, {"x": [1, 16, 4, 4]})}
    assert rules == {"inside a run", "residual sum", "concatenation", "narrow product", "float32"}


def test_a_matrix_vector_product_is_quantized_only_in_a_model_with_nothing_else(convert):
    class Pools(nn.Module):
        def __init__(self):
            super().__init__()
            self.each, self.pooled = nn.Linear(32, 32), nn.Linear(32, 32)

        def forward(self, x: Tensor) -> Tensor:
            return self.pooled(self.each(x).amax(0, keepdim=True))

    several = convert(Pools(), "x:4x32", samples=draws(16, 4, 32), precision="int8")
    assert [layer.kept for layer in several.report.lowering.layers] == [None, "speed"]
    assert not several.warnings
    one = convert(Pools(), "x:1x32", samples=draws(16, 1, 32), precision="int8")
    assert one.report.lowering.multiply_adds == {"int8": 1}
    assert "single vector" in one.warnings["not-faster"].summary


def test_a_rare_spike_is_clipped_only_if_the_result_gains(convert):
    """One feature has a spike in one sample. One model ignores that feature, and one reads it."""
    samples = draws(24, 1024, 32)
    samples["x"][5, 0, 0] = 30
    (model := nn.Linear(32, 32)).weight.data[:, 0] = 0
    spec = {"samples": samples, "precision": "int8"}
    assert convert(model, "x:1024x32", **spec).report.lowering.calibration != "maximum"
    samples["x"][5, 0, 0], model.weight.data[:, 0] = 9, 2
    samples["x"][:, 1:, 0] = samples["x"][:5, 0, 0] = samples["x"][6:, 0, 0] = 0
    result, x = convert(model, "x:1024x32", **spec), torch.tensor(samples["x"][5])
    assert result.report.lowering.calibration == "maximum"
    np.testing.assert_allclose(result.run(x=x)["output"][0], model(x)[0].detach(), rtol=0.02)


@pytest.mark.parametrize("method", ["percentile", "entropy", "least-squares"])
def test_each_method_clips_an_outlier_and_keeps_the_bulk(method):
    values = np.random.default_rng(0).standard_normal(2_000_000, np.float32)
    values[0] = 40
    (histogram := Histogram()).add(40, values)
    assert histogram.threshold("maximum", FORMATS["int8"]) == 40
    assert 3 < histogram.threshold(method, FORMATS["int8"]) < 15


def test_rounding_a_weight_does_not_shift_the_mean_result(convert):
    """Each weight is rounded down by the same amount, and every input is positive."""
    model = nn.Linear(256, 16)
    model.weight.data.fill_(10.4 / 127)[:, 0] = 1
    samples = {"x": np.abs(draws(16, 8, 256)["x"])}
    result = convert(model, "x:8x256", samples=samples, precision="int8", accuracy={"error": 1})
    x = torch.randn(8, 256).abs()
    assert result.report.lowering.kept_layers == 0
    assert abs(np.mean(result.run(x=x)["output"] - model(x).detach().numpy())) < 0.1  # else 0.64


def test_quantized_attention_has_all_four_factors_quantized(convert, tensorrt):
    class Attends(nn.Module):
        def __init__(self):
            super().__init__()
            self.qkv = nn.Linear(32, 96)

        def forward(self, x: Tensor) -> Tensor:
            q, k, v = self.qkv(x).view(2, 8, 3, 2, 16).permute(2, 0, 3, 1, 4).unbind()
            return nn.functional.scaled_dot_product_attention(q, k, v)

    spec = {"precision": "int8", "target": "tensorrt", "accuracy": {"top1": 0.5}}
    report = convert(Attends(), "x:2x8x32", samples=draws(8, 2, 8, 32), **spec).report
    assert report.lowering.multiply_adds == {"int8": 1}
    assert "quantized" in report.fusion.attention[0].why


@pytest.mark.parametrize("shape", [[8, 32], [2, 4, 32]])
@pytest.mark.parametrize("precision", ["int8", "fp8"])
def test_a_default_session_of_onnx_runtime_does_not_ruin_the_biases(convert, precision, shape):
    class Layers(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b, self.c = (nn.Linear(32, 32) for _ in range(3))
            self.a.bias.data *= 50

        def forward(self, x: Tensor) -> Tensor:
            return self.c(self.b(self.a(x / 10) @ self.c.weight + self.a.bias).relu())

    x, spec = torch.randn(shape), {"precision": precision, "accuracy": {"top1": 0.5}}
    result = convert(
        model := Layers(), {"name": "x", "shape": shape}, samples=draws(8, *shape), **spec
    )
    assert result.report.lowering.kept_layers == 0
    wanted = model(x).detach().numpy()
    assert np.std(result.run(x=x)["output"] - wanted) < 0.1 * wanted.std()


def test_a_graph_for_tensorrt_8_keeps_the_rest_in_float32(convert):
    spec = {"precision": "int8", "tensorrt_release": "8.6", "accuracy": {"top1": 0.8}}
    report = convert(Network(), IMAGE, samples=draws(8, 2, 3, 16, 16), **spec).report
    assert report.status == "succeeded", report.failure
    assert set(report.lowering.multiply_adds) == {"int8", "fp32"}


@pytest.mark.parametrize(
    ("spec", "says"),
    [
        ({"precision": "fp8", "tensorrt_release": "8.6"}, "use int8, or TensorRT 10.3 or later"),
        ({"precision": "fp8", "engine": {"dla_core": 0}}, "use fp16 or int8"),
        ({"precision": "fp8", "target": "executorch"}, "fp8 is for tensorrt and onnx"),
        ({"io_precision": "fp16"}, "needs `precision` to be fp16, int8 or fp8"),
        ({"io_precision": "bf16", "precision": "int8"}, "needs `precision` to be bf16"),
        ({"engine": {"strip_weights": True}, "tensorrt_release": "8.6"}, "needs TensorRT 10.0"),
        ({"engine": {"weight_streaming": True}, "tensorrt_release": "10.0"}, "needs TensorRT 10.1"),
        ({"engine": {"strip_weights": True}, "bundles": ["triton"]}, "refitted"),
    ],
)
def test_what_the_target_lacks_is_refused_with_what_would_work(spec, says):
    with pytest.raises(ValueError, match=says):
        Spec.model_validate(spec)


class Detector(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, 32, 3, padding=1), nn.ReLU(), nn.Conv2d(32, 16, 1))
        cells = torch.cartesian_prod(torch.arange(16.0), torch.arange(16.0))
        self.register_buffer("centres", cells * 8)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        rows = self.body(x)[0].flatten(1).T
        centres, sizes = self.centres + rows[:, :2] * 4, rows[:, 2:4].exp() * 10
        scores, labels = (rows[:, 4:7] * 6).sigmoid().max(1)
        found = scores > 0.85
        boxes = torch.cat([centres - sizes, centres + sizes], 1)[found]
        kept = torchvision.ops.nms(boxes, scores[found], 0.6)
        return boxes[kept], scores[found][kept], labels[found][kept]


@pytest.mark.long
def test_a_detector_is_judged_on_the_boxes_that_match(convert):
    samples, model = draws(16, 1, 3, 16, 16), Detector()
    result = convert(model, "x:1x3x16x16", samples=samples, precision="int8")
    assert result.report.status == "succeeded", result.report.failure
    assert result.report.lowering.multiply_adds == {"int8": 1}
    assert 0.9 < result.report.checks[0].accuracy.outputs[0].boxes < 1
    counts = [
        (len(result.run(x=x)["output_0"]), len(model(torch.tensor(x))[0])) for x in samples["x"]
    ]
    assert any(ours != theirs for ours, theirs in counts)
    strict = convert(model, "x:1x3x16x16", samples=samples, precision="int8", accuracy={"boxes": 1})
    assert strict.code == "accuracy-not-met"
    assert "of its boxes that match" in strict.report.failure.cause


def detections(count=20):
    corners = np.arange(count)[:, None] * np.float32([20, 0, 20, 0]) + np.float32([0, 0, 10, 10])
    return {"b": corners, "s": np.linspace(0.99, 0.5, count, dtype="f"), "l": np.arange(count) % 3}


def rows(index):
    return lambda outputs: {name: array[index] for name, array in outputs.items()}


@pytest.mark.parametrize(
    ("change", "says"),
    [
        (rows(slice(None, None, -1)), None),
        (rows(slice(0, 18)), None),  # the two nearest the threshold
        (rows(slice(2, 20)), "boxes that match"),
        (rows([*range(20), 0, 1]), "boxes that match"),  # two come twice
        (rows(slice(0, 0)), "share of 0 of"),
        (lambda x: x | {"b": x["b"] + 5}, "share of 0 of"),
        (lambda x: x | {"l": x["l"] * 0}, "boxes that match"),
        (lambda x: x | {"s": x["s"] - 0.1}, "relative error"),
    ],
)
def test_boxes_may_change_places_and_only_doubtful_ones_may_go(change, says):
    group, wanted = tally.Detections("b", "corners", "s", "l", ["s", "l"]), detections()
    sums = {name: tally.Tally(name) for name in wanted}
    for name, pair in tally.matched(group, change(wanted), wanted, sums["b"]).items():
        sums[name].add(*pair)
    misses = [
        miss for each in sums.values() if (miss := tally.shortfall(each.figures(), tally.DEFAULT))
    ]
    assert says in misses[0] if says else not misses


def test_a_classifiers_best_scores_are_no_boxes(convert):
    class Best(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(32, 32)

        def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
            scores = self.layer(x).exp()
            return scores.topk(5, largest=False)[0], scores.amax(1)

    report = convert(Best(), "x:8x32", samples=draws(8, 8, 32), precision="int8").report
    assert [output.boxes for output in report.checks[0].accuracy.outputs] == [None, None]
