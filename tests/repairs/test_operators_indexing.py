"""Scatters, sorts and bits."""

import re

import numpy as np
import pytest
import torch

from modelkiln.repairs.operators import combination
from tests.repairing import assert_builds, assert_same, parse, repaired, run
from tests.repairs.one_operator import RULES, Fixed, floats, graph_of, holds, one_of, seeds

pytestmark = pytest.mark.usefixtures("tensorrt")
REDUCTIONS = ("add", "mul", "max", "min")
INTEGERS = (np.int32, np.int64, np.uint8, np.int16, np.uint32, np.uint64)


@pytest.fixture(params=["compared", "sorted"])
def method(request, monkeypatch):
    if request.param == "sorted":
        monkeypatch.setattr(combination, "MOST_PAIRS", 0)


def values(rng, shape, how, dtype):
    if dtype != np.float32:
        large = 2**55 * (dtype == np.int64 and how != "mul")
        return (rng.integers(-3, 4, shape) + large).astype(dtype)
    return floats(rng, *shape, odd=(np.inf, np.nan) if how in ("add", "mul") else (np.inf, -np.inf))


@pytest.mark.parametrize("seed", [0, 1, 2, 3, 4, 5, 9])
def test_scatter_of_elements(seed, method):
    rng = np.random.default_rng(seed)
    how, rank = (*REDUCTIONS, "none")[seed % 5], int(rng.integers(1, 4))
    axis, dtype = int(rng.integers(-rank, rank)), one_of(rng, np.float32, np.float32, np.int64)

    def row(places, count):
        shape, corner = np.full(rank, 3), np.full(rank, 3 - seed % 2)
        shape[axis], corner[axis] = places, count
        index = rng.integers(-places, places, corner)
        return [values(rng, shape, how, dtype), index, values(rng, corner, how, dtype)]

    rows = [row(4, 9), row(1, 17), row(7, 1), row(3, 0)] if seed % 3 else [row(4, 9)]
    if seed % 6 == 0:
        rows[0][1] = Fixed(rows[0][1])
    holds("ScatterElements", rows, axis=axis, reduction=how, close=1e-6, builds=seed in (0, 9))


@seeds(4)
def test_scatter_of_slices(seed, method):
    rng = np.random.default_rng(seed)
    how, depth = REDUCTIONS[seed % 4], int(rng.integers(1, 4))

    def row(places, count):
        shape = (places, 2, 3)
        index = np.stack([rng.integers(-size, size, (2, count)) for size in shape[:depth]], -1)
        updates = values(rng, (2, count, *shape[depth:]), how, np.float32)
        return [values(rng, shape, how, np.float32), index, updates]

    rows = [row(3, 5), row(1, 9), row(4, 0)]
    holds("ScatterND", rows, reduction=how, close=1e-6, builds=False)


ROWS = """g (float[p,8] x, int64[n,1] i, float[n,8] u) => (float[p,8] y) {
    s = Shape(u)  wide = Expand(i, s)  y = ScatterElements<reduction="add">(x, wide, u) }"""


@pytest.mark.long
def test_many_rows_are_added_in_their_own_memory():
    rng = np.random.default_rng(0)
    feed = {"x": floats(rng, 3000, 8), "i": rng.integers(0, 2000, (9000, 1))}
    feed["u"] = floats(rng, 9000, 8, odd=[np.nan, np.inf])
    ranges = {"p": (1, 3000, 3000), "n": (1, 100, 9000)}
    rules = [*RULES, *RULES[:2]]
    assert_builds(assert_same(rules, parse(ROWS), feed, ranges=ranges, max_repair_megabytes=1))


def test_a_repair_past_the_memory_limit_declines_with_the_figure():
    context = repaired(RULES, parse(ROWS), {"n": (1, 9, 2**20)}, max_repair_megabytes=8)
    [decline] = context.declined
    assert not context.changes
    assert decline.setting == "max_repair_megabytes"
    assert re.search(r"a tensor of \d\d MB .* the limit is 8 MB", decline.reason)


@seeds(4)
def test_long_sort(seed):
    rng = np.random.default_rng(seed)
    count, axis, dtype = int(rng.integers(3841, 4200)), seed % 2, (np.float32, np.int64)[seed // 3]

    def row(size):
        x = floats(rng, size, 2, odd=(np.inf, -np.inf) * 9 if dtype == np.float32 else ())
        return [np.moveaxis(x, 0, axis).astype(dtype), Fixed([count])]

    rows = [row(4500), row(count)][: 1 + seed % 2]
    holds("TopK", rows, outputs=2, axis=axis - 2, largest=seed // 2, builds=seed == 0)


@pytest.mark.parametrize("largest", [0, 1])
def test_a_sort_that_is_long_only_at_some_sizes_orders_nan_as_torch_does(largest):
    text = f"""g (float[n] x) => (float[n] y, int64[n] at) {{
        k = Shape(x)  y, at = TopK<largest={largest}>(x, k) }}"""
    context, rng = repaired(RULES, parse(text), {"n": (1, 9, 5000)}), np.random.default_rng(0)
    assert not any(
        context.sizes.most(n.outputs[0], -1) > 3840
        for n in context.model.graph
        if n.op_type == "TopK"
    )
    for size in (0, 1, 2, 3, 8, 9, 100, 4097, 5000):
        x = floats(rng, size, odd=(np.nan, np.inf, -np.inf) * 3)
        wanted = torch.from_numpy(x).sort(descending=bool(largest), stable=True)
        for got, reference in zip(run(context.model, {"x": x}), wanted, strict=True):
            np.testing.assert_array_equal(got, reference)
    if largest:
        assert_builds(context)


@pytest.mark.parametrize("most", [3841, 40_000, pytest.param(200_000, marks=pytest.mark.long)])
@pytest.mark.parametrize("outputs", ["float[2,n] y", "float[2,n] y, int64[2,n] at"])
def test_rows_of_any_length_are_sorted_with_their_ties_in_order(most, outputs):
    text = f"""g (float[2,n] x) => ({outputs}) {{
        k = Shape<start=1>(x)  r = Log(x)  y, at = TopK<largest=0>(r, k) }}"""
    context, rng = repaired(RULES, parse(text), {"n": (1, 9, most)}), np.random.default_rng(0)
    for size in (most, most * 2 // 3, 7):
        x = np.float32([rng.integers(-1, 50, size), np.arange(size, 0, -1)])
        [logs] = run(parse("g (float[2,n] x) => (float[2,n] y) { y = Log(x) }"), {"x": x})
        wanted = torch.from_numpy(logs).sort(stable=True)
        for got, reference in zip(run(context.model, {"x": x}), wanted, strict=False):
            np.testing.assert_array_equal(got, reference)
    assert_builds(context)


@pytest.mark.parametrize("places", [100, 700])
def test_a_small_total_is_not_lost_beside_large_and_infinite_ones(places):
    text = ROWS.replace("s = Shape(u)", "v = Reciprocal(u) s = Shape(u)").replace(
        "wide, u)", "wide, v)"
    )
    context = repaired(RULES, parse(text), {"p": (1, 9, places), "n": (0, 9, 5000)})
    assert "MatMul" in {node.op_type for node in context.model.graph}
    rng = np.random.default_rng(0)
    for count in (0, 1, 15, 16, 17, 300, 5000):
        i = (rng.random([count, 1]) ** 4 * places).astype(np.int64)
        u = np.float32(10.0 ** (i % 9 - 4) * rng.uniform(1, 2, [count, 8]))
        u[:3, 0], u[2:5, 1], u[5:6, 2] = 0, -0.0, np.nan
        feed = {"x": np.zeros([places, 8], np.float32), "i": i, "u": u}
        np.testing.assert_allclose(*run(context.model, feed), *run(parse(text), feed), 1e-5)
    assert_builds(context)


def test_a_computed_k_becomes_a_slice():
    text = """g (float[n] x) => (float[m] y, int64[m] at) { above = Greater(x, zero)
        ones = Cast<to=7>(above)  k = ReduceSum(ones)  y, at = TopK(x, k) }"""
    rng = np.random.default_rng(0)
    feeds = [{"x": floats(rng, 9, odd=[np.inf]) + shift} for shift in (0, 9)]
    feeds.append({"x": -np.ones(3, np.float32)})
    context = assert_same(RULES, parse(text, zero=np.float32(0)), *feeds)
    assert [node.op_type for node in context.model.graph].count("Slice") == 2


@seeds(4)
def test_argmax_of_a_vector(seed):
    rng = np.random.default_rng(seed)
    rows = [[floats(rng, size, odd=[np.inf, -np.inf] * 2)] for size in (30, 1)]
    op, last = one_of(rng, "ArgMax", "ArgMin"), seed // 2
    holds(op, rows, axis=-1, keepdims=seed % 2, select_last_index=last, builds=seed == 0)


@pytest.mark.parametrize("op", ["Softmax", "LogSoftmax", "Hardmax"])
def test_softmax_of_a_vector(op):
    rng = np.random.default_rng(0)
    rows = [[floats(rng, size, odd=[-np.inf] * (size > 1))] for size in (9, 1, 0)]
    holds(op, rows, close=1e-6, builds=op == "Softmax")


def bits(rng, dtype, *shape):
    limits = np.iinfo(dtype)
    x = rng.integers(limits.min, limits.max, shape, dtype, endpoint=True)
    x.flat[:3] = np.array([limits.min, limits.max, 0], dtype)[: x.size]
    return x


@pytest.mark.parametrize("dtype", INTEGERS)
def test_bitwise(dtype):
    rng, builds = np.random.default_rng(0), dtype == np.int64
    holds("BitwiseNot", [[bits(rng, dtype, 9)]], builds=builds)
    for op in ("BitwiseAnd", "BitwiseOr", "BitwiseXor"):
        rows = [[bits(rng, dtype, size, 1), bits(rng, dtype, 7)] for size in (20, 0)]
        holds(op, rows, builds=builds and op == "BitwiseXor")
        limits = np.iinfo(dtype)
        for mask in rng.choice(
            np.array([0, 0x36, limits.max, limits.min, limits.max - 15], dtype), 2
        ):
            holds(op, [[Fixed([[mask]], dtype), bits(rng, dtype, 20)]], builds=False)


def test_a_shift_of_signed_integers_through_uint64_builds():
    text = """g (int64[n] x) => (int32[n] y) { bits = Cast<to=13>(x)
        moved = BitShift<direction="RIGHT">(bits, count)  y = Cast<to=6>(moved) }"""
    feed = {"x": bits(np.random.default_rng(0), np.int64, 9)}
    assert_builds(assert_same(RULES, parse(text, count=np.uint64(40)), feed))


@pytest.mark.parametrize("direction", ["LEFT", "RIGHT"])
@pytest.mark.parametrize("dtype", [np.uint8, np.uint32, np.uint64])
def test_shifts(dtype, direction):
    width, x = np.iinfo(dtype).bits, bits(np.random.default_rng(0), dtype, 30, 1)
    steps = np.arange(width + 2).astype(dtype)
    model, [feed], ranges = graph_of("BitShift", [[x, steps]], direction=direction)
    [got] = run(repaired(RULES, model, ranges).model, feed)
    np.testing.assert_array_equal(
        got, x << steps if direction == "LEFT" else x >> steps, strict=True
    )
