"""The bounds that rules rely on are those of the whole range."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.padding import assert_same_when_trimmed, graph
from tests.repairing import context_of, parse
from tests.repairs.one_operator import floats

REMAINDERS = {
    "r = Mod(n, k)": lambda n, k: n % k,
    "q = Div(n, k) w = Mul(q, k) r = Sub(n, w)": lambda n, k: n - n // k * k,
    "m = Neg(n) r = Mod(m, k)": lambda n, k: -n % k,
    "f = Cast<to=1>(n) g = Cast<to=1>(k) d = Div(f, g) c = Ceil(d) q = Cast<to=7>(c) "
    "w = Mul(q, k) r = Sub(w, n)": lambda n, k: -n % k,
}


@pytest.mark.parametrize("steps", REMAINDERS, ids=["mod", "floor", "negated", "ceil"])
@given(k=st.integers(2, 300), least=st.integers(1, 500), span=st.integers(1, 3000))
def test_a_remainder_has_its_true_bounds(steps, k, least, span):
    body = f"n = Shape(x) {steps} y = ConstantOfShape(r)"
    model = parse(f"g (float[n] x) => (float[?] y) {{ {body} }}", k=np.int64([k]))
    sizes = context_of(model, {"n": (least, least, least + span)}).sizes
    every = [REMAINDERS[steps](n, k) for n in range(least, least + span + 1)]
    [y] = model.graph.outputs
    assert (sizes.least(y, 0), sizes.most(y, 0)) == (min(every), max(every))


@pytest.mark.parametrize("steps", REMAINDERS, ids=["mod", "floor", "negated", "ceil"])
@pytest.mark.parametrize(("step", "k"), [(48, 64), (7, 100), (32, 7), (64, 32)])
def test_a_remainder_of_multiples_has_its_true_bounds(steps, step, k):
    body = f"n = Shape(x) {steps} y = ConstantOfShape(r)"
    model = parse(f"g (float[n] x) => (float[?] y) {{ {body} }}", k=np.int64([k]))
    sizes = context_of(model, {"n": (step, step, 202 * step, step)}).sizes
    every = [REMAINDERS[steps](n * step, k) for n in range(1, 203)]
    [y] = model.graph.outputs
    assert (sizes.least(y, 0), sizes.most(y, 0)) == (min(every), max(every))


@pytest.mark.parametrize(
    ("steps", "size"),
    [
        ("r = Identity(s)", lambda a, b: a + 2 * b + 1),
        ("r = Sub(s, b)", lambda a, b: a + b + 1),
        ("r = Mod(s, k)", lambda a, b: (a + 2 * b + 1) % 128),
        ("p = Mul(a, b) r = Mod(p, k)", lambda a, b: a * b % 128),
        ("d = Sub(k, a) r = Min(a, d)", lambda a, b: min(a, 128 - a)),
        ("d = Sub(k, a) r = Max(a, d)", lambda a, b: max(a, 128 - a)),
        ("d = Sub(k, a) r = Mul(a, d)", lambda a, b: a * (128 - a)),
    ],
)
def test_a_size_from_several_dimensions_or_with_a_peak_has_its_true_bounds(steps, size):
    text = f"""g (float[a] x, float[b] z, float["a + 2*b + 1"] both) => (float[?] y) {{
        a = Shape(x) b = Shape(z) s = Shape(both) {steps} y = ConstantOfShape(r) }}"""
    model = parse(text, k=np.int64([128]))
    ranges = {"a": (1, 5, 120), "b": (3, 6, 96, 3), "a + 2*b + 1": (8, 18, 313)}
    sizes = context_of(model, ranges).sizes
    every = [size(a, b) for a in range(1, 121) for b in range(3, 97, 3)]
    [y] = model.graph.outputs
    assert (sizes.least(y, 0), sizes.most(y, 0)) == (min(every), max(every))


def test_padding_knows_that_a_mask_is_as_long_as_two_inputs_together():
    model = graph(
        'bool["p + q"] mask, float[p,2] past, float[q,2] new',
        "both = Concat<axis=0>(past, new) y = Compress<axis=0>(both, mask) y1 = ReduceSum(y, v0)",
    )
    rng = np.random.default_rng(0)
    feeds = [
        {"mask": rng.random(p + q) < share, "past": floats(rng, p, 2), "new": floats(rng, q, 2)}
        for p, q, share in ((0, 1, 1), (8, 3, 1), (4, 2, 0.5), (8, 1, 0))
    ]
    ranges = {"p": (0, 4, 8, 4), "q": (1, 2, 3), "p + q": (1, 6, 11)}
    context = assert_same_when_trimmed(model, feeds, ranges)
    assert (context.overflow, context.model.graph.outputs[0].shape) == (None, [11, 2])


class LastPiece(torch.nn.Module):
    def forward(self, x):
        rows = [x[0]]
        for i in range(x.size(0) % 64):
            if x[i] > 0.0:
                rows.append(x[i] + rows[-1])
        return torch.stack(rows).sum(0)


class Areas(torch.nn.Module):
    def forward(self, labels):
        rows = [labels.new_zeros(())]
        for label in range(int(labels.max())):
            area = (labels == label).sum()
            if area > 1:
                rows.append(area)
        return torch.stack(rows)


class AreasByContinue(torch.nn.Module):
    """TorchScript makes a while loop of it."""

    def forward(self, labels):
        rows = [labels.new_zeros(())]
        for label in range(int(labels.max())):
            area = (labels == label).sum()
            if area <= 1:
                continue
            rows.append(area)
        return torch.stack(rows)


@pytest.mark.usefixtures("tensorrt")
def test_a_list_has_room_for_the_longest_remainder(convert):
    x = {"name": "x", "shape": [128], "min_shape": [64], "max_shape": [4096], "low": 0, "high": 1}
    result = convert(LastPiece(), x, target="tensorrt")
    assert result.code is None
    longest = torch.ones(127)
    assert result.run(x=longest.numpy())["output"] == LastPiece()(longest).item()


@pytest.mark.usefixtures("tensorrt")
@pytest.mark.parametrize("model", [Areas, AreasByContinue])
def test_a_list_whose_turns_the_data_gives_is_bounded_by_the_spec(convert, model):
    labels = {"name": "labels", "shape": [12], "dtype": "int64", "low": 0, "high": 5}
    result = convert(model(), labels, target="tensorrt", repairs="all")
    assert result.code is None
    within = result.run(labels=np.int64([0, 0, 1, 2, 2, 2, 3, 3, 4, 4, 4, 4]))
    assert within["output"][: within.get("output_count")].tolist() == [0, 2, 3, 2]
    flags = [result.run(labels=np.int64([0] * 11 + [most]))["overflow"] for most in (0, 5, 6, 99)]
    assert flags == [False, False, True, True]
