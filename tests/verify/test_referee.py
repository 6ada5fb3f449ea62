"""Whether a difference is a fault: the model's own rounding and ties are not."""

import math
from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from modelkiln.contracts.refusal import Refusal
from modelkiln.contracts.report import Check
from modelkiln.verify import budget, trials
from modelkiln.verify.checker import Checker
from modelkiln.verify.compare import applied
from modelkiln.verify.excuses import tie_warnings
from tests import making
from tests.lifting import fixed


@pytest.fixture(autouse=True)
def _fewer_inputs(monkeypatch):
    monkeypatch.setattr(trials, "MOST_EXTRA_TRIALS", 12)


def encodes(x: Tensor):
    return ((x / 3)[..., None] * (2.0 ** torch.arange(14) * math.pi)).sin()


def test_a_graph_may_be_as_far_from_the_model_as_the_model_is_from_itself(bench):
    rates = (2.0 ** np.arange(14) * math.pi / 3).tolist()
    text = f"""g (float[64] x) => (float[64,14] output) <float[14] r = {{{str(rates)[1:-1]}}}>
        {{ a = Constant<value_ints=[1]>() u = Unsqueeze(x, a) y = Mul(u, r) output = Sin(y) }}"""
    found = bench(encodes, fixed("x", [64]))
    assert found.verdict(text).rounded > 0
    wrong = found.verdict(text, change=lambda results, _: {"output": results["output"] * 1.01})
    assert wrong.code == "value-mismatch"
    exact = bench(encodes, fixed("x", [64]), tolerance={"rtol": 1e-3, "atol": 1e-4})
    assert exact.verdict(text).code == "value-mismatch"


def normalizes(x: Tensor):
    return F.layer_norm(x, [64])


def test_a_graphs_own_instability_excuses_nothing(bench):
    text = """g (float[2,64] x) => (float[2,64] output) <int64[1] a = {1}, float e = {1e-5}> {
        m = ReduceMean(x, a) s = Mul(x, x) q = ReduceMean(s, a) k = Mul(m, m) v = Sub(q, k)
        w = Add(v, e) r = Sqrt(w) d = Sub(x, m) output = Div(d, r) }"""
    refusal = bench(normalizes, fixed("x", [2, 64])).verdict(text)
    assert refusal.code == "value-mismatch"
    assert any("`low`, `high`" in hint for hint in refusal.hints)


def mask(x: Tensor):
    return (x.tanh() > 0.5).float()


def count(x: Tensor):
    return (x.tanh() > 0.5).sum()


def places(x: Tensor):
    return torch.nonzero(x.tanh() > 0.5)


def kept(x: Tensor):
    return x[x.tanh() > 0.5]


ENDS = {
    mask: ("float", "output = Cast<to=1>(b)"),
    count: ("int64", "n = Cast<to=7>(b) output = ReduceSum<keepdims=0>(n)"),
    places: ("int64", "n = NonZero(b) output = Transpose(n)"),
    kept: ("float", "output = Compress(x, b)"),
}


@pytest.mark.parametrize("model", ENDS, ids=lambda model: model.__name__)
def test_a_near_tie_may_reach_a_float_a_count_or_a_shape(bench, model):
    x = np.random.default_rng(0).standard_normal(2000, np.float32)
    x[[5, 700]] = math.atanh(0.5) + 1e-7
    found, (kind, end) = bench(model, fixed("x", [2000]), samples={"x": x}), ENDS[model]

    def verdict(threshold):
        body = f"t = Tanh(x) c = Constant<value_float={threshold}>() b = Greater(t, c) {end}"
        return found.verdict(f"g (float[2000] x) => ({kind}[] output) {{ {body} }}")

    check = verdict(0.5000003)
    assert check.ties or check.set_aside
    assert tie_warnings(check)[0].code == "near-ties"
    assert verdict(0.51).code in ("value-mismatch", "shape-mismatch")


def test_more_ties_than_rounding_makes_are_a_fault(bench):
    found = bench(mask, fixed("x", [2000], low=0.5490, high=0.5496))
    body = "t = Tanh(x) c = Constant<value_float=0.5001>() b = Greater(t, c) " + ENDS[mask][1]
    assert "too many" in found.verdict(f"g (float[2000] x) => (float[] output) {{ {body} }}").cause


def by_length(x: Tensor, lengths: Tensor):
    return x[lengths.topk(32)[1]]


def test_equal_values_may_come_in_any_order_and_the_rest_is_compared(bench):
    found = bench(by_length, fixed("x", [32, 3]), fixed("lengths", [32], "int64", low=1, high=12))
    graph = found.graph()

    def last_first(_, feed):
        return {"output": feed["x"][np.argsort(feed["lengths"], kind="stable")[::-1]]}

    def one_wrong(results, feed):
        results["output"][0] = 7
        return results

    assert found.verdict(graph).set_aside == 0
    assert isinstance(found.verdict(graph, "validate", last_first), Check)
    assert found.verdict(graph, change=one_wrong).code == "value-mismatch"
    assert found.verdict(graph, "validate", lambda _, feed: {"output": feed["x"]}).code


def test_an_upload_is_its_own_measure_of_ties(bench, tmp_path):
    text = """g (float[500] x) => (bool[500] y)
        {{ t = Tanh(x) c = Constant<value_float={}>() y = Greater(t, c) }}"""
    x = np.random.default_rng(0).standard_normal(500, np.float32)
    x[3] = math.atanh(0.5) + 1e-7
    found = bench(making.onnx_file(text.format(0.5), tmp_path / "m.onnx"), samples={"x": x})
    assert found.verdict(text.format(0.5000003)).ties > 0
    assert found.verdict(text.format(0.51)).code == "value-mismatch"


def only_rounding(x: Tensor):
    return (x.softmax(1).sum(1) > 1).float()


def test_where_rounding_decides_everything_the_input_is_named_and_not_a_step(bench):
    found = bench(only_rounding, fixed("x", [64, 50], low=-3, high=3))
    refusal = found.verdict(found.graph(), change=lambda r, _: {"output": 1 - r["output"]})
    assert "The cause is the test inputs" in refusal.hints[0]
    assert not any("other operators" in hint for hint in refusal.hints)


class Peaks(nn.Module):
    def forward(self, x):
        heat = torch.cond(x.sum() > 0, torch.sigmoid, torch.tanh, (x,))
        return tuple((heat * (F.max_pool1d(heat, 3, 1, 1) == heat)).topk(40))


def test_a_programs_ties_are_weighed_inside_its_branches_too(bench, tmp_path):
    found = bench(making.exported(Peaks(), tmp_path / "m.pt2", torch.zeros(1, 64)))
    check = found.verdict(found.graph())
    assert isinstance(check, Check)
    assert check.ties > 0


def labels(x: Tensor):
    return x.tanh().argmax(1)


@pytest.mark.parametrize(("rank", "passes"), [(0, True), (-1, False)], ids=["close", "clear"])
def test_in_int8_a_label_may_change_only_in_a_close_call(bench, rank, passes):
    x = np.random.default_rng(0).standard_normal((100, 5), np.float32) / 2
    found = bench(labels, fixed("x", [100, 5]), samples={"x": x})
    [sample, *_] = found.inspected.checker.references
    checker = Checker([replace(sample, held_out=True)], ["y"], applied(None), budget=budget.DEFAULT)
    row, got = np.diff(np.sort(x)[:, -2:]).ravel().argsort()[rank], x.argmax(1)
    got[row] = x[row].argsort()[-2]
    with nullcontext() if passes else pytest.raises(Refusal, match="another top class in 1 of"):
        checker.check(SimpleNamespace(name="int8", run=lambda _: {"y": got}), "verify")


def levels(x: Tensor):
    return (x.sigmoid() * 65535).round().long()


def test_a_near_tie_may_reach_a_cast_to_int64(bench):
    found = bench(levels, fixed("x", [128, 128]))
    assert found.verdict(found.graph()).ties


def self_distances(x: Tensor):
    return torch.cdist(x, x)


@pytest.mark.parametrize("shape", [[1, 64, 16], [2, 90, 5], [1, 40, 128]], ids=str)
def test_a_place_that_the_first_noisy_runs_leave_still_is_no_fault(bench, shape):
    found = bench(self_distances, fixed("x", shape))
    assert found.verdict(found.graph()).rounded


def log_spectrum(x: Tensor):
    window = torch.hann_window(64)
    return (torch.stft(x, 64, 32, 64, window, return_complex=True).abs() + 1e-10).log()


def test_the_noise_floor_of_a_fourier_transform_is_the_models_own(bench):
    found = bench(log_spectrum, fixed("x", [400]))
    graph = found.graph()
    assert found.verdict(graph).rounded
    assert found.verdict(graph, change=lambda got, _: {"output": got["output"] + 0.01}).cause
