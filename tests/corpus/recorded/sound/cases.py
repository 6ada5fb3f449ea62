"""Models whose conversion is right, and differs from torch only by a tie or by its rounding."""

import math

import numpy as np
import torch
import torch.nn.functional as F
import torchvision
from recording import case
from registry import Input
from torch import Tensor, nn


class Segmenter(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(
            nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 1, 3, padding=1)
        )
        nn.init.zeros_(self.net[2].bias)


@case("float_mask", Input("image", [1, 3, 256, 256]), share=0.001)
class FloatMask(Segmenter):
    def forward(self, image: Tensor) -> Tensor:
        return (self.net(image).sigmoid() > 0.5).float()


@case("kept_count", Input("image", [1, 3, 256, 256]))
class KeptCount(Segmenter):
    def forward(self, image: Tensor) -> Tensor:
        return torch.nonzero(self.net(image).sigmoid() > 0.5)


@case("rounded_image", Input("image", [1, 3, 32, 32], low=0, high=1), share=0.002)
class RoundedImage(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv = nn.Conv2d(3, 3, 3, padding=1)

    def forward(self, image: Tensor) -> Tensor:
        return ((image + self.conv(image)).clamp(0, 1) * 255).round() / 255


@case("centernet_peaks", Input("x", [1, 4, 16, 16]), compared=[0])
class CenternetPeaks(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.head = nn.Conv2d(4, 1, 3, padding=1)

    def forward(self, x: Tensor):
        heat = self.head(x).sigmoid()
        return (heat * (F.max_pool2d(heat, 3, 1, 1) == heat).float()).flatten(1).topk(100)


@case("sort_by_length", Input("x", [32, 6, 4]), Input("lengths", [32], "int64", 1, 6), compared=[1])
class SortByLength(nn.Module):
    def forward(self, x: Tensor, lengths: Tensor):
        ordered, order = lengths.sort(descending=True)
        return x[order], ordered


@case("self_distances", Input("points", [1, 64, 16]))
class SelfDistances(nn.Module):
    """The graph has 0 on the diagonal, and torch 0.0014."""

    def forward(self, points: Tensor) -> Tensor:
        return torch.cdist(points, points)


@case("nerf_encoding", Input("points", [64, 3]))
class NerfEncoding(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("rates", 2.0 ** torch.arange(10) * math.pi)
        self.pose = nn.Linear(3, 3)

    def forward(self, points: Tensor) -> Tensor:
        return (self.pose(points)[..., None] * self.rates).sin()


@case("plain_nms", Input("boxes", [50, 4], low=0, high=640), Input("scores", [50], low=0, high=1))
class PlainNms(nn.Module):
    def forward(self, boxes: Tensor, scores: Tensor) -> Tensor:
        return torchvision.ops.nms(boxes, scores, 0.5)


@case("rows_sorted_by_close_scores", Input("x", [200, 64]), share=0.2)
class RowsSortedByCloseScores(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.features, self.score = nn.Linear(64, 64), nn.Linear(64, 1)

    def forward(self, x: Tensor) -> Tensor:
        rows = self.features(x).tanh()
        return rows[(self.score(rows)[:, 0] * 0.01).sigmoid().argsort(descending=True, stable=True)]


@case("bags_with_offsets", Input("ids", [10], "int64", 0, 9), Input("offsets", [4], "int64", 0, 9))
class BagsWithOffsets(nn.Module):
    """Random offsets are not sorted, which no caller's are."""

    def __init__(self) -> None:
        super().__init__()
        self.bags = nn.EmbeddingBag(10, 4, mode="mean")

    def forward(self, ids: Tensor, offsets: Tensor) -> Tensor:
        return self.bags(ids, offsets)

    @staticmethod
    def samples():
        return {"ids": np.arange(10), "offsets": np.array([0, 2, 5, 9])}

    @staticmethod
    def witness():
        return torch.randint(10, (10,)), torch.tensor([0, 3, 3, 7])


@case("traced_integer_times_float", Input("x", [3, 4]), how="trace")
class TracedIntegerTimesFloat(nn.Module):
    """Runs under a plain torch.jit.load, and fails only with the executor's optimizations off."""

    def __init__(self) -> None:
        super().__init__()
        self.head = nn.Linear(4, 2)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(x + x.argmax(1, keepdim=True) * 0.0125)
