"""Programs from torch.export, as their owners save them."""

import dataclasses

import torch
import torch.nn.functional as F
from recording import described, draws, maker, record
from registry import Input
from torch import nn


def save(stem, model, args, **options):
    with torch.no_grad():
        torch.export.save(torch.export.export(model, args, **options), f"{stem}.pt2")


@maker
def returns_its_own_class(stem):
    """As every transformers model does. The worker has never seen the class."""

    @dataclasses.dataclass
    class Result:
        logits: torch.Tensor
        pooled: torch.Tensor

    class Net(nn.Module):
        def forward(self, x):
            return Result(x.relu(), x.mean(1))

    torch.export.register_dataclass(Result, serialized_type_name="shop.Result")
    spec = described([Input("x", [2, 3])])
    save(stem, Net(), draws(spec)[0])
    record(stem, spec, Net())


@maker
def cache_in_a_buffer(stem):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.key, self.cache = nn.Linear(8, 8), nn.Buffer(torch.zeros(1, 2, 12, 8))

        def forward(self, x, position):
            self.cache.index_copy_(2, position, self.key(x))
            return F.scaled_dot_product_attention(
                x, self.cache, self.cache, torch.arange(12)[None] <= position[:, None]
            )

    calls = [(torch.randn(1, 2, 1, 8), torch.tensor([n])) for n in range(5)]
    save(stem, net := Net().eval(), calls[0])
    net.cache.zero_()
    record(
        stem,
        described(
            [Input("x", [1, 2, 1, 8]), Input("position", [1], "int64", 0, 11)], state="explicit"
        ),
        net,
        calls,
    )


@maker
def bfloat16_input(stem):
    net = nn.Sequential(nn.Linear(8, 16), nn.SiLU(), nn.Linear(16, 12)).eval().bfloat16()
    calls = [(torch.randn(4, 8).bfloat16(),) for _ in range(3)]
    save(stem, net, calls[0])
    record(stem, described([Input("input", [4, 8], "bfloat16")]), net, calls, tolerance=0.05)


@maker
def mask_that_may_be_empty(stem):
    """Where a row of the mask is all zeros, torch gives zeros."""

    class Net(nn.Module):
        def forward(self, x, mask):
            return F.scaled_dot_product_attention(x, x, x, mask.bool()[:, None, None])

    batch, length = torch.export.Dim("batch", max=4), torch.export.Dim("length", min=2, max=16)
    save(
        stem,
        Net(),
        (torch.randn(2, 2, 7, 8), torch.ones(2, 7).long()),
        dynamic_shapes=({0: batch, 2: length}, {0: batch, 1: length}),
    )
    inputs = [
        Input("x", [2, 2, 7, 8], min_shape=[1, 2, 2, 8], max_shape=[4, 2, 16, 8]),
        Input("mask", [2, 7], "int64", 0, 1, [1, 2], [4, 16]),
    ]
    spec = described(inputs)
    spec["inputs"][0]["axes"], spec["inputs"][1]["axes"] = (
        ["batch", None, "length", None],
        ["batch", "length"],
    )
    record(
        stem,
        spec,
        Net(),
        [(torch.randn(3, 2, 5, 8), (torch.arange(5) < torch.tensor([[5], [2], [0]])).long())],
    )


@maker
def quantized_after_export(stem):
    """PT2E, with the quantized_decomposed operators that ship in torch."""
    from executorch.backends.xnnpack.quantizer.xnnpack_quantizer import (
        XNNPACKQuantizer,
        get_symmetric_quantization_config,
    )
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    spec = described([Input("input", [2, 3, 8, 8])])
    args = draws(spec)[0]
    net = torch.export.export(
        nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Conv2d(4, 2, 1)).eval(), args
    ).module()
    net = prepare_pt2e(
        net, XNNPACKQuantizer().set_global(get_symmetric_quantization_config(is_per_channel=True))
    )
    net(*args)
    save(stem, net := convert_pt2e(net), args)
    record(stem, spec, net, tolerance=0.05)
