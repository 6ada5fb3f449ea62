"""Each operator that makes a count, and each place that a count's bound can come from."""

import numpy as np
import pytest
import torch
import torchvision

from modelkiln.repairs.padding.rules import HiddenCounts, PaddedOutputs
from modelkiln.repairs.padding.sources import suppression
from tests.padding import (
    ROWS,
    RULES,
    after_a_mask,
    assert_same_when_trimmed,
    graph,
    outputs_of,
    pad,
    selections,
)
from tests.repairing import assert_builds, context_of, refusal, repaired
from tests.repairs.one_operator import RULES as OPERATOR_RULES

SOME_ROWS = {"n": (1, 5, 7)}
SUPPRESS = "y = NonMaxSuppression<center_point_box={}>(boxes, scores, {})"
BOXES = "float[2,n,4] boxes, float[2,3,n] scores"
LIMITS = {"iou": np.float32([0.25]), "least": np.float32([-0.5])}


def awkward(dtype, *shape):
    """Few distinct values, so that many are tied."""
    rng, pool = np.random.default_rng(0), [0, 0, 1, -2, 3]
    pool += [np.inf, -np.inf] if dtype == np.float32 else [2**40, -(2**40)] * (dtype == np.int64)
    for n in (0, 1, 2, 5, 7, 7, 7):
        yield {"x": rng.choice(np.array(pool).astype(dtype), (n, *shape))}
    yield from ({"x": np.full((7, *shape), value, dtype)} for value in (0, 1))
    yield {"x": np.arange(7 * np.prod(shape)).reshape(7, *shape).astype(dtype)}


def boxes_and_scores():
    """On a coarse grid: equal scores, equal, flipped and flat boxes, overlaps at the limit."""
    rng = np.random.default_rng(0)
    for n in (1, 2, 5, *[7] * 12):
        boxes = rng.integers(-1, 4, (2, n, 4)).astype(np.float32)
        scores = rng.choice(np.float32([-np.inf, -1, -0.5, 0, 1, 1, 2, np.inf]), (2, 3, n))
        yield {"boxes": boxes, "scores": scores}
    boxes[0, 0], boxes[1, 1, 2] = np.nan, np.inf
    yield {"boxes": boxes, "scores": scores}
    yield {"boxes": boxes, "scores": np.full_like(scores, -1)}


@pytest.fixture(params=["all at once", "one by one"])
def method(request, monkeypatch):
    if request.param == "one by one":
        monkeypatch.setattr(suppression, "MOST_PAIRS", 0)


@pytest.mark.parametrize("shape", [(), (3,), (2, 3)])
@pytest.mark.parametrize(
    ("kind", "dtype"), [("float", np.float32), ("int64", np.int64), ("bool", np.bool_)]
)
def test_nonzero(kind, dtype, shape):
    model = graph(f"{kind}[{','.join(map(str, ['n', *shape]))}] x", "y = NonZero(x)")
    nans = [{"x": np.full((2, *shape), np.nan, dtype)}] if kind == "float" else []
    assert_same_when_trimmed(model, [*awkward(dtype, *shape), *nans])


@pytest.mark.parametrize("axis", ["", "<axis=0>", "<axis=-1>"])
def test_compress_with_a_mask_of_any_length(axis):
    model = graph("float[n,4] x, int64[n] k, bool[n] mask", f"y = Compress{axis}(x, mask)")
    assert_same_when_trimmed(model, selections())


@pytest.mark.parametrize(
    "options", ["", "<sorted=0>", "<axis=0>", "<axis=0, sorted=0>", "<axis=1>"]
)
@pytest.mark.parametrize(("kind", "dtype"), [("float", np.float32), ("int64", np.int64)])
def test_unique(kind, dtype, options):
    rows = "7" if options == "<axis=1>" else "n"
    model = graph(f"{kind}[{rows},2] x", f"y, y1, y2, y3 = Unique{options}(x)")
    feeds = [f for f in awkward(dtype, 2) if len(f["x"]) >= (7 if rows == "7" else 1)]
    assert_same_when_trimmed(model, feeds)


def test_unique_of_a_selection():
    assert_same_when_trimmed(after_a_mask("y, y1, y2, y3 = Unique(a)"), selections(awkward=True))


def test_each_nan_is_distinct_and_last_as_in_torch():
    x = np.float32([np.nan, 1, np.inf, np.nan, 1, -np.inf])
    got = outputs_of(pad(graph("float[n] x", "y = Unique(x)")), {"x": x})
    np.testing.assert_array_equal(got["y"][: got["y_count"]], torch.from_numpy(x).unique())


@pytest.mark.usefixtures("method")
@pytest.mark.parametrize("operands", ["far, iou", "v2, iou, least", "v5", "v0, iou"])
@pytest.mark.parametrize("centred", [0, 1])
def test_suppression(centred, operands):
    model = graph(BOXES, SUPPRESS.format(centred, operands), **LIMITS)
    assert_same_when_trimmed(model, boxes_and_scores())


@pytest.mark.usefixtures("method")
def test_suppression_follows_a_chain_in_which_each_box_overlaps_the_next():
    model = graph(
        "float[1,n,4] boxes, float[1,1,n] scores", SUPPRESS.format(0, "far, iou"), **LIMITS
    )
    boxes = torch.tensor([[n, 0, n + 3, 1] for n in range(60)]).float()
    scores = torch.linspace(1, 0, 60)
    got = outputs_of(
        pad(model, {"n": (1, 9, 60)}), {"boxes": boxes[None], "scores": scores[None, None]}
    )
    wanted = torchvision.ops.nms(boxes, scores, 0.25)
    np.testing.assert_array_equal(got["y"][: got["y_count"], 2], wanted)


def test_many_boxes_need_no_matrix():
    model = graph(
        "float[1,n,4] boxes, float[1,1,n] scores", SUPPRESS.format(0, "far, iou"), **LIMITS
    )
    pad(model, {"n": (1, 9, 100_000)}, max_repair_megabytes=8)


@pytest.mark.usefixtures("tensorrt", "method")
def test_tensorrt_builds_suppression():
    model = graph(BOXES, SUPPRESS.format(0, "v2, iou, least"), **LIMITS)
    assert refusal(context_of(model, SOME_ROWS))
    assert_builds(pad(model, SOME_ROWS))


@pytest.mark.usefixtures("tensorrt")
@pytest.mark.parametrize(
    "body",
    [
        "y = NonZero(x)",
        "p = Greater(x, zero) f = Reshape(p, m1) y = Compress(x, f)",
        "y, y1, y2, y3 = Unique<sorted=0>(x)",
        "y, y1, y2, y3 = Unique<axis=0>(x)",
    ],
)
def test_tensorrt_builds_the_other_sources(body):
    model = graph("float[n,2] x", body)
    assert refusal(context_of(model, SOME_ROWS))
    assert_builds(repaired([*RULES, *OPERATOR_RULES], model, SOME_ROWS, repairs="all"))


@pytest.mark.parametrize(
    ("size", "room"),
    [
        ("p = Greater(x, zero) f = Cast<to=7>(p) c = ReduceSum<keepdims=0>(f)", 7),
        (
            "e = Clip(x, zero, one) f = Cast<to=7>(e) g = Mul(f, i3) c = ReduceSum<keepdims=0>(g)",
            21,
        ),
        ("c = ArgMax<keepdims=0>(x)", 6),
        ("e = Sign(x) f = Cast<to=7>(e) c = ReduceSum<keepdims=0>(f)", 7),
        ("e = Sigmoid(x) f = ReduceMin<keepdims=0>(e) g = Cast<to=7>(f) c = Add(g, i2)", 3),
    ],
)
def test_a_size_that_is_computed_from_values_is_bounded_by_how(size, room):
    feeds = [feed for feed in awkward(np.float32) if feed["x"].size]
    model = graph("float[n] x", f"{size} y = Range(i0, c, i1)")
    context = assert_same_when_trimmed(model, feeds, SOME_ROWS)
    assert (context.overflow, context.model.graph.outputs[0].shape) == (None, [room])


def test_an_int32_that_may_wrap_is_not_taken_for_a_place_from_the_start():
    body = (
        "c = Clip(k, i0, i1) n = Cast<to=6>(c) p = Mul(n, most) q = Mul(p, three) "
        "nz = NonZero(k) at = Gather(nz, i0) a = Gather(x, at) y = Gather(a, q)"
    )
    model = graph("float[n] x, int64[n] k", body, most=np.int32(2**32 // 3), three=np.int32(3))
    assert_same_when_trimmed(model, [{"x": np.float32([1, 2, 3, 4]), "k": np.int64([1, 1, 0, 1])}])


def test_a_layers_slack_is_not_taken_for_a_bound():
    body = "s = Sigmoid(x) p = MatMul(s, w) c = Cast<to=7>(p) y = ConstantOfShape(c)"
    model = graph("float[2] x", body, w=np.float32([[1000], [1000]]))
    assert pad(model, pad_to=9).model.graph.outputs[0].shape == [9]


def test_a_size_with_no_bound_asks_for_one():
    model = graph("int64[1] x", "y = ConstantOfShape(x)")
    [decline] = repaired(PaddedOutputs(), model, repairs="all").declined
    assert (decline.setting, "`low` and `high`" in decline.reason) == ("pad_to", True)
    context = assert_same_when_trimmed(model, [{"x": [n]} for n in (0, 1, 9)], pad_to=9)
    assert outputs_of(context, {"x": [10]})["overflow"]


@pytest.mark.parametrize("body", ["y = Identity(a)", "y = Slice(a, v0, v1)", "y = ReduceSum(a)"])
def test_going_past_pad_to_shows_in_the_flag_and_in_every_count(body):
    context = pad(after_a_mask(body), pad_to=3)
    for feed in selections():
        got, is_past = outputs_of(context, feed), feed["mask"].sum() > 3
        assert got[context.overflow] == is_past
        if "Sum" not in body:
            assert (got["y_count"] > len(got["y"])) == is_past


def test_a_pad_to_that_cannot_be_passed_adds_no_flag():
    assert pad(after_a_mask("y = Identity(a)"), pad_to=7).overflow is None


@pytest.mark.parametrize(
    "body",
    ["t = Transpose(a) p = MatMul(a, t) y = ReduceSum(p)", "y = Unique<axis=0>(a)"],
)
def test_quadratic_memory_is_declined_with_the_figure_and_the_settings(body):
    ranges = {"n": (1, 5, 65_536)}
    [decline] = repaired(PaddedOutputs(), after_a_mask(body), ranges, repairs="all").declined
    assert decline.setting == "max_repair_megabytes"
    assert "16,384 MB" in decline.reason
    assert "`pad_to`" in decline.reason
    pad(after_a_mask(body), ranges, pad_to=1000)


def test_safe_keeps_the_interface_or_says_what_it_would_become():
    hidden = assert_same_when_trimmed(
        after_a_mask("y = ReduceSum(a)"), selections(), repairs="safe"
    )
    assert [value.name for value in hidden.model.graph.outputs] == ["y"]
    [decline] = repaired(HiddenCounts(), after_a_mask("y = Exp(a)"), ROWS).declined
    assert decline.setting == "repairs"
    assert "'y' is padded with zeros to 7 along axis 0, and 'y_count'" in decline.reason
