"""Fused operators, from the patterns that models write to the engine."""

import math
from collections import Counter

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from modelkiln.contracts.dimensions import ShapeRange
from modelkiln.contracts.inputs import Input
from modelkiln.fusion.fusing import fuse
from modelkiln.graph.optimizer import optimized
from modelkiln.runners.simulation import Simulation
from tests import making
from tests.in_process import succeeded

BOUNDS = {"low": -3, "high": 3}
X = {"name": "x", "shape": [2, 8, 64], "min_shape": [1, 1, 64], "max_shape": [3, 20, 64]} | BOUNDS
X["axes"] = ["batch", "length", None]
MASK = {"name": "mask", "shape": [2, 8], "min_shape": [1, 1], "max_shape": [3, 20], "dtype": "bool"}
MASK["axes"] = ["batch", "length"]
LOWEST = torch.finfo().min


def operators(result):
    return Counter(node.op_type for node in onnx.load(result.out / "model.onnx").graph.node)


def simulated(result, **feed):
    runner = Simulation(ir.load(result.out / "model.onnx"), result.out / "simulated.onnx")
    [result] = runner.run({name: tensor.numpy() for name, tensor in feed.items()}).values()
    return result


def rotated(x):
    return torch.cat([-x[..., x.shape[-1] // 2 :], x[..., : x.shape[-1] // 2]], -1)


class Block(nn.Module):
    """A decoder's block, with every step written out by hand."""

    def __init__(self):
        super().__init__()
        self.q, self.kv, self.gain = (
            nn.Linear(64, 64),
            nn.Linear(64, 64),
            nn.Parameter(torch.rand(64)),
        )
        self.register_buffer("rates", 100 ** -torch.linspace(0, 1, 8))

    def forward(self, x, mask):
        batch, length, _ = x.shape
        x = self.gain * (x * (x.pow(2).mean(-1, keepdim=True) + 1e-3).rsqrt())
        q = self.q(x).view(batch, length, 4, 16).transpose(1, 2)
        k, v = self.kv(x).view(batch, length, 4, 16).transpose(1, 2).chunk(2, 1)
        angles = torch.arange(length)[None, :, None] * self.rates
        angles = torch.cat([angles, angles], -1)
        cos, sin = angles.cos().unsqueeze(1), angles.sin().unsqueeze(1)
        q, k = (t * cos + rotated(t) * sin for t in (q, k))
        k, v = (
            t[:, :, None].expand(batch, 2, 2, length, 16).reshape(batch, 4, length, 16)
            for t in (k, v)
        )
        scores = q @ k.transpose(2, 3) / 4 + (1 - mask[:, None, None].float()) * LOWEST
        y = (scores.softmax(-1) @ v).transpose(1, 2).flatten(2)
        return 0.5 * y * (1 + torch.tanh(math.sqrt(2 / math.pi) * (y + 0.044715 * y**3)))


ALL = {"Attention": 1, "Gelu": 1, "RMSNormalization": 1, "RotaryEmbedding": 2}


def example():
    return torch.randn(2, 8, 64), torch.ones(2, 8, dtype=torch.bool)


def as_onnx(model, file, *example, **options):
    axes = {0: "batch", 1: "length"}
    names = ["x", "mask"][: len(example)]
    options |= {"input_names": names, "dynamic_axes": dict.fromkeys(names, axes), "dynamo": False}
    torch.onnx.export(model, example, file, **options)
    return file


def as_program(model, file, *example):
    axes = {0: torch.export.Dim("batch"), 1: torch.export.Dim("length")}
    torch.export.save(torch.export.export(model, example, dynamic_shapes=(axes, axes)), file)
    return file


@pytest.mark.parametrize(
    ("save", "name"), [(making.traced, "m.pt"), (as_program, "m.pt2"), (as_onnx, "m.onnx")]
)
def test_what_a_model_writes_out_is_fused_on_every_route(tensorrt, tmp_path, save, name):
    file = save(model := Block().eval(), tmp_path / name, *example())
    result = succeeded(file, inputs=[X, MASK], precision="fp16", target="tensorrt")
    assert result.report.fusion.operators == ALL
    assert operators(result) >= Counter(ALL)
    assert not operators(result).keys() & {"Softmax", "Tanh", "Neg", "Sqrt"}
    assert result.report.engine
    x, mask = torch.randn(3, 11, 64), torch.rand(3, 11) > 0.4
    mask[1] = False  # all its scores are lost in the mask, so that it weighs the values equally
    np.testing.assert_allclose(
        simulated(result, x=x, mask=mask), model(x, mask).detach(), atol=3e-3
    )


@pytest.mark.parametrize(
    ("spec", "fused", "why"),
    [
        ({"target": "tensorrt"}, ALL.keys() - {"Attention"}, '"precision": "fp16"'),
        ({"precision": "fp16"}, set(), "Set `tensorrt_release`"),
        ({"precision": "fp16", "opset": 20, "target": "tensorrt"}, {"Gelu"}, "needs opset 23"),
        (
            {"precision": "fp16", "tensorrt_release": "10.3"},
            {"Gelu"},
            "TensorRT 10.14 is the first",
        ),
        ({"precision": "fp16", "tensorrt_release": "10.14"}, {"Gelu", "Attention"}, None),
    ],
)
def test_only_what_the_target_takes_is_fused(tensorrt, tmp_path, spec, fused, why):
    result = succeeded(
        making.traced(Block(), tmp_path / "m.pt", *example()), inputs=[X, MASK], **spec
    )
    fusion = result.report.fusion
    assert fusion.operators.keys() == fused == operators(result).keys() & ALL.keys()
    assert fusion.declined.keys() == ALL.keys() - fused - {"Attention"}
    [layer] = fusion.attention
    assert why in layer.why if why else layer.fused
    assert layer.location.file == __file__
    if "precision" in spec:  # a mask of float32's lowest keeps no product out of fp16
        assert result.report.lowering.multiply_adds == {"fp16": 1}


class Attends(nn.Module):
    def __init__(self, attend, heads=4):
        super().__init__()
        self.qkv, self.attend, self.heads = nn.Linear(64, 192), attend, heads

    def forward(self, x, mask):
        parts = self.qkv(x).unflatten(-1, [3, self.heads, -1]).permute(2, 0, 3, 1, 4)
        return self.attend(parts[0], parts[1], parts[2], mask[:, None, None])


def scores(q, k):
    return q @ k.transpose(-1, -2) * 0.25


def folded(q, k, v, _):
    return torch.bmm(scores(q.flatten(0, 1), k.flatten(0, 1)).softmax(-1), v.flatten(0, 1))


FORMS = {
    "torch's, with a mask": (F.scaled_dot_product_attention, None),
    "torch's, causal": (
        lambda q, k, v, _: F.scaled_dot_product_attention(q, k, v, is_causal=True),
        None,
    ),
    "masked_fill": (lambda q, k, v, m: scores(q, k).masked_fill(~m, -1e9).softmax(-1) @ v, None),
    "a small mask": (lambda q, k, v, m: (scores(q, k) - 1e4 * ~m).softmax(-1) @ v, None),
    "heads in the batch": (folded, None),
    "a soft cap": (lambda q, k, v, _: (scores(q, k).tanh() * 5).softmax(-1) @ v, "soft cap"),
    "used weights": (
        lambda q, k, v, _: (w := scores(q, k).softmax(-1)) @ v + w[..., :1],
        "uses the attention weights",
    ),
    "narrow values": (lambda q, k, v, _: scores(q, k).softmax(-1) @ v[..., :8], "8 for values"),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_attention_layer_is_fused_or_says_why_not(tensorrt, tmp_path, form):
    attend, why = FORMS[form]
    file = making.traced(model := Attends(attend), tmp_path / "m.pt", *example())
    result = succeeded(file, inputs=[X, MASK], precision="fp16", target="tensorrt")
    [layer] = result.report.fusion.attention
    assert why in layer.why if why else layer.fused, layer.why
    nodes = [n for n in ir.load(result.out / "model.onnx").graph if n.op_type == "Attention"]
    assert [n.attributes.get_int("is_causal", 0) for n in nodes] == ["causal" in form] * (not why)
    x, mask = torch.randn(3, 11, 64), torch.rand(3, 11) > 0.4
    mask[1] = False
    np.testing.assert_allclose(
        simulated(result, x=x, mask=mask), model(x, mask).detach(), atol=5e-3
    )


def test_a_kernel_that_the_builder_lacks_falls_back_to_primitives_in_half(
    tensorrt, tmp_path, monkeypatch
):
    """TensorRT has none for heads of 8, which the converter is here made to forget."""
    monkeypatch.setattr("modelkiln.fusion.attention.HEAD_SIZES", range(257))

    class Both(nn.Module):
        def __init__(self):
            super().__init__()
            self.small, self.large = (Attends(F.scaled_dot_product_attention, n) for n in (8, 2))

        def forward(self, x, mask):
            return self.small(x, mask), self.large(x, mask)

    file = making.traced(Both(), tmp_path / "m.pt", *example())
    report = succeeded(file, inputs=[X, MASK], precision="fp16", target="tensorrt").report
    small, large = report.fusion.attention
    assert "does not build Attention with heads of 8" in small.why
    assert large.fused
    assert report.lowering.multiply_adds == {"fp16": 1}
    assert [*report.recipe.unfused] == ["Attention with heads of 8 and a mask"]


def test_a_model_in_half_precision_is_fused_as_it_is(tensorrt, tmp_path):
    x, mask = example()
    file = making.traced(
        Attends(F.scaled_dot_product_attention).half(), tmp_path / "m.pt", x.half(), mask
    )
    report = succeeded(file, inputs=[X | {"dtype": "float16"}, MASK], target="tensorrt").report
    assert report.fusion.operators == {"Attention": 1}


def test_torchs_own_layers_are_fused_beside_a_repair(tensorrt, tmp_path):
    class Layers(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.group, self.rms = nn.Conv1d(8, 8, 1), nn.GroupNorm(2, 8), nn.RMSNorm(64)
            nn.init.normal_(self.group.weight), nn.init.normal_(self.group.bias)

        def forward(self, x: Tensor) -> Tensor:
            return F.max_pool1d(F.gelu(self.rms(self.group(self.conv(x)))), 3, 1, 0, 2)

    file = making.scripted(model := Layers().eval(), tmp_path / "m.pt")
    result = succeeded(
        file, inputs=[{"name": "x", "shape": [2, 8, 64]} | BOUNDS], target="tensorrt"
    )
    assert result.report.fusion.operators == {
        "Gelu": 1,
        "GroupNormalization": 1,
        "RMSNormalization": 1,
    }
    assert [repair.code for repair in result.report.repairs] == ["pooling"]
    x = torch.randn(2, 8, 64)
    np.testing.assert_allclose(result.run(x=x)["output"], model(x).detach(), atol=1e-4)


def test_a_fusion_that_fails_verification_is_undone_alone(tensorrt, tmp_path):
    """ONNX defines a group's variance as E[x²] - E[x]², which an offset ruins."""
    file = making.scripted(nn.Sequential(nn.GroupNorm(2, 8), nn.GELU()).eval(), tmp_path / "m.pt")
    x = {"name": "x", "shape": [2, 8, 64], "low": 300, "high": 302}
    fusion = succeeded(file, inputs=[x], target="tensorrt").report.fusion
    assert fusion.operators == {"Gelu": 1}
    assert "failed verification" in fusion.declined["GroupNormalization"]


def unequal_halves(x):
    angles = torch.arange(16.0).expand(1, 1, 8, 16)
    x = x.view(2, 4, 8, 16)
    return x * angles.cos() + rotated(x) * angles.sin()


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * 0.5 * (1 + torch.erf(x / 1.415)),
        lambda x: x * 0.5 * (1 + torch.tanh(0.7978845608 * (x + 0.0447 * x**3 + 1e-3))),
        lambda x: x.flip(0) * 0.5 * (1 + torch.erf(x / math.sqrt(2))),
        lambda x: x * (x.pow(2).mean(1, keepdim=True) + 1e-6).rsqrt(),
        lambda x: x * (x.pow(4).mean(-1, keepdim=True) + 1e-6).rsqrt(),
        unequal_halves,
    ],
)
def test_what_only_resembles_an_operator_is_left(tmp_path, function):
    class Calls(nn.Module):
        def forward(self, x):
            return function(x)

    torch.onnx.export(
        Calls(), (torch.randn(2, 8, 64),), tmp_path / "m.onnx", input_names=["x"], dynamo=False
    )
    shapes = ShapeRange([Input(name="x", shape=[2, 8, 64])])
    assert not fuse(optimized(ir.load(tmp_path / "m.onnx")), shapes, {})[1].operators
