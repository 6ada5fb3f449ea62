"""Transforms, determinants and quantization."""

import numpy as np
import pytest

from tests.repairing import assert_builds, repaired, run
from tests.repairs.one_operator import RULES, Fixed, floats, graph_of, holds, normal, one_of, seeds

pytestmark = pytest.mark.usefixtures("tensorrt")


@seeds(8)
def test_dft(seed):
    rng = np.random.default_rng(seed)
    parts, axis = 1 + seed % 2, one_of(rng, 1, 2, -2)
    options = {"inverse": seed // 2 % 2} if parts == 2 else {"onesided": seed // 2 % 2}
    length = one_of(rng, None, Fixed(5), Fixed(16))
    rest = [length, Fixed(axis)] if seed % 3 else [length]
    options |= {"opset": 20} if seed % 3 else {"axis": axis}
    rows = [[normal(rng, *shape, parts), *rest] for shape in ((2, 6, 9), (1, 8, 2))]
    holds("DFT", rows[: 1 + seed // 6], close=1e-4, builds=seed == 7, **options)


@pytest.mark.parametrize("lengths", [[4410], [2053], [3001, 1, 2, 4096, 5000]])
def test_a_long_dft_needs_no_large_matrix(lengths):
    rng = np.random.default_rng(0)
    model, feeds, ranges = graph_of("DFT", [[normal(rng, 2, length, 2)] for length in lengths])
    context = repaired(RULES, model, ranges, max_repair_megabytes=1)
    for feed in feeds:
        got, given = (x @ [1, 1j] for x in (run(context.model, feed)[0], feed["x0"]))
        np.testing.assert_allclose(got, np.fft.fft(given), atol=1e-3)
    if len(lengths) == 1:
        assert_builds(context)


@seeds(6)
def test_stft(seed):
    rng = np.random.default_rng(seed)
    size, step = one_of(rng, 8, 11, 16), Fixed(int(rng.integers(1, 6)))
    window = (None, Fixed(normal(rng, size)), normal(rng, size))[seed % 3]
    rows = [[normal(rng, *shape, 1), step, window, Fixed(size)] for shape in ((2, 40), (1, size))]
    rows[0][0][0, 0] = np.nan
    context = holds("STFT", rows, onesided=seed % 2, close=1e-4, builds=False)
    if seed == 1:
        assert_builds(context)


@pytest.mark.parametrize("orders", [[1], [2], [3], [9], [4, 1, 7]])
def test_determinant(orders):
    rng = np.random.default_rng(0)
    rows = [[floats(rng, 5, order, order) / 2] for order in orders]
    rows[0][0][0, 0], rows[0][0][1, :, 0], rows[0][0][2, 0, 0] = 0, 0, 0
    holds("Det", rows, close=1e-4, builds=len(orders) > 1)


def whole(rng, dtype, *shape):
    return np.asarray(rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max + 1, shape), dtype)


@seeds(6)
def test_quantization(seed):
    rng = np.random.default_rng(seed)
    dtype = (np.int8, np.uint8, np.int16, np.uint16)[seed % 4]
    shape, options = [((), {}), ((5,), {"axis": -1}), ((3, 3), {"block_size": 2})][seed % 3]
    scale = Fixed(rng.choice([0.25, 1.0, 0.013], shape), np.float32)
    rest, options = [scale, Fixed(whole(rng, dtype, *shape) | 1)], options | {"opset": 21}
    sizes = (3,) if seed % 3 == 2 else (3, 0)
    rows = [[floats(rng, size, 5, odd=[np.inf, -np.inf]), *rest] for size in sizes]
    holds("QuantizeLinear", rows, builds=False, **options)
    holds("DequantizeLinear", [[whole(rng, dtype, 3, 5), *rest]], builds=seed == 0, **options)
    holds("DequantizeLinear", [[Fixed(whole(rng, dtype, 3, 5)), *rest]], builds=False, **options)


def test_quantization_by_the_tensors_own_range():
    x = normal(np.random.default_rng(0), 40)
    rows = [[x], [abs(x)], [-abs(x[:3])], [x * 0]]
    holds("DynamicQuantizeLinear", rows, outputs=3, builds=False)


@pytest.mark.parametrize("terms", [7, 1000, 9000])
def test_a_product_of_integers_is_exact(terms):
    rng = np.random.default_rng(terms)
    a, b = whole(rng, np.uint8, 2, 3, terms) | 0xC0, whole(rng, np.uint8, terms, 4) | 0xC0
    zeros = [Fixed(3, np.uint8), Fixed(whole(rng, np.uint8, 4) % 9)]
    holds("MatMulInteger", [[a, Fixed(b), *zeros]], builds=terms == 1000)


@seeds(3)
def test_quantized_layers(seed):
    rng = np.random.default_rng(seed)
    x, weight = whole(rng, np.uint8, 2, 4, 6, 6), Fixed(whole(rng, np.uint8, 6, 2, 3, 3))
    ins, weights, outs = (
        [Fixed(scale, np.float32), Fixed(whole(rng, np.uint8))] for scale in (0.5, 0.25, 64.0)
    )
    options = {"group": 2, "pads": [1, 0, seed, 1], "strides": [1 + seed, 1], "builds": False}
    holds("ConvInteger", [[x, weight, ins[1], weights[1]]], **options)
    bias = Fixed(rng.integers(-999, 999, 6), np.int32)
    holds("QLinearConv", [[x, *ins, weight, *weights, *outs, bias]], **options)
    matrix = Fixed(whole(rng, np.uint8, 6, 3))
    holds("QLinearMatMul", [[x, *ins, matrix, *weights, *outs]], builds=False)


@pytest.mark.parametrize("shapes", [([2, 3, 4], [4, 5]), ([4], [2, 4, 5]), ([3, 4], [4])])
def test_a_matrix_product_of_integers(shapes):
    rng = np.random.default_rng(0)
    row = [rng.integers(-(2**20), 2**20, shape) for shape in shapes]
    holds("MatMul", [row], builds=len(shapes[0]) == 3)


def test_an_einsum_with_capitals():
    rng = np.random.default_rng(0)
    rows = [[floats(rng, size, 2, 3), floats(rng, 3, 4, odd=[np.inf])] for size in (2, 1)]
    holds("Einsum", rows, equation="...Aa,aB->...BA", builds=True)


def test_an_identity_of_a_free_size():
    rows = [[np.zeros(shape, np.float32)] for shape in ((3, 4), (5, 1), (0, 2))]
    holds("EyeLike", rows, k=-1, dtype=7, builds=True)


@pytest.mark.parametrize(
    ("op", "row", "options", "reason"),
    [
        (
            "Resize",
            [np.zeros((1, 1, 4, 4), np.uint8), None, None, Fixed([1, 1, 2, 2])],
            {"mode": "linear", "antialias": 1},
            "interpolates integers",
        ),
        (
            "DeformConv",
            [np.zeros((1, size, 1, 1, 1), np.float32) for size in (1, 1, 3)],
            {"opset": 19},
            "3 spatial axes",
        ),
        (
            "MatMulInteger",
            [np.zeros(shape, np.uint8) for shape in ((1, 70_000), (70_000, 1))],
            {},
            "70,000 terms",
        ),
    ],
)
def test_a_rule_says_why_it_declines(op, row, options, reason):
    context = repaired(RULES, graph_of(op, [row], **options)[0])
    assert not context.changes
    assert reason in context.declined[0].reason
