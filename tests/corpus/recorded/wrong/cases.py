"""Models that pass a test on noise and are wrong on the inputs in `witness()` or `calls()`."""

import math
from typing import Optional

import torch
import torch.nn.functional as F
import torchvision
from recording import case
from registry import Input
from torch import Tensor, nn


class Quantized(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(4, 8) * 0.1)

    def layer(self, x: Tensor) -> Tensor:
        x = torch.fake_quantize_per_tensor_affine(x, 0.05, 0, -128, 127)
        return F.linear(x, torch.fake_quantize_per_tensor_affine(self.weight, 0.003, 0, -128, 127))


@case(
    "tied_lengths",
    Input("query", [8, 4], min_shape=[1, 4], max_shape=[64, 4]),
    Input("document", [8, 4], min_shape=[1, 4], max_shape=[64, 4]),
)
class TiedLengths(nn.Module):
    """The mean of each of two sequences."""

    def forward(self, query: Tensor, document: Tensor) -> Tensor:
        return query.sum(0) / query.size(0) - document.sum(0) / document.size(0)

    @staticmethod
    def witness():
        return torch.rand(3, 4), torch.rand(40, 4)


@case(
    "skipped_optional",
    Input("ids", [1, 8], "int64", 0, 9),
    Input("attention_mask", [1, 8], "int64", 0, 1),
)
class SkippedOptional(nn.Module):
    """The mask goes to token_type_ids."""

    def __init__(self) -> None:
        super().__init__()
        self.words, self.types = nn.Embedding(10, 4), nn.Embedding(2, 4)

    def forward(
        self,
        ids: Tensor,
        token_type_ids: Optional[Tensor] = None,
        attention_mask: Optional[Tensor] = None,
    ) -> Tensor:
        x = self.words(ids)
        if token_type_ids is not None:
            x = x + self.types(token_type_ids)
        if attention_mask is not None:
            x = x * attention_mask.unsqueeze(-1)
        return x.sum(1)

    def as_meant(self, ids, attention_mask):
        return self(ids, attention_mask=attention_mask)

    @staticmethod
    def witness():
        return torch.randint(0, 10, (1, 8)), torch.tensor([[1, 1, 1, 1, 1, 1, 0, 0]])


@case(
    "qat_atan2",
    Input("x", [8, 8]),
    Input("flow", [2, 8]),
    how="trace",
    spec={"target": "onnx", "precision": "int8"},
    tolerance=0.05,
)
class QatAtan2(Quantized):
    def forward(self, x: Tensor, flow: Tensor):
        return self.layer(x), torch.atan2(flow[0], flow[1])

    @staticmethod
    def witness():
        return torch.randn(8, 8), torch.zeros(2, 8)


@case(
    "qat_floor_divide",
    Input("x", [8, 8]),
    Input("offsets", [4], "int64"),
    how="trace",
    spec={"target": "onnx", "precision": "int8"},
    tolerance=0.05,
)
class QatFloorDivide(Quantized):
    def forward(self, x: Tensor, offsets: Tensor):
        return self.layer(x), offsets // 3

    @staticmethod
    def witness():
        return torch.randn(8, 8), torch.tensor([-4, -1, 5, 7])


@case(
    "fp16_padded_attention",
    Input("ids", [1, 16], "int64", 0, 30000),
    spec={"target": "onnx", "precision": "fp16"},
)
class Fp16PaddedAttention(nn.Module):
    """No test has the padding token, so -1e9 is cast to -inf."""

    def __init__(self) -> None:
        super().__init__()
        self.words, self.query = nn.Embedding(30001, 8), nn.Linear(8, 8)

    def forward(self, ids: Tensor) -> Tensor:
        x, keep = self.words(ids), (ids != 0).float()
        pairs = keep[:, :, None] * keep[:, None, :]
        scores = (self.query(x) @ x.transpose(1, 2) / 8).masked_fill(pairs == 0, -1e9)
        return ((scores.softmax(-1) @ x) * keep[:, :, None]).sum(1)

    @staticmethod
    def witness():
        return (F.pad(torch.randint(1, 30000, (1, 10)), (0, 6)),)


@case("fp16_pixels", Input("image", [1, 3, 16, 16]), spec={"target": "onnx", "precision": "fp16"})
class Fp16Pixels(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layer = nn.Linear(768, 64)

    def forward(self, image: Tensor) -> Tensor:
        return F.normalize(self.layer(image.flatten(1)))

    @staticmethod
    def witness():
        return (torch.rand(1, 3, 16, 16) * 255,)


@case(
    "int8_mixed_scales",
    Input("x", [64, 32]),
    spec={"target": "onnx", "precision": "int8"},
    tolerance=0.1,
)
class Int8MixedScales(nn.Module):
    """The last column, a score, is lost whole."""

    def __init__(self) -> None:
        super().__init__()
        self.box, self.score = nn.Linear(32, 4), nn.Linear(32, 1)
        self.score.weight.data[:, 0] = 0

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([self.box(x) * 10, self.score(x).sigmoid()], 1)

    @staticmethod
    def samples():
        return {"x": (torch.randn(100, 64, 32) * torch.tensor([200.0] + [1.0] * 31)).numpy()}

    @staticmethod
    def witness():
        return (torch.randn(64, 32) * torch.tensor([200.0] + [1.0] * 31),)


@case("sigmoid_tail", Input("logits", [4, 8]))
class SigmoidTail(nn.Module):
    def forward(self, logits: Tensor):
        p = logits.sigmoid()
        return p.log(), p / p.sum(-1, keepdim=True)

    @staticmethod
    def witness():
        return (torch.randn(4, 8) - 19,)


@case("vocoder_phase", Input("f0", [1, 48000]))
class VocoderPhase(nn.Module):
    """torch keeps a running sum in float64."""

    def forward(self, f0: Tensor) -> Tensor:
        return torch.sin(2 * math.pi * torch.cumsum(f0 / 24000, 1))

    @staticmethod
    def witness():
        return (torch.full((1, 48000), 220.0),)


@case("nms_inverted_boxes", Input("x", [1, 4, 6, 6]))
class NmsInvertedBoxes(nn.Module):
    """ONNX puts a box's corners in order, and torchvision does not."""

    def __init__(self) -> None:
        super().__init__()
        self.head = nn.Conv2d(4, 5, 1)
        self.head.bias.data[:4] = 4
        self.register_buffer("grid", torch.cartesian_prod(torch.arange(6.0), torch.arange(6.0)))

    def forward(self, x: Tensor) -> Tensor:
        y = self.head(x)[0].flatten(1).t()
        boxes = torch.cat([self.grid - y[:, :2], self.grid + y[:, 2:4]], 1)
        return torchvision.ops.nms(boxes, y[:, 4], 0.5)

    @staticmethod
    def witness():
        return (torch.rand(1, 4, 6, 6) * 255,)


@case("masked_max_pool", Input("x", [1, 4, 16, 16]), Input("mask", [1, 1, 16, 16], "bool"))
class MaskedMaxPool(nn.Module):
    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        y = F.max_pool2d(x.masked_fill(~mask, -math.inf), 8)
        return y.masked_fill(torch.isinf(y), 0.0)

    @staticmethod
    def witness():
        return torch.randn(1, 4, 16, 16), (torch.arange(16) < 8).expand(1, 1, 16, 16).clone()


@case("voxel_keys", Input("cells", [4, 3], "int64"))
class VoxelKeys(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("strides", torch.tensor([2**42, 2**21, 1]))

    def forward(self, cells: Tensor) -> Tensor:
        return (cells * self.strides).sum(1)

    @staticmethod
    def witness():
        return (torch.randint(0, 2**20, (4, 3)),)


@case("pte_layer_norm", Input("pressure", [2, 64]), spec={"target": "executorch"})
class PteLayerNorm(nn.Module):
    def forward(self, pressure: Tensor) -> Tensor:
        return F.layer_norm(pressure, [64])

    @staticmethod
    def witness():
        return (torch.randn(2, 64) * 0.5 + 1013,)


@case("fp16_scores_beside_boxes", Input("x", [100, 16]), spec={"precision": "fp16"})
class ScoresBesideBoxes(nn.Module):
    """Half precision ruins the score, which lies beside boxes in pixels."""

    def __init__(self) -> None:
        super().__init__()
        self.features, self.box, self.score = nn.Linear(16, 16), nn.Linear(16, 4), nn.Linear(16, 1)
        self.features.bias.data += 3000

    def forward(self, x: Tensor) -> Tensor:
        score = (self.score((self.features(x) - 3000).relu()) * 8).sigmoid()
        return torch.cat([self.box(x).sigmoid() * 640, score], -1)


@case("state_made_on_first_call", Input("x", [1, 4]), spec={"state": "explicit"})
class StateMadeOnFirstCall(nn.Module):
    """Saved before any call, so the next state does not have the saved one's shape."""

    def __init__(self) -> None:
        super().__init__()
        self.cell, self.hidden = nn.Linear(4, 4), torch.zeros(0)

    def forward(self, x: Tensor) -> Tensor:
        if len(self.hidden) == 0:
            self.hidden = torch.zeros_like(x)
        self.hidden = self.cell(x + self.hidden).tanh()
        return self.hidden * 2
