"""Small models, each with an input on which a plain translation to ONNX differs from torch."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torchvision.ops import nms

from tests.lifting import fixed

INF, NAN = math.inf, math.nan
CASES = {}


class Case(NamedTuple):
    function: Callable
    inputs: tuple
    tolerance: float
    """Relative to each element, or for a normalisation absolute."""

    def spec(self, prefix="x"):
        return [
            fixed(f"{prefix}{i}", list(x.shape), x.numpy().dtype.name)
            | ({"low": -2048, "high": 2048} if x.is_floating_point() else {})
            for i, x in enumerate(self.inputs)
        ]

    def feed(self, prefix="x"):
        return {f"{prefix}{i}": x.numpy() for i, x in enumerate(self.inputs)}

    def results(self, *inputs):
        results = self.function(*(inputs or self.inputs))
        return results if isinstance(results, tuple) else (results,)

    def check(self, got):
        for array, wanted in zip(got, self.results(), strict=True):
            bounds = (1e-4, self.tolerance) if wanted.is_floating_point() else (0, 0)
            torch.testing.assert_close(
                torch.tensor(array), wanted, rtol=bounds[0], atol=bounds[1], equal_nan=True
            )


def case(*inputs, tolerance=0.0):
    def register(function):
        CASES[function.__name__] = Case(function, tuple(map(torch.as_tensor, inputs)), tolerance)

    return register


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def masked(x, value=-INF):
    """Inputs are finite, so the model makes the other values where its input is 0."""
    return x.masked_fill(x == 0, value)


HALF_ZEROS = noise(1, 2, 8, 8) * (torch.arange(8) < 4)
ONE_ZERO = noise(1, 2, 8, 8) * (torch.arange(64).view(8, 8) != 27)


@case(HALF_ZEROS)
def masked_pooling(x):
    y = F.max_pool2d(masked(x), (8, 4))
    return y.masked_fill(torch.isinf(y), 0.0), *F.max_pool2d(masked(x), 2, return_indices=True)


@case(HALF_ZEROS)
def one_sided_clamp(x):
    return masked(x).clamp(max=1.0), masked(x, INF).clamp(min=-1.0)


@case(ONE_ZERO)
def nan_in_extremes(x):
    y = x * x / x
    pooled = F.max_pool2d(y, (8, 4)), y.amax(-1), y.amin((2, 3)), y.max(-1)[0], y.sign()
    return *(each.nan_to_num(7.0) for each in pooled), y.argmax(-1), y.argmin(-2)


@case(ONE_ZERO)
def nan_in_orders(x):
    y = torch.where(x > 1.5, INF, x * x / x)
    return y.topk(2)[0], y.sort()[0]


@case([1.0, 0.0, 3.0, 2.0], [0, 0, 0, 1])
def nan_in_scatter(x, places):
    return torch.zeros(2).scatter_reduce(0, places % 2, x * x / x, "amax").nan_to_num(7.0)


@case(ONE_ZERO, tolerance=1e-5)
def infinity_in_resizing(x):
    return (
        F.interpolate(masked(x), (15, 15), mode="bilinear", align_corners=True),
        F.interpolate(masked(x), scale_factor=(1.0, 2.0), mode="bilinear"),
    )


@case(ONE_ZERO, tolerance=1e-5)
def infinity_in_averages(x):
    return (
        F.adaptive_avg_pool2d(masked(x), 3),
        F.avg_pool2d(masked(x), 3, 2, ceil_mode=True),
        F.interpolate(masked(x), (5, 3), mode="bilinear", antialias=True),
    )


@case(
    noise(1, 1, 4, 5),
    [[[[3.0, 1e-9], [-3.0, 1e-12], [1.0, 0.0], [0.0, 0.0], [1.0, 3.0]]]],
    tolerance=1e-5,
)
def far_coordinates(x, points):
    grid = torch.stack([points[..., 0] / points[..., 1], points[..., 1] / 9], -1)
    return tuple(
        F.grid_sample(x, grid, mode, padding, False)
        for mode in ("bilinear", "nearest", "bicubic")
        for padding in ("zeros", "border")
    )


@case(noise(4, 8) - 19)
def sigmoid_tails(x):
    p, q, r = x.sigmoid(), (x - 1).sigmoid(), (x - 2).sigmoid()
    return p.log(), q / q.sum(-1, keepdim=True), r.argsort(), (x - 3).sigmoid(), F.silu(x)


@case(torch.linspace(7, 12, 400), tolerance=1e-3)
def tanh_tail(x):
    return (1 - x.tanh() ** 2).sqrt()


@case([0.0, -90.0, -95.0])
def softmax_tail(x):
    return x.softmax(0).log()


@case([-120.0, -19.0, 19.0, 120.0], [1e-9, -3e-8, 1e-6])
def functions_with_exact_tails(x, tiny):
    return F.logsigmoid(x), F.softplus(x)[1:], tiny.log1p(), tiny.expm1(), (x / 3).erfc()


@case(torch.full((1, 48000), 220.0), tolerance=3e-4)
def running_phase(f0):
    return torch.sin(2 * math.pi * torch.cumsum(f0 / 24000, 1))


@case(torch.full((200_001, 2), 220.1), torch.full((1, 1, 500, 600), 0.7))
def long_sums(points, image):
    return points.sum(0), points.mean(0), F.adaptive_avg_pool2d(image, 1), image.sum()


@case(torch.full((1, 2, 40, 50), 1013.1), tolerance=1e-3)
def constant_region(x):
    return F.group_norm(x, 1), x.std((2, 3)), torch.var(x, 1)


@case(torch.full((2, 64), 0.7))
def spectrum_of_a_constant(x):
    return torch.fft.rfft(x).abs()


@case(2**60 + torch.arange(12).view(4, 3) * 7, [[3, 5, 7, 2**40 + 1, 1001]])
def large_integers(keys, factors):
    return keys.sum(1), (-keys).sum(0), factors.prod(1), factors[:, :3] ** 21


@case([[0.0, 0, 10, 10], [10, 10, 0, 0], [9, 0, 1, 10], [1, 0, 9, 10]], [0.9, 0.8, 0.7, 0.6])
def inverted_boxes(boxes, scores):
    return nms(boxes, scores, 0.5)


@case([[0.0, 0, 10, 10], [0, 0, 3, 10]], [0.9, 0.8])
def overlap_at_the_threshold(boxes, scores):
    return nms(boxes, scores, 0.3)


@case([-0.5, -2.0, 0.0, 1.0], tolerance=1e-6)
def negative_zero(x):
    kept = torch.where(x < 1, x * 0, x)
    return 1 / x.trunc(), torch.atan2(kept, -x.abs() - 1), 1 / kept
