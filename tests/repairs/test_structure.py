"""Sequences, branches and loops: each graph agrees at every size of its range, and builds."""

import numpy as np
import pytest

from modelkiln.repairs.structure.branch_ranks import BranchRanks
from modelkiln.repairs.structure.branch_shapes import BranchShapes
from modelkiln.repairs.structure.even_sequence import EvenSequence
from modelkiln.repairs.structure.size_select import SizeSelect
from modelkiln.repairs.structure.unrolled_loop import UnrolledLoop, UnrolledSequenceLoop
from tests.repairing import assert_builds, assert_same, parse, repaired, run, through_the_loop

NUMBERS = {f"i{n}": np.int64(n) for n in range(5)} | {f"v{n}": [n] for n in range(5)}
NUMBERS |= {"last": np.int64(-1), "yes": np.True_, "zero": np.float32(0), "flat": [-1]}
ROWS = "v = Shape<end=1>(x) n = Squeeze(v, v0)"


def graph(body, rank=2):
    shape = ",".join("?" * rank)
    return parse(f"g (float[rows,3] x) => (float[{shape}] y) {{ {ROWS} {body} }}", **NUMBERS)


def loop(results, inputs, carried, returned, body):
    head = f"body = b (int64 i, bool going, {carried}) => (bool on, {returned})"
    return f"{results} = Loop({inputs}) <{head} {{ {body} }}>"


def branch(result, condition, then, otherwise, kind="float[]"):
    """Each side ends in an operator that gives its result."""
    sides = [
        f"{name}_branch = {name} () => ({kind} {result}_{name}) "
        f"{{ {steps} {result}_{name} = {last} }}"
        for name, text in (("then", then), ("else", otherwise))
        for steps, _, last in [text.rpartition(";")]
    ]
    return f"{result} = If({condition}) <{', '.join(sides)}>"


def feeds(least, most=9):
    """At every size, with ties, negative and non-finite values."""
    rng = np.random.default_rng(0)
    values = np.array([-2, -1, -1, 0, 0.5, 1, 1, 3], np.float32)
    drawn = [rng.choice(values, (rows, 3)) for rows in range(least, most + 1) for _ in range(2)]
    drawn[-1][-1] = np.inf, np.nan, -np.inf
    return [{"x": x} for x in drawn]


LIST = "seq(float[])"
EMPTY, GO = "e = SequenceEmpty<dtype=1>()", "on = Identity(yes)"
ROW, LISTS = "row = Gather(x, i)", (f"{LIST} s", f"{LIST} t")
IS_LONG = "c = Greater(n, i3)"
GRAPHS = {
    "one item a turn": (
        f"{EMPTY} {loop('l', 'n, yes, e', *LISTS, f'{GO} {ROW} t = SequenceInsert(s, row)')} "
        "y = ConcatFromSequence<axis=1, new_axis=1>(l)",
        "list-as-tensor",
    ),
    "a first item, and maybe no turn": (
        "first = Gather(x, i0) e = SequenceConstruct(first) m = Sub(n, i1) "
        + loop("l", "m, yes, e", *LISTS, f"{GO} {ROW} t = SequenceInsert(s, row)")
        + " y = ConcatFromSequence<axis=0, new_axis=1>(l)",
        "list-as-tensor",
    ),
    "a list that the loop reads": (
        "e = SequenceConstruct(x) "
        + loop(
            "l",
            "n, yes, e",
            *LISTS,
            f"{GO} {ROW} a = SequenceAt(s, last) z = Add(a, row) u = SequenceInsert(s, z) "
            "t = SequenceInsert(u, a)",
        )
        + " y = ConcatFromSequence<axis=-1>(l)",
        "list-as-tensor",
    ),
    "items put first": (
        "first = Gather(x, i0) e = SequenceConstruct(first) "
        + loop("l", "n, yes, e", *LISTS, f"{GO} {ROW} t = SequenceInsert(s, row, i0)")
        + " y = ConcatFromSequence<axis=0, new_axis=1>(l)",
        "list-as-tensor",
    ),
    "a queue": (
        "e = SplitToSequence<keepdims=0>(x) "
        + loop(
            "l",
            "i2, yes, e",
            *LISTS,
            f"{GO} a = SequenceAt(s, i0) z = Neg(a) u = SequenceErase(s, i0) "
            "w = SequenceInsert(u, z) t = SequenceInsert(w, a, i0)",
        )
        + " y = ConcatFromSequence<axis=0, new_axis=1>(l)",
        "list-as-tensor",
    ),
    "an unbound tensor": (
        "l = SplitToSequence<keepdims=0>(x) k = SequenceLength(l) f = Cast<to=1>(k) "
        "w = Gather(x, i0) p = SequenceInsert(l, w) q = SequenceErase(p) "
        "a = SequenceAt(q, last) y = Mul(a, f)",
        "list-as-tensor",
    ),
    "pieces of a fixed size": (
        f"p = SplitToSequence(x, i3) k = SequenceLength(p) {EMPTY} "
        + loop(
            "l",
            "k, yes, e",
            *LISTS,
            f"{GO} a = SequenceAt(p, i) z = Softmax<axis=0>(a) t = SequenceInsert(s, z)",
        )
        + " y = ConcatFromSequence<axis=0>(l)",
        "list-as-slots",
    ),
    "the last piece": ("p = SplitToSequence(x, i4) y = SequenceAt(p, last)", "list-as-slots"),
    "an item that only some sizes add": (
        f"h = Slice(x, v0, v2, v0) e = SequenceConstruct(x) {IS_LONG} "
        + branch("l", "c", "SequenceInsert(e, h)", "Identity(e)", LIST)
        + " m = SequenceInsert(l, h) y = ConcatFromSequence<axis=0>(m)",
        "list-as-slots",
    ),
    "a side that fits only its own sizes": (
        f"c = Equal(n, i1) {branch('y', 'c', 'Reshape(x, v3)', 'ReduceMax<keepdims=0>(x, v0)')}",
        "branch-guard",
    ),
    "sides of different ranks": (
        f"c = Equal(n, i1) {branch('r', 'c', 'Squeeze(x, v0)', 'Identity(x)')} "
        "a = Relu(r) y = Reshape(a, flat)",
        "branch-ranks",
    ),
    "a squeeze of every axis": ("r = Squeeze(x) a = Neg(r) y = Reshape(a, flat)", "free-squeeze"),
    "a size chosen by a select": (
        f"short = Less(v, v3) k = Where(short, v, v2) {IS_LONG} "
        + branch("y", "c", "Identity(x)", "Slice(x, v0, k, v0)"),
        "size-select",
    ),
}
RANKS = {"an unbound tensor": 1, "a side that fits only its own sizes": 1}
RANKS |= {"sides of different ranks": 1, "a squeeze of every axis": 1}


@pytest.mark.parametrize("name", GRAPHS)
def test_it_builds_and_agrees_at_every_size(name, tensorrt, tmp_path):
    body, code = GRAPHS[name]
    codes, _ = through_the_loop(graph(body, RANKS.get(name, 2)), *feeds(1), folder=tmp_path)
    assert code in codes


def test_a_gather_in_a_loop_of_no_turns(tensorrt, tmp_path):
    body = f"{GO} {ROW} b2 = Add(a, row)"
    start = "start = ConstantOfShape(v3)"
    model = graph(f"{start} {loop('y', 'n, yes, start', 'float[3] a', 'float[3] b2', body)}", 1)
    codes, _ = through_the_loop(model, *feeds(0), ranges={"rows": (0, 4, 9)}, folder=tmp_path)
    assert codes == ["empty-gather"]


def test_items_that_the_data_chooses_are_counted():
    keep = branch("t", "c", "SequenceInsert(s, row)", "Identity(s)", LIST)
    body = f"{GO} {ROW} top = Gather(row, i0) c = Greater(top, zero) {keep}"
    model = graph(
        f"first = Gather(x, i0) e = SequenceConstruct(first) {loop('l', 'n, yes, e', *LISTS, body)}"
        " y = ConcatFromSequence<axis=0, new_axis=1>(l)"
    )
    context = assert_same(EvenSequence(), model, *feeds(1))
    assert not any("Sequence" in node.op_type for node in context.model.graph.all_nodes())


HALVING = loop(
    "y",
    ", c, x",
    "float[?,3] a",
    "float[?,3] half",
    "end = Shape<end=1>(a) half = Slice(a, v0, end, v0, v2) left = Size(half) on = STOP",
)


def halving(stop):
    return graph(f"c = Greater(n, i1) {HALVING.replace('STOP', stop)}".replace("(, c", '("", c'))


def test_a_loop_that_shrinks_its_tensor_is_unrolled(tensorrt):
    rules = [UnrolledLoop(), BranchShapes()]
    assert_builds(assert_same(rules, halving("Greater(left, i4)"), *feeds(1)))


def test_a_loop_whose_most_turns_may_be_inside_the_range_is_declined():
    context = repaired(UnrolledLoop(), halving("Equal(left, i3)"))
    assert (context.changes, "no bound" in context.declined[0].reason) == ([], True)


def prefixes():
    body = f"{GO} k = Reshape(i, v1) a = Slice(x, v0, k, v0) t = SequenceInsert(s, a)"
    return graph(
        f"{EMPTY} {loop('l', 'n, yes, e', *LISTS, body)} y = ConcatFromSequence<axis=0>(l)"
    )


def test_a_huge_unrolling_declines_with_its_figure():
    [why] = repaired(UnrolledSequenceLoop(), prefixes(), {"rows": (1, 4, 5000)}).declined
    assert (why.setting, "170,000 nodes" in why.reason) == ("max_repair_nodes", True)


def test_more_turns_than_were_unrolled_fail_loudly():
    context = assert_same(UnrolledSequenceLoop(), prefixes(), *feeds(1))
    with pytest.raises(Exception, match="Reshape"):
        run(context.model, feeds(10, 10)[0])


def test_ranks_that_differ_at_an_output_are_declined():
    model = graph(f"c = Equal(n, i1) {branch('r', 'c', 'Squeeze(x, v0)', 'Neg(x)')} y = Abs(r)")
    model.graph.outputs[0].shape = None
    context = repaired(BranchRanks(), model)
    assert (context.changes, "output" in context.declined[0].reason) == ([], True)


@pytest.mark.parametrize(("size", "is_decided"), [("i0", True), ("i2", False)])
def test_a_side_is_left_out_only_if_no_size_takes_it(size, is_decided):
    model = graph(f"c = Equal(n, {size}) {branch('y', 'c', 'Neg(x)', 'Abs(x)')}")
    context = repaired(BranchRanks(), model, {"rows": (1, 400, 900)})
    assert all(node.op_type != "If" for node in context.model.graph) == is_decided


def test_a_select_of_data_is_left_alone():
    pick = branch("y", "c", "Identity(x)", "k = Greater(x, zero); Where(k, x, zero)")
    assert repaired(SizeSelect(), graph(f"{IS_LONG} {pick}")).changes == []
