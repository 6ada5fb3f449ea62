"""TorchScript in the types and with the operators of recent checkpoints."""

import torch
import torch.nn.functional as F
from recording import case
from registry import Input
from torch import Tensor, nn
from torch.ao import quantization


@case(
    "bfloat16_weights",
    Input("ids", [1, 6], "int64", 0, 49, [1, 1], [2, 24]),
    how="trace",
    tolerance=0.05,
)
class Bfloat16Weights(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.table, self.norm, self.head = nn.Embedding(50, 16), nn.LayerNorm(16), nn.Linear(16, 12)
        self.bfloat16()

    def forward(self, ids: Tensor) -> Tensor:
        return self.head(F.gelu(self.norm(self.table(ids)))).float()


@case(
    "half_with_float_norm",
    Input("x", [1, 6, 16], "float16", None, None, [1, 1, 16], [2, 24, 16]),
    how="trace",
)
class HalfWithFloatNorm(nn.Module):
    """Already in half precision, so float32's tolerance does not fit it."""

    def __init__(self) -> None:
        super().__init__()
        self.norm, self.qkv, self.out = (
            nn.LayerNorm(16),
            nn.Linear(16, 48).half(),
            nn.Linear(16, 16).half(),
        )

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norm(x.float()).type(x.dtype)).chunk(3, -1)
        return x + F.gelu(self.out((q @ k.transpose(1, 2) * 0.25).softmax(-1) @ v))


@case("trained_for_int8", Input("image", [2, 3, 16, 16]), how="trace", tolerance=0.05)
class TrainedForInt8(nn.Module):
    """After quantization-aware training with the default settings, and with the observers off."""

    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(
            quantization.QuantStub(),
            nn.Conv2d(3, 4, 3),
            nn.ReLU(),
            nn.Conv2d(4, 2, 1),
            quantization.DeQuantStub(),
        )
        self.net.qconfig = quantization.get_default_qat_qconfig("fbgemm")
        quantization.prepare_qat(self.net.train(), inplace=True)
        for _ in range(4):
            self.net(torch.randn(4, 3, 16, 16))
        self.net.apply(quantization.disable_observer)

    def forward(self, image: Tensor) -> Tensor:
        return self.net(image)


@case("grouped_experts", Input("x", [8, 16], min_shape=[1, 16], max_shape=[32, 16]), how="trace")
class GroupedExperts(nn.Module):
    """A mixture of experts, in the form that transformers runs."""

    def __init__(self) -> None:
        super().__init__()
        self.router, self.experts = nn.Linear(16, 4), nn.Parameter(torch.randn(4, 16, 16))

    def forward(self, x: Tensor) -> Tensor:
        chosen, order = self.router(x).argmax(1).sort(stable=True)
        ends = (chosen[:, None] <= torch.arange(4)).sum(0).int()
        return torch._grouped_mm(x[order], self.experts, ends)[order.argsort()]
