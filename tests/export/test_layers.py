"""torch's and torchvision's own layers, as scripted."""

from functools import partial

import numpy as np
import onnx_ir as ir
import onnxruntime
import pytest
import torch
import torchvision
from torch import nn
from torch.ao import quantization
from torch.ao.nn import quantized
from torch.nn.utils import rnn

from modelkiln.export.lifter.route import Lifter
from tests.lifting import agrees, fixed, free, lifted

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

TOKENS = free("x", [1, 1, 8], [3, 7, 8], axes=["batch", "time", None])
LENGTHS = free("lengths", [1], [3], "int64", axes=["batch"], low=0, high=20)
IMAGE = free("x", [1, 4, 6, 6], [2, 4, 11, 12])


class Attending(nn.Module):
    def __init__(self, weights, **options):
        super().__init__()
        self.layer, self.weights = nn.MultiheadAttention(8, 2, **options), weights

    def forward(self, x, lengths):
        time = 1 if self.layer.batch_first else 0
        padding = torch.arange(x.size(1)) > lengths[:, None] % x.size(1)
        x = x.transpose(1, time)
        mixed, weights = self.layer(x, x, x, padding, self.weights)
        return mixed, weights if self.weights else None


@pytest.mark.parametrize("weights", [True, False])
@pytest.mark.parametrize("options", [{"batch_first": True}, {}, {"add_bias_kv": True}], ids=str)
def test_attention_with_a_padding_mask(weights, options):
    agrees(Attending(weights, **options), TOKENS, LENGTHS)


class Encoding(nn.Module):
    def __init__(self, encoder, masks):
        super().__init__()
        self.encoder, self.masks = encoder, masks

    def forward(self, x, lengths):
        times = torch.arange(x.size(1))
        padding = times > lengths[:, None] % x.size(1) if "padding" in self.masks else None
        future = times > times[:, None] if "future" in self.masks else None
        return self.encoder(x, future, padding)


@pytest.mark.parametrize("masks", ["none", "padding", "future", "padding and future"])
@pytest.mark.parametrize("stacked", [False, True])
def test_encoders_on_their_fast_paths(masks, stacked):
    options = {} if stacked else {"norm_first": True, "activation": "gelu"}
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True, **options)
    agrees(Encoding(nn.TransformerEncoder(layer, 2) if stacked else layer, masks), TOKENS, LENGTHS)


class Packing(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x, lengths):
        packed = rnn.pack_padded_sequence(x, lengths % x.size(1) + 1, True, enforce_sorted=False)
        outputs, state = self.layer(packed)
        return rnn.pad_packed_sequence(outputs, True, -1.0), state


class Running(Packing):
    def forward(self, x):
        return self.layer(x)


RECURRENT = {
    "lstm": lambda: nn.LSTM(8, 5, 2, batch_first=True, bidirectional=True),
    "gru": lambda: nn.GRU(8, 5, 2, bidirectional=True),
    "lstm without biases": lambda: nn.LSTM(8, 5, bias=False),
    "projected lstm": lambda: nn.LSTM(8, 5, 2, bidirectional=True, proj_size=3),
    "projected lstm without biases": lambda: nn.LSTM(8, 5, bias=False, proj_size=3),
    "relu rnn": lambda: nn.RNN(8, 5, nonlinearity="relu", bidirectional=True),
}


@pytest.mark.parametrize("name", RECURRENT)
def test_recurrent_layers_padded_and_packed(name):
    agrees(Running(RECURRENT[name]()), TOKENS)
    agrees(Packing(RECURRENT[name]()), TOKENS, LENGTHS)


@pytest.mark.parametrize("cell", [nn.LSTMCell, nn.GRUCell, nn.RNNCell])
@pytest.mark.parametrize("quantize", [False, True])
def test_cells(cell, quantize):
    model = Running(cell(8, 5)).eval()
    agrees(quantization.quantize_dynamic(model) if quantize else model, free("x", [1, 8], [3, 8]))


@pytest.mark.parametrize("dtype", [torch.qint8, torch.float16], ids=str)
@pytest.mark.parametrize("name", ["lstm", "gru"])
def test_dynamically_quantized_recurrent_layers(name, dtype):
    for model, inputs in ((Running, [TOKENS]), (Packing, [TOKENS, LENGTHS])):
        agrees(quantization.quantize_dynamic(model(RECURRENT[name]()).eval(), dtype=dtype), *inputs)


@pytest.mark.parametrize("config", ["default_dynamic_qconfig", "per_channel_dynamic_qconfig"])
def test_dynamically_quantized_linear_layers(config):
    model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 3, bias=False)).eval()
    agrees(quantization.quantize_dynamic(model, {nn.Linear: getattr(quantization, config)}), TOKENS)


@pytest.mark.parametrize("table", [nn.Embedding(9, 4), nn.EmbeddingBag(9, 4, mode="sum")], ids=str)
def test_quantized_embeddings(table):
    config = {type(table): quantization.float_qparams_weight_only_qconfig}
    model = quantization.quantize_dynamic(Running(table).eval(), config)
    agrees(model, free("x", [1, 1], [3, 5], "int64", low=0, high=8))


class Combining(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(4, 4, 3, padding=1)
        self.sum, self.product, self.joined = (quantized.FloatFunctional() for _ in range(3))

    def forward(self, x):
        y = self.conv(x)
        return self.joined.cat([self.sum.add_relu(x, y), self.product.mul(x, y)], 1)


class WithNumbers(nn.Module):
    def __init__(self, shift, factor):
        super().__init__()
        self.shift, self.factor, self.own = shift, factor, quantized.FloatFunctional()

    def forward(self, x):
        return self.own.mul_scalar(self.own.add_scalar(x, self.shift), self.factor)


STATIC = {
    "convolution": lambda: [nn.Conv2d(4, 6, 3, 2, 1, groups=2), nn.ReLU(), nn.AvgPool2d(2)],
    "batch norm": lambda: [nn.BatchNorm2d(4), nn.AdaptiveAvgPool2d(4)],
    "transposed": lambda: [nn.ConvTranspose2d(4, 6, 3, 2, 1, 1)],
    "1-D": lambda: [nn.Flatten(2), nn.Conv1d(4, 3, 3, padding=2), nn.ReLU6()],
    "head": lambda: [nn.MaxPool2d(2), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 3)],
    "gates": lambda: [nn.Hardswish(), nn.LeakyReLU(0.2), nn.ELU(), nn.Sigmoid()],
    "norms": lambda: [nn.InstanceNorm2d(4, affine=True), nn.ConstantPad2d(1, 0.5)],
    "moves": lambda: [nn.Upsample(scale_factor=2), nn.ChannelShuffle(2), nn.AvgPool2d(3)],
    "combined": lambda: [Combining()],
    "small shift": lambda: [WithNumbers(0.5, -1 / 6)],
    "large shifts": lambda: [WithNumbers(7.0, 2.0), WithNumbers(-40.0, 0.5)],
}


def statically_quantized(name):
    model = nn.Sequential(quantization.QuantStub(), *STATIC[name](), quantization.DeQuantStub())
    per_tensor = name == "transposed"
    model.qconfig = (
        quantization.default_qconfig if per_tensor else quantization.get_default_qconfig()
    )
    model = quantization.prepare(model.eval())
    model(torch.randn(8, 4, 9, 9))
    model = quantization.convert(model)
    if name == "batch norm":  # torch cannot run it scripted
        model = torch.jit.trace(model, torch.randn(1, 4, 9, 9))
    return model


@pytest.mark.parametrize("name", STATIC)
def test_statically_quantized_layers(name):
    agrees(statically_quantized(name), IMAGE)


WITH_QDQ = partial(Lifter, writes_qdq=True)


def within_a_step(model):
    """Q/DQ nodes may round a near tie the other way, which is rare."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(ir.to_proto(model.model).SerializeToString(), options)
    got, wanted = [], []
    for feed in model.feeds():
        got += [result.ravel() for result in session.run(None, feed)]
        wanted += [result.ravel() for result in model.source.run(feed).values()]
    errors = abs(np.concatenate(got) - np.concatenate(wanted))
    assert np.mean(errors > 1e-5) < 0.005
    assert errors.max() < 0.02 * np.ptp(np.concatenate(wanted))


def layers_take_dequantized_values(model):
    for node in model.model.graph:
        if node.op_type in ("Conv", "ConvTranspose", "Gemm"):
            assert [value.producer().op_type for value in node.inputs[:2]] == 2 * [
                "DequantizeLinear"
            ]


@pytest.mark.parametrize("name", STATIC)
def test_statically_quantized_layers_as_qdq_nodes(name):
    model = lifted(statically_quantized(name), IMAGE, route=WITH_QDQ, optimize=True)
    within_a_step(model)
    layers_take_dequantized_values(model)
    if name in ("transposed", "1-D", "gates", "combined"):
        assert "Round" not in model.operators


class FakeQuantized(nn.Module):
    def __init__(self, *grid):
        super().__init__()
        self.weight, self.grid = nn.Parameter(torch.randn(3, 4, 2, 2)), grid
        self.scales = torch.tensor([0.01, 0.02, 0.03, 0.04])

    def forward(self, x):
        zero, low, high = self.grid
        zeros = torch.full([4], zero, dtype=torch.int32)
        weight = torch.fake_quantize_per_channel_affine(
            self.weight, self.scales[:3], zeros[:3], 0, low, high
        )
        y = torch.fake_quantize_per_tensor_affine(x, 0.013, zero, low, high)
        each = torch.fake_quantize_per_channel_affine(x, self.scales, zeros, 1, low, high)
        return torch.conv2d(y, weight), each


@pytest.mark.parametrize(
    ("grid", "stored"),
    [
        ((0, -128, 127), "int8 0"),
        ((0, -127, 127), "int8 0"),
        ((128, 0, 255), "int8 0"),
        ((3, 0, 15), "int8 0"),
        ((-9, -128, 127), "int8 -9"),
        ((40, 0, 255), "int8 -88"),
        ((0, -512, 511), None),
    ],
    ids=str,
)
def test_fake_quantization_gets_the_zero_point_that_tensorrt_takes_if_it_can(grid, stored):
    agrees(FakeQuantized(*grid), IMAGE)
    model = lifted(FakeQuantized(*grid), IMAGE, route=WITH_QDQ, optimize=True)
    within_a_step(model)
    nodes = [node for node in model.model.graph if node.op_type == "DequantizeLinear"]
    zeros = [node.inputs[2].const_value.numpy() for node in nodes]
    assert [f"{zero.dtype} {zero.flat[0]}" for zero in zeros] == ([stored] * 3 if stored else [])
    if stored:
        layers_take_dequantized_values(model)


class Steering(FakeQuantized):
    def forward(self, x, flow, offsets):
        y = torch.fake_quantize_per_tensor_affine(x, 0.05, 0, -128, 127)
        return torch.conv2d(y, self.weight), torch.atan2(flow[0], flow[1]), offsets // 3


def test_the_rest_of_a_quantized_model_gets_the_lifters_rules(convert):
    inputs = [IMAGE, fixed("flow", [2, 3]), fixed("offsets", [3], "int64")]
    result = convert(Steering(0, 0, 0), *inputs, precision="int8")
    assert [attempt.route for attempt in result.report.attempts] == ["lifter"]
    assert "QuantizeLinear" in result.dump("optimize", "onnx.txt")
    feed = {"x": torch.randn(1, 4, 6, 6), "flow": torch.zeros(2, 3), "offsets": [-4, -1, 5]}
    _, angles, thirds = result.run(**feed).values()
    assert (angles.tolist(), thirds.tolist()) == ([0, 0, 0], [-2, -1, 1])


BOXES = free("corners", [1, 4], [30, 4], axes=["boxes", None], low=-2.0, high=12.0)


class OnBoxes(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x, corners):
        images = torch.arange(len(corners))[:, None] % len(x)
        ends = corners[:, :2] + corners[:, 2:].abs()
        return self.layer(x, torch.cat([images, corners[:, :2], ends], 1))


@pytest.mark.parametrize(
    "layer",
    [
        torchvision.ops.RoIAlign((2, 3), 0.5, 2),
        torchvision.ops.RoIAlign(2, 1.0, -1, aligned=True),
        torchvision.ops.RoIPool((3, 2), 0.8),
        torchvision.ops.PSRoIAlign(2, 0.7, 2),
    ],
    ids=str,
)
def test_region_pooling(layer):
    agrees(OnBoxes(layer), IMAGE, BOXES)


def test_suppression_of_overlapping_boxes_down_to_none():
    def kept(corners):
        corners = corners[corners[:, 3] > 3]
        boxes = torch.cat([corners[:, :2], corners[:, :2] + corners[:, 2:].abs()], 1)
        scores, classes = corners[:, 0].sin(), corners[:, 1].long() % 2
        return (
            torchvision.ops.nms(boxes, scores, 0.2),
            torchvision.ops.batched_nms(boxes, scores, classes, 0.2),
            torchvision.ops.box_iou(boxes, boxes),
        )

    agrees(kept, BOXES).check({"corners": np.zeros([2, 4], np.float32)})


class Deforming(nn.Module):
    def __init__(self):
        super().__init__()
        self.guide = nn.Conv2d(4, 36, (3, 2), 2, 1)
        self.layer = torchvision.ops.DeformConv2d(4, 6, (3, 2), 2, 1, groups=2)

    def forward(self, x):
        offsets, mask = self.guide(x).split([24, 12], 1)
        return self.layer(x, offsets * 3, mask.sigmoid()), self.layer(x, offsets)


def test_deformable_convolution():
    agrees(Deforming(), IMAGE)
