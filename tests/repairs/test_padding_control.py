"""Padding passes through branches and loops, and stands in for sizes that they change."""

import numpy as np
import pytest

from modelkiln.repairs.padding.assumed_iteration_limit import AssumedIterationLimit
from modelkiln.repairs.padding.iteration_limit import IterationLimit
from modelkiln.repairs.padding.loop_in_branch import LoopInBranch
from modelkiln.repairs.padding.rules import PaddedOutputs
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
from tests.repairing import assert_builds, assert_same, context_of, parse, refusal, repaired, run
from tests.repairs.one_operator import RULES as OPERATOR_RULES

WEIGHTS = {"table": np.float32([[1, 2, 3, 4], [5, 6, 7, 8]]), "none": np.zeros((0, 4), np.float32)}


def branch(result, test, then, otherwise):
    """The sides make `t` and `e`."""
    sides = f"then_branch=p() => (t) {{{then}}}, else_branch=q() => (e) {{{otherwise}}}"
    return f"{result} = If({test}) <{sides}> "


def loop(results, operands, body, stacks=""):
    """The body takes `i` and `old`, and makes `go` and `new`."""
    signature = f"(int64 i, bool going, float[?,?] old) => (bool go, float[?,?] new{stacks})"
    return f"{results} = Loop({operands}) <body=b{signature} {{{body}}}> "


SOME, ON = "some = Greater(c, i0) ", "go = Identity(going) "
EVERY_ROW = "o = Shape<end=1>(x) rows = Squeeze(o) "
ROW = "u = Unsqueeze(i, v0) row = Gather({}, u) "
APPEND = ROW + "new = Concat<axis=0>(old, row) "
UNTIL_EMPTY = (
    "r = Slice(old, v1, far) new = Add(r, one) z = Size(new) go = Greater(z, i0) "
    "head = Gather(old, i0)"
)
DOUBLING = "new = Add(old, old) top = ReduceMin<keepdims=0>(new) go = Less(top, limit)"
CASES = {
    "guard": SOME + branch("y", "some", "t = ReduceMax(a)", "e = ReduceSum(table)"),
    "sides of two sizes": SOME + branch("y", "some", "t = Exp(a)", "e = Identity(table)"),
    "selection in a side": SOME
    + branch("y", "some", "g = Greater(j, i0) t = Compress<axis=0>(a, g)", "e = Identity(none)"),
    "copying rows": loop(
        "y",
        "c, yes, a",
        ON + ROW.format("a") + "d = Add(row, one) w = Unsqueeze(u, v0) new = ScatterND(old, w, d)",
    ),
    "appending kept rows": loop("y", "c, yes, none", ON + APPEND.format("a")),
    "appending if": EVERY_ROW
    + loop(
        "y",
        "rows, yes, none",
        ON
        + ROW.format("x")
        + "wanted = Gather(mask, i) "
        + branch("new", "wanted", "t = Concat<axis=0>(old, row)", "e = Identity(old)"),
    ),
    "stacking": loop(
        "last, y", "c, yes, table", ON + "new = Add(old, one) r = Gather(a, i)", ", r"
    ),
    "shrinking": SOME + loop("y, y1", "i5, some, a", UNTIL_EMPTY, ", head"),
    "slices by the turn": EVERY_ROW
    + loop(
        "y",
        "rows, yes, table",
        ON + "u = Unsqueeze(i, v0) h = Slice(a, v0, u) g = ReduceSum(h) new = Add(old, g)",
    ),
    "while in a side": SOME
    + branch(
        "y",
        "some",
        # Where nothing is kept, this side would divide by zero, index past the end and never stop.
        "d = Div(i1, c) f = Sub(d, d) h = Mul(c, i0) l = Min(c, i1) m = Sub(i5, l) n = Mul(m, m) "
        "v = Sub(n, sixteen) r = Gather(table, v) cf = Cast<to=1>(l) start = Mul(table, cf) "
        + loop("w", ", yes, start", DOUBLING)
        + "ff = Cast<to=1>(f) wr = Add(w, r) t = Add(wr, ff)",
        "e = Neg(table)",
    ),
}
WEIGHTS |= {"limit": np.float32(50), "sixteen": np.int64(16)}


@pytest.mark.parametrize("name", CASES)
def test_the_valid_rows_are_the_originals(name):
    least = int(name in ("stacking", "shrinking"))  # ONNX Runtime loses the shape of an empty stack
    context = assert_same_when_trimmed(after_a_mask(CASES[name], **WEIGHTS), selections(least))
    assert context.overflow is None


@pytest.mark.usefixtures("tensorrt")
@pytest.mark.parametrize("name", CASES)
def test_tensorrt_builds_it(name):
    model = after_a_mask(CASES[name], **WEIGHTS)
    assert_builds(repaired([*RULES, *OPERATOR_RULES], model, {"n": (7, 7, 7)}, repairs="all"))


def test_a_tensor_that_grows_alike_in_each_turn_keeps_the_interface():
    model = after_a_mask(
        EVERY_ROW + loop("y", "rows, yes, table", ON + APPEND.format("x")), **WEIGHTS
    )
    context = assert_same_when_trimmed(model, selections(), repairs="safe")
    assert context.outputs[0].count is None


def test_a_loop_with_no_end_in_sight_grows_to_pad_to_and_says_when_it_goes_past():
    body = "new = Concat<axis=0>(old, table) next = Add(i, i1) "
    body += "f = Cast<to=1>(next) g = Cast<to=1>(c) go = Less(f, g)"
    model = after_a_mask(loop("y", ", yes, none", body), **WEIGHTS)
    assert repaired(RULES, model, ROWS, repairs="all").declined[0].setting == "pad_to"
    context = pad(model, pad_to=8)
    for feed in selections(1):
        got, rows = outputs_of(context, feed), 2 * feed["mask"].sum()
        assert (got["overflow"], got["y_count"]) == (rows > 8, min(rows, 9))


def test_going_past_a_bound_counts_only_on_the_side_that_is_taken():
    side = "g = Not(mask) t = Compress<axis=0>(x, g)"
    body = "f = Gather(mask, i0) " + branch("y", "f", side, "e = Identity(table)")
    context = pad(after_a_mask(body, **WEIGHTS), pad_to=2)
    feed = {"x": np.ones((7, 4), np.float32), "k": np.zeros(7, np.int64)}
    flags = [outputs_of(context, feed | {"mask": np.arange(7) == n})["overflow"] for n in (0, 1)]
    assert flags == [True, False]


COUNTING = "next = Add(i, i1) early = Less(next, i4) f = Greater(c, next) go = And(early, f) "


@pytest.mark.parametrize(
    ("operands", "body", "room"),
    [
        (", yes, none", COUNTING + "new = Concat<axis=0>(old, table)", 8),
        (
            ", yes, none",
            "new = Concat<axis=0>(old, table) z = Shape(new) h = Gather(z, i0) f = Mul(i5, i5) "
            "short = Less(h, f) " + branch("go", "short", "t = Greater(c, i0)", "e = Not(yes)"),
            26,
        ),
        (
            ", yes, none",
            "new = Concat<axis=0>(old, table) z = Shape(new) e = Gather(z, i0) go = Less(e, c)",
            8,
        ),
    ],
)
def test_a_while_loop_is_bounded_by_its_condition(operands, body, room):
    model = after_a_mask(loop("y", operands, body), **WEIGHTS)
    context = assert_same_when_trimmed(model, selections())
    assert context.overflow is None
    assert room <= context.model.graph.outputs[0].shape[0] <= 2 * room


@pytest.mark.parametrize("pad_to", [None, 2])
def test_a_loop_that_fills_a_list_while_rows_are_left_gets_a_limit(pad_to):
    """No output would tell of an overflow, so `pad_to` must not lower it."""
    body = (
        "b(int64 i, bool going, float[?,4] old, seq(float[4]) got) => (bool go, new, more) {"
        "r = Gather(old, i0) more = SequenceInsert(got, r) new = Slice(old, v2, far) "
        "z = Shape<end=1>(new) n = Squeeze(z) go = Greater(n, i0)}"
    )
    text = f"{SOME} e = SequenceEmpty() left, all = Loop(, some, a, e) <body={body}> "
    text += "y = SequenceLength(all)"
    context = assert_same(
        IterationLimit(), after_a_mask(text), *selections(), ranges=ROWS, pad_to=pad_to
    )
    [limit] = [n.inputs[0].const_value.numpy() for n in context.model.graph if n.op_type == "Loop"]
    assert 4 <= limit <= 7


@pytest.mark.parametrize("operands", ["n,", ", some", "n, some"])
def test_a_loop_whose_turns_the_data_gives_tells_when_it_passes_pad_to(operands):
    body = (
        "b(int64 i, bool going, seq(int64) got) => (bool go, more) {"
        "more = SequenceInsert(got, i) j = Add(i, i1) go = Less(j, n)}"
    )
    text = "n = ReduceMax<keepdims=0>(x) some = Greater(n, i0) e = SequenceEmpty<dtype=7>() "
    text += f"all = Loop({operands}, e) <body={body}> y = SequenceLength(all)"
    numbers = {"i0": np.int64(0), "i1": np.int64(1)}
    model = parse(f"g (int64[2] x) => (int64 y) {{{text}}}", **numbers)
    assert repaired(AssumedIterationLimit(), model).declined[0].setting == "pad_to"
    limited = repaired(AssumedIterationLimit(), model, pad_to=3).model
    results = [tuple(run(limited, {"x": np.int64([-9, n])})) for n in (-1, 0, 1, 3, 4, 50)]
    assert results == [(0, False), (0, False), (1, False), (3, False), (3, True), (3, True)]

    text += " k = Greater(x, i0) z = Compress(x, k)"
    model = parse(f"g (int64[2] x) => (int64 y, int64[?] z) {{{text}}}", **numbers)
    limited = repaired([PaddedOutputs(), AssumedIterationLimit()], model, pad_to=3).model
    count_and_flag = [tuple(run(limited, {"x": np.int64([-9, n])})[2:]) for n in (3, 4)]
    assert count_and_flag == [(1, False), (3, True)]


@pytest.mark.usefixtures("tensorrt")
def test_a_while_loop_in_a_branch_builds_once_both_sides_run():
    side = "start = Abs(x) " + loop("w", "i5, yes, start", DOUBLING) + "t = Neg(w)"
    text = "m = ReduceSum<keepdims=0>(x) p = Greater(m, limit) " + branch(
        "y", "p", side, "e = Neg(x)"
    )
    model, x = graph("float[2,4] x", text, **WEIGHTS), WEIGHTS["table"]
    assert "mScopedOp2Scopes" in refusal(context_of(model)).reason
    assert_builds(assert_same(LoopInBranch(), model, {"x": x * 2}, {"x": x}, {"x": x * np.nan}))
