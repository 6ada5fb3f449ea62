"""ONNX files as other tools write them. The answers are those of the float model behind each."""

import shutil

import onnx
import torch
import torch.nn.functional as F
from recording import described, maker, record
from registry import Input
from small_nets import TOKENS, Encoder, as_onnx
from torch import nn


@maker
def fused_by_onnxruntime(stem):
    from onnxruntime.transformers.optimizer import optimize_model

    optimize_model(
        as_onnx(net := Encoder(), TOKENS), "bert", 4, 32, opt_level=0
    ).save_model_to_file(f"{stem}.onnx")
    record(stem, described(TOKENS), net)


@maker
def dynamically_quantized(stem):
    """uint8 by int8, which ONNX Runtime's own kernel saturates on a processor without VNNI."""
    from onnxruntime.quantization import quantize_dynamic

    quantize_dynamic(as_onnx(net := Encoder(), TOKENS), f"{stem}.onnx")
    record(stem, described(TOKENS), net, tolerance=0.05)


@maker
def four_bit_weights(stem):
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantizer = MatMulNBitsQuantizer(
        onnx.load(as_onnx(net := Encoder(), TOKENS)), block_size=16, is_symmetric=True
    )
    quantizer.process()
    quantizer.model.save_model_to_file(f"{stem}.onnx")
    record(stem, described(TOKENS), net, tolerance=0.1)


@maker
def opset_seven(stem):
    net, image = (
        nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.PReLU(4), nn.MaxPool2d(2)),
        Input("image", [1, 3, 8, 8]),
    )
    shutil.copy(as_onnx(net, (image,), 7), f"{stem}.onnx")
    record(stem, described([image]), net)


@maker
def attention_operator(stem):
    """Opset 23's Attention in float32, for which TensorRT has no kernel."""

    class Net(nn.Module):
        def forward(self, q, kv):
            return F.scaled_dot_product_attention(q, kv, kv * 2, is_causal=True, enable_gqa=True)

    length, args = (
        torch.export.Dim("length", min=2, max=32),
        (torch.randn(1, 4, 8, 16), torch.randn(1, 2, 8, 16)),
    )
    torch.onnx.export(
        Net().eval(),
        args,
        f"{stem}.onnx",
        dynamic_shapes=({2: length},) * 2,
        opset_version=23,
        external_data=False,
        verbose=False,
    )
    inputs = [
        Input(n, [1, h, 8, 16], min_shape=[1, h, 2, 16], max_shape=[1, h, 32, 16])
        for n, h in (("q", 4), ("kv", 2))
    ]
    record(stem, described(inputs), Net())
