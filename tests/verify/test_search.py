"""Graphs that agree with the model on noise, and must not pass."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from modelkiln.contracts.report import Check
from modelkiln.verify import trials
from tests.lifting import fixed

X, IDS = fixed("x", [4, 16]), fixed("x", [1, 16], "int64", low=0, high=30000)


def at_zero(x: Tensor):
    return (x >= 0).float()


def at_a_constant(x: Tensor):
    return (x * 2 >= 0.74).float()


def pads_with_seven(x: Tensor):
    return (x != 7).float()


def rounds(x: Tensor):
    return x.round()


def takes_pixels(x: Tensor):
    return x.clamp(max=200)


def normalizes(x: Tensor):
    return F.layer_norm(x, [16], eps=1e-6)


def first_of_equals(x: Tensor):
    return x.argmax(1).float()


def narrow_branch(x: Tensor):
    return x * 2 if bool((x.mean() - 40).abs() < 0.5) else x


def moved_branch(x: Tensor):
    return x * 2 if bool(x.std() > 7) else x


TO_FLOAT = "output = Cast<to=1>(b)"
BRANCH = """output = If(b) <
    then_branch = a () => (float[4,16] p) {{ k = Constant<value_float={}>() p = Mul(x, k) }},
    else_branch = b () => (float[4,16] q) {{ q = Identity(x) }}>"""
SPREAD = """m = ReduceMean<keepdims=0>(x) d = Sub(x, m) s = ReduceSumSquare<keepdims=0>(d)
    n = Constant<value_float=63.0>() v = Div(s, n) r = Sqrt(v) c = Constant<value_float={}>()
    b = Greater(r, c) """
CASES = [
    (
        at_zero,
        X,
        "c = Constant<value_float=0.0>() b = {}(x, c) " + TO_FLOAT,
        "GreaterOrEqual",
        "Greater",
    ),
    (
        at_a_constant,
        X,
        "k = Constant<value_float=2.0>() y = Mul(x, k) c = Constant<value_float=0.74>() "
        "b = {}(y, c) " + TO_FLOAT,
        *("GreaterOrEqual", "Greater"),
    ),
    (
        pads_with_seven,
        IDS,
        "c = Constant<value_int={}>() e = Equal(x, c) b = Not(e) " + TO_FLOAT,
        7,
        8,
    ),
    (
        rounds,
        X,
        "h = Constant<value_float=0.5>() y = Add(x, h) output = {}",
        *("Round(x)", "Floor(y)"),
    ),
    (takes_pixels, X, "c = Constant<value_float={}>() output = Min(x, c)", 200.0, 1e9),
    (
        normalizes,
        X,
        f"g = Constant<value_floats={[1.0] * 16}>() "
        "output = LayerNormalization<epsilon={}>(x, g)",
        *(1e-6, 1e-5),
    ),
    (
        first_of_equals,
        X,
        "b = ArgMax<axis=1, keepdims=0, select_last_index={}>(x) " + TO_FLOAT,
        0,
        1,
    ),
    (
        narrow_branch,
        X,
        "m = ReduceMean<keepdims=0>(x) c = Constant<value_float=40.0>() d = Sub(m, c) a = Abs(d) "
        "h = Constant<value_float=0.5>() b = Less(a, h) " + BRANCH,
        *(2.0, 3.0),
    ),
    (moved_branch, X, SPREAD + BRANCH.replace("{}", "2.0"), 7.0, 7.2),
]


@pytest.mark.parametrize(
    ("model", "item", "body", "right", "wrong"), CASES, ids=[case[0].__name__ for case in CASES]
)
def test_a_fault_that_noise_hides_is_found(bench, model, item, body, right, wrong):
    found, kind = bench(model, item), "int64" if item is IDS else "float"
    head = f"g ({kind}{item['shape']} x) => (float[] output)"
    assert isinstance(found.verdict(f"{head} {{ {body.format(right)} }}"), Check)
    assert found.verdict(f"{head} {{ {body.format(wrong)} }}").code == "value-mismatch"


class Heavy(nn.Module):
    def forward(self, x: Tensor, mask: Tensor):
        return x.masked_fill(mask == 0, -math.inf).softmax(1)


def test_a_model_too_heavy_for_extras_still_gets_what_people_send(bench, monkeypatch):
    monkeypatch.setattr(trials, "affordable", lambda *_: 0)
    feeds = bench(Heavy(), fixed("x", [2, 64]), fixed("mask", [2, 64], "bool")).feeds
    spans = [(feed["x"].min(), feed["x"].max()) for feed in feeds]
    assert len(feeds) < 12
    assert any(low >= 0 and high <= 1 for low, high in spans)
    assert any(low >= 0 and 200 < high <= 255 for low, high in spans)
    assert any(low > 900 for low, _ in spans)
    masks = [feed["mask"][0].tolist() for feed in feeds]
    assert [True] * 64 in masks
    assert [False] * 64 in masks
    assert any(0 < sum(mask) < 64 and mask == sorted(mask, reverse=True) for mask in masks)


def test_the_search_is_seeded_and_keeps_within_the_bounds(bench):
    first, second = (bench(at_a_constant, X | {"low": 0.25, "high": 3}) for _ in range(2))
    feeds = [
        [each.feed["x"] for each in found.inspected.checker_for(found.graph()).references]
        for found in (first, second)
    ]
    values = torch.tensor([array.tolist() for array in feeds[0]])
    assert values.tolist() == [array.tolist() for array in feeds[1]]
    assert (values.min(), values.max()) == (0.25, 3)


class Leaks(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("level", torch.ones(4))

    def forward(self, x: Tensor) -> Tensor:
        self.level.mul_(1.01)
        return x + self.level


def test_an_error_that_adds_up_over_calls_is_found(bench):
    found = bench(Leaks(), fixed("x", [4]), state="explicit")

    def drifting(results, feed):
        return results | {"next_state.level": results["next_state.level"] * 1.0005}

    assert isinstance(found.verdict(graph := found.graph()), Check)
    assert "in a row" in found.verdict(graph, change=drifting).cause
