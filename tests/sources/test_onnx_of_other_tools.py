"""ONNX files that ONNX Runtime's tools, tf2onnx and mmdeploy have written or changed."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import torchvision
from onnxruntime import quantization
from torch import nn
from torch.nn import functional

from tests import making
from tests.in_process import converted, succeeded

MM = ', "mmdeploy": 1'


def codes(result):
    return {repair.code for repair in result.report.repairs}


def graph(text, folder, **options):
    return making.onnx_file(text, folder / "model.onnx", **options)


def test_the_newest_opset_is_checked(tmp_path):
    text = "g (float[2,3] a, float[3,4] b) => (float[2,4] y) { y = Gemm(a, b) }"
    result = succeeded(graph(text, tmp_path, opset=onnx.defs.onnx_opset_version()))
    assert "not-verified" not in result.warnings


@pytest.mark.parametrize("opset", [7, 8])
def test_the_oldest_opsets_become_engines(opset, tmp_path, tensorrt):
    text = "g (float[2,3,4] x) => (float[2,3,4] y) { y = Softmax(x) }"
    x = torch.randn(2, 3, 4)
    got = succeeded(graph(text, tmp_path, opset=opset), target="tensorrt").run(x=x)
    np.testing.assert_allclose(got["y"], x.flatten(1).softmax(1).view_as(x), atol=1e-6)


def test_a_constant_fixes_an_input(tmp_path):
    file = graph("g (float[6] x, int64[1] k) => (float[n] y) { y, i = TopK(x, k) }", tmp_path)
    assert succeeded(file, constants={"k": 2}).run(x=torch.arange(6.0))["y"].tolist() == [5, 4]
    assert [converted(file, constants=bad).code for bad in ({"k": 1.5}, {"n": 1})] == [
        "spec-mismatch"
    ] * 2


def test_a_refused_operator_is_expanded_into_its_function_body(tmp_path, tensorrt):
    text = """g (float[4,5] x) => (float y) <int64[4] t = {0, 4, 2, 1}> {
        y = SoftmaxCrossEntropyLoss(x, t) }"""
    result, x = succeeded(graph(text, tmp_path), target="tensorrt"), torch.randn(4, 5)
    assert "function-body" in codes(result)
    wanted = functional.cross_entropy(x, torch.tensor([0, 4, 2, 1]))
    np.testing.assert_allclose(result.run(x=x)["y"], wanted, 1e-5)


@pytest.mark.parametrize(
    "choice",
    [
        """s = If(c) <then_branch = a () => (float u) { u = Div(side, h) },
                      else_branch = b () => (float v) { v = Div(side, w) }>
           scaled = Mul(both, s) size = Cast <to = 7> (scaled)""",
        """size = If(c) <then_branch = a () => (int64[2] u) {
                      p = Mul(both, side) q = Div(p, h) u = Cast <to = 7> (q) },
                  else_branch = b () => (int64[2] v) {
                      r = Mul(both, side) t = Div(r, w) v = Cast <to = 7> (t) }>""",
    ],
)
def test_a_loop_with_a_branch_on_float_sizes_builds(choice, tmp_path, tensorrt):
    text = f"""g (float[2,1,1,height,width] x) => (float[2] y)
        <int64 two = {{2}}, bool on = {{1}}, int64 i0 = {{0}}, int64 i1 = {{1}},
         int64[2] ones = {{1, 1}}, float side = {{12.5}}> {{
        y = Loop(two, on) <body = each (int64 i, bool go) => (bool more, float o) {{
            more = Identity(on) image = Gather(x, i) shape = Shape <start = 2> (image)
            both = Cast <to = 1> (shape) h = Gather(both, i0) w = Gather(both, i1)
            c = Greater(h, w) {choice}
            sizes = Concat <axis = 0> (ones, size)
            resized = Resize <mode = "linear"> (image, , , sizes)
            o = ReduceSum <keepdims = 0> (resized) }}> }}"""
    ends = {"min_shape": [2, 1, 1, 4, 4], "max_shape": [2, 1, 1, 16, 16]}
    inputs = [{"name": "x", "shape": [2, 1, 1, 6, 9]} | ends]
    result = succeeded(graph(text, tmp_path), inputs=inputs, target="tensorrt")
    assert result.report.engine


def deformed(x, offset, weight):
    return torchvision.ops.deform_conv2d(x, offset, weight, padding=(1, 0))


@pytest.mark.parametrize(
    ("node", "shapes", "reference"),
    [
        (
            "grid_sampler <align_corners = 1, interpolation_mode = 0, padding_mode = 1>",
            [(1, 2, 5, 6), (1, 3, 4, 2)],
            lambda x, grid: functional.grid_sample(x, grid, "bilinear", "border", True),
        ),
        (
            "TRTInstanceNormalization <epsilon = 0.01>",
            [(2, 3, 4, 4), (3,), (3,)],
            lambda x, w, b: functional.instance_norm(x, weight=w, bias=b, eps=0.01),
        ),
        (
            "TRTBicubicInterpolate <scale_factor = [2.0, 3.0], align_corners = 0>",
            [(1, 2, 4, 4)],
            lambda x: functional.interpolate(x, scale_factor=(2, 3), mode="bicubic"),
        ),
        (
            "MMCVDeformConv2d <stride = [1, 1], padding = [1, 1, 0, 0], dilation = [1, 1]>",
            [(1, 2, 5, 5), (1, 18, 5, 3), (4, 2, 3, 3)],
            deformed,
        ),
        (
            "MMCVRoiAlign <output_height = 2, output_width = 3, sampling_ratio = 2, "
            'spatial_scale = 4.0, aligned = 1, mode = "avg">',
            [(1, 2, 8, 8), (3, 5)],
            lambda x, boxes: torchvision.ops.roi_align(x, boxes, (2, 3), 4.0, 2, True),
        ),
    ],
)
def test_mmdeploys_operators_become_standard_ones(node, shapes, reference, tmp_path):
    feed = {f"x{n}": torch.rand(shape).sort()[0] for n, shape in enumerate(shapes)}
    listed = ", ".join(f"float{list(x.shape)} {name}" for name, x in feed.items())
    text = f"g ({listed}) => (float[a,b,c,d] y) {{ y = mmdeploy.{node} ({', '.join(feed)}) }}"
    inputs = [{"name": n, "shape": [*x.shape], "low": 0, "high": 0.99} for n, x in feed.items()]
    result = succeeded(graph(text, tmp_path, opset=11, domains=MM), inputs=inputs)
    assert "operator-replaced" in result.warnings
    np.testing.assert_allclose(result.run(**feed)["y"], reference(*feed.values()), atol=1e-4)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.head = nn.Conv2d(3, 8, 3), nn.Conv2d(8, 8, 1), nn.Linear(16, 5)

    def forward(self, x):
        x = self.a(x).relu()
        x = torch.cat([x + self.b(x), x * x.sigmoid()], 1)
        return self.head(functional.adaptive_avg_pool2d(x, 1).flatten(1))


def statically(source, file):
    """With weights of 7 bits, on which no processor's kernels saturate."""
    feeds = iter([{"x": torch.randn(1, 3, 8, 8).numpy()} for _ in range(8)])
    reader = type("Reader", (), {"get_next": lambda _: next(feeds, None)})()
    kinds = {"activation_type": quantization.QuantType.QUInt8, "reduce_range": True}
    quantization.quantize_static(source, file, reader, quantization.QuantFormat.QOperator, **kinds)


def fused(source, file):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(file)
    onnxruntime.InferenceSession(source, options)


@pytest.mark.parametrize("tool", [statically, fused])
def test_what_the_runtimes_tools_write_becomes_an_engine(tool, tmp_path, tensorrt):
    model, x, plain = Net().eval(), torch.randn(1, 3, 8, 8), tmp_path / "plain.onnx"
    torch.onnx.export(model, x, plain, input_names=["x"], dynamo=False, opset_version=17)
    tool(plain, file := tmp_path / "model.onnx")
    assert "com.microsoft" in {node.domain for node in onnx.load(file).graph.node}
    result = succeeded(file, target="tensorrt")
    assert {node.domain for node in onnx.load(result.out / "model.onnx").graph.node} == {""}
    [wanted] = onnxruntime.InferenceSession(file).run(None, {"x": x.numpy()})
    np.testing.assert_allclose(*result.run(x=x).values(), wanted, atol=0.01)


def test_an_attention_with_no_definition_fails_and_says_why(tmp_path, tensorrt):
    text = """g (float[2,3,4] x, float[4,12] w, float[12] b) => (float[2,3,4] y)
        <int32[4] ends = {3, 2, 0, 1}> {
        y = com.microsoft.Attention <num_heads = 2> (x, w, b, ends) }"""
    file = graph(text, tmp_path, domains=', "com.microsoft": 1')
    report = converted(file, target="tensorrt").report
    assert (report.engine, report.failure.op) == (None, "Attention")
    assert any("Its mask" in hint for hint in report.failure.hints), report.failure
