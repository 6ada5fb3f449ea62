"""Small models, as ONNX text, and their inputs."""

import numpy as np
from torch import nn

RELU = "g (float[N,4] x) => (float[N,4] y) { y = Relu(x) }"
KEPT = """g (float[N] x) => (float[K] y) <float least = {0.9}>
    { mask = Greater(x, least) at = NonZero(mask) flat = Constant<value_ints=[-1]>()
      places = Reshape(at, flat) y = Gather(x, places) }"""
SCORES = {"name": "x", "shape": [20], "min_shape": [5], "max_shape": [60], "low": 0, "high": 1}
FIRST = """g (float[10] x, int64[1] n) => (float[K] y) <int64[1] zero = {0}>
    { part = Slice(x, zero, n) y = Relu(part) }"""
X10, N = {"name": "x", "shape": [10]}, {"name": "n", "shape": [1], "low": 2, "high": 7}
TWO_PROFILES = {
    "profiles": [
        [{"name": "x", "shape": [2, 4], "min_shape": [1, 4], "max_shape": [3, 4]}],
        [{"name": "x", "shape": [6, 4], "min_shape": [4, 4], "max_shape": [8, 4]}],
    ]
}
SAMPLES = {"x": np.random.default_rng(0).standard_normal((40, 2, 4), np.float32)}


def two_layers():
    return nn.Sequential(nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, 8))
