"""Families of rules on structured values. tests/long has the same for each of torch's operators.

These are the rules with algorithms of their own, and those that torch's samples do not reach.
"""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torchvision import ops

from tests import structured
from tests.census.to_engine import arrays_of
from tests.hard_values import noise
from tests.lifting import converted

FLOAT_TYPES = (torch.float32, torch.float64)
with torch.random.fork_rng():
    torch.manual_seed(0)
    layers = nn.ModuleList([nn.LSTM(6, 3, bidirectional=True), nn.GRU(6, 3), nn.LSTMCell(6, 3)])
LAYERS = {dtype: copy.deepcopy(layers.requires_grad_(False)).to(dtype) for dtype in FLOAT_TYPES}
REGIONS = torch.tensor([[0, 0, 0, 5, 4], [0, 2, 2, 2, 2], [0, 4, 3, 1, 0], [0, -9, -9, 20, 20.0]])
GRID, SCORES, KERNEL = noise(1, 3, 4, 2), noise(12), noise(3, 2, 1, 1)


def boxes(x):
    return x.flatten()[:48].view(12, 4)


ANY_FLOATS = {
    "rounding": lambda x, y: (x.round(), x.trunc(), x.frac(), x.sign(), x.clamp(-1, 2.5)),
    "division": lambda x, y: (x / y, x // y, x % y, x.fmod(y), x.atan2(y), x.hypot(y), x.angle()),
    "activations": lambda x, y: (x.sigmoid(), F.softplus(x), F.hardswish(x), F.leaky_relu(x)),
    "extremes": lambda x, y: (*x.max(-1), x.amin((1, 2)), x.argmin(), *x.cummax(-1), x.fmax(y)),
    "orders": lambda x, y: (*x.sort(stable=True), x.topk(2)[0], x.median(-1)[0], x.quantile(0.3)),
    "sums": lambda x, y: (x.sum(-1), x.mean(), x.logsumexp(-1), x.softmax(-1), x.var(-1)),
    "running sums": lambda x, y: (x.flatten().cumsum(0), x.logcumsumexp(-1)),
    "maxima of windows": lambda x, y: (
        F.max_pool2d(x, 3, 2, 1, ceil_mode=True),
        F.max_pool2d(x, 2, 1, 0, 2),
        F.adaptive_max_pool2d(x, (2, 4)),
    ),
    "means of windows": lambda x, y: (
        F.avg_pool2d(x, 2, ceil_mode=True),
        F.adaptive_avg_pool2d(x, (2, 4)),
    ),
    "resizing": lambda x, y: (
        F.interpolate(x, (9, 4), mode="bilinear"),
        F.interpolate(x, (9, 4), mode="bicubic", align_corners=True),
        F.interpolate(x, (3, 9), mode="bilinear", antialias=True),
    ),
    "sampled images": lambda x, y: tuple(
        F.grid_sample(x, GRID.to(x.dtype), "bilinear", padding, True)
        for padding in ("zeros", "border")
    ),
    "fake quantization": lambda x, y: (
        torch.fake_quantize_per_tensor_affine(x.nan_to_num(0, 1e4, -1e4), 0.5, 3, -128, 127),
    ),
    "suppression": lambda x, y: (ops.nms(boxes(x), SCORES.to(x.dtype), 0.3),),
}
FINITE_FLOATS = {
    "normalisation": lambda x, y: (F.group_norm(x, 1), F.layer_norm(x, [6]), F.normalize(x)),
    "complex": lambda x, y: (
        *((z := torch.complex(x, y)).abs(), z.angle(), z.sqrt(), z.log()),
        *(z / z.flip(-1), z**2, torch.fft.rfft(x)),
    ),
    "recurrent": lambda x, y: tuple(layer(x[0, 0])[0] for layer in LAYERS[x.dtype]),
    "attention": lambda x, y: (F.scaled_dot_product_attention(x / 99, x / 99, y, y[..., :5] > 0),),
    "regions": lambda x, y: (
        ops.roi_align(x, REGIONS.to(x.dtype), 2),
        ops.roi_align(x, REGIONS.to(x.dtype), 2, 1.0, 2, True),
        ops.roi_pool(x, REGIONS.to(x.dtype), 2),
    ),
    "deformed": lambda x, y: (ops.deform_conv2d(x, y, KERNEL.to(x.dtype)),),
}
INTEGERS = {
    "division": lambda x, y: (x // (y | 1), x % (y | 1), x.fmod(y | 1), x // 3, x % -5),
    "bits": lambda x, y: (x & y, x ^ y, ~x, x >> 3, x << 5, x >> (y & 31)),
    "sums": lambda x, y: (x.sum(), x.sum(-1, dtype=x.dtype), x.cumsum(-1), x.prod(-1), x * y - x),
    "orders": lambda x, y: (*x.max(-1), x.sort()[0], x.unique(), x.clamp(-9, 9), x.abs(), x < y),
}


def agree(function, dtype, *, marked=False):
    def model(*inputs):
        return function(*(map(structured.unmarked, inputs) if marked else inputs))

    def run(feed):
        return arrays_of(model(*map(torch.tensor, feed.values())))

    example = {name: np.ones([1, 2, 5, 6], dtype) for name in "xy"}
    graph = converted(model, example, [structured.described(*item) for item in example.items()])
    rng, found = np.random.default_rng(0), []
    for name, pattern in structured.patterns(np.dtype(dtype), marked).items():
        feed = {key: structured.drawn(pattern, like, rng) for key, like in example.items()}
        found += [
            f"{name}: {why}" for why in structured.faults(graph.run(**feed), run, feed) if why
        ]
    assert not found, "\n".join(found)


@pytest.mark.parametrize("name", ANY_FLOATS | FINITE_FLOATS)
def test_zeros_ties_constant_regions_and_offsets(name):
    agree((ANY_FLOATS | FINITE_FLOATS)[name], np.float32)


@pytest.mark.parametrize("name", ANY_FLOATS)
def test_infinities_and_nan_that_the_model_makes(name):
    agree(ANY_FLOATS[name], np.float32, marked=True)


@pytest.mark.parametrize("dtype", [np.int64, np.int32, np.uint8])
@pytest.mark.parametrize("name", INTEGERS)
def test_integers_up_to_the_ends_of_their_type(name, dtype):
    agree(INTEGERS[name], dtype)
