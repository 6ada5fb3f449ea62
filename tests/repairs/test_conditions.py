"""The faults that a graph shows are those that the builder refuses, and they choose the repairs."""

import re
from dataclasses import dataclass

import numpy as np
import pytest

from modelkiln.contracts.complaint import Complaint
from modelkiln.graph.normal_form import prepare
from modelkiln.repairs.conditions import CERTAIN, Kind, faults
from modelkiln.repairs.ranking import ranked
from modelkiln.repairs.structure.carried_counter import CarriedCounter
from modelkiln.targets import repair_trials
from modelkiln.targets.base import BuildOrder, TargetRefusal
from modelkiln.targets.tensorrt.limits import EVERY, limit_of
from modelkiln.targets.tensorrt.target import TensorRtTarget
from tests.padding import WEIGHTS as NUMBERS
from tests.repairing import assert_same, context_of, parse, refusal

WEIGHTS = NUMBERS | {
    "many": [4000],
    "nine": [1] * 8 + [-1],
    "row": np.zeros(3, np.float32),
    "marks": np.float32([0, 1]),
    "kernel": np.ones((3, 2, 2, 2), np.float32),
}
X, FIXED, VECTOR = "float[n,3] x", "float[5,3] x", "float[?] y"
ROWS, ON = "v = Shape<end=1>(x) n = Squeeze(v, v0) ", "go = Identity(going) "
IS_ONE, IS_LONG = ROWS + "c = Equal(n, i1) ", ROWS + "c = Greater(n, i2) "
IS_BRIGHT = "m = ReduceSum<keepdims=0>(x) c = Greater(m, one) "
COUNT = "g = Greater(x, zero) h = Cast<to=7>(g) top = ReduceMax(h) s = Reshape(top, v1) "
CUT, FLAT = "y = Slice(x, v0, s, v0)", "y = Reshape(a, m1)"


def branch(result, then, otherwise, kind="float[]"):
    """On `c`. The sides make `t` and `e`."""
    sides = f"p() => ({kind} t) {{{then}}}, else_branch=q() => ({kind} e) {{{otherwise}}}"
    return f"{result} = If(c) <then_branch={sides}> "


def loop(results, operands, body, kind="float[?,?]", stacks=""):
    """The body takes `i` and `old`, and makes `go` and `new`."""
    signature = f"(int64 i, bool going, {kind} old) => (bool go, {kind} new{stacks})"
    return f"{results} = Loop({operands}) <body=b{signature} {{{body}}}> "


@dataclass(frozen=True)
class Case:
    kinds: str
    inputs: str
    body: str
    output: str = "float[?,?] y"
    sizes: tuple = (1, 4, 9)
    repairs: str = ""
    """What makes it build on TensorRT-RTX, under `repairs: all`."""

    def model(self):
        words = set(re.findall(r"\w+", self.body))
        weights = {name: array for name, array in WEIGHTS.items() if name in words}
        return parse(f"g ({self.inputs}) => ({self.output}) {{{self.body}}}", **weights)

    def context(self, **spec):
        prepare(model := self.model())
        return context_of(model, {"n": self.sizes, "k": (1, 3)}, **spec)


UNTIL_BRIGHT = "new = Add(old, one) low = ReduceMin<keepdims=0>(new) go = Less(low, one) "
RISING = "f = Cast<to=1>(i) " + UNTIL_BRIGHT.replace("one) low", "f) low")
COUNTING = loop("s", "n, yes, v0", ON + "new = Add(old, v1)", "int64[1]")
CHOICE = branch("s", "t = Identity(v1)", "e = Identity(v2)", "int64[1]")
RANKS = branch("a", "t = Reshape(x, m1)", "e = Neg(x)") + FLAT
DOUBLED = branch("y", "t = Concat<axis=0>(x, x)", "e = Neg(x)")
STACKING = loop("last, y", "i5, yes, x", UNTIL_BRIGHT + "r = Abs(old)", "float[3]", ", float[3] r")
SUMMING = ROWS + loop("y", "n, yes, row", ON + "r = Gather(x, i) new = Add(old, r)", "float[3]")
IMAGE, IMAGES = "float[1,3,4,4] x", "float[?,?,?,?] y"
REFUSED = {
    "a list": Case(
        "LIST", X, "p = SplitToSequence(x, i4) y = SequenceAt(p, i0)", repairs="list-as-slots"
    ),
    "nine axes": Case(
        "TOO_MANY_AXES", X, "a = Reshape(x, nine) " + FLAT, VECTOR, repairs="high-rank"
    ),
    "filters of a dynamic number": Case(
        "DYNAMIC_FILTER",
        IMAGE + ", float[n,3,1,1] w",
        "y = Conv(x, w)",
        IMAGES,
        repairs="free-convolution",
    ),
    "a stride and a dilation": Case(
        "STRIDED_DILATED_DECONVOLUTION",
        IMAGE,
        "y = ConvTranspose<strides=[2,2], dilations=[2,2]>(x, kernel)",
        IMAGES,
        repairs="deconvolution",
    ),
    "a long top-k": Case("LONG_TOP_K", "float[2,5000] x", "y, j = TopK(x, many)"),
    "a crowded scatter": Case(
        "CROWDED_SCATTER",
        "float[3] x, int64[5] j, float[5] u",
        "y = ScatterElements(x, j, u)",
        VECTOR,
    ),
    "classes that an input gives": Case(
        "DYNAMIC_DEPTH", "int64[3] x, int64 k", "y = OneHot(x, k, marks)", repairs="padded-output"
    ),
    "a squeeze of what can be 1": Case(
        "SQUEEZE_RANKS", X, "a = Squeeze(x) " + FLAT, VECTOR, repairs="free-squeeze branch-ranks"
    ),
    "sides of two ranks": Case("BRANCH_RANKS", X, IS_LONG + RANKS, VECTOR, repairs="branch-ranks"),
    "a side that reshapes one size": Case(
        "UNFIT_SIDE",
        X,
        IS_ONE + branch("y", "t = Reshape(x, v3)", "e = ReduceMax<keepdims=0>(x, v0)"),
        VECTOR,
        repairs="branch-guard",
    ),
    "a side that takes more than there is": Case(
        "UNFIT_SIDE",
        X,
        IS_LONG + branch("y", "a, j = TopK<axis=0>(x, v3) t = ReduceSum(a)", "e = ReduceSum(x)"),
        repairs="branch-guard",
    ),
    "a while loop in a branch": Case(
        "LOOP_IN_BRANCH",
        FIXED,
        IS_BRIGHT
        + branch(
            "y", "a = Abs(x) " + loop("u", "i3, yes, a", UNTIL_BRIGHT) + "t = Neg(u)", "e = Abs(x)"
        ),
        repairs="loop-in-branch",
    ),
    "a loop over no rows": Case("EMPTY_GATHER", X, SUMMING, VECTOR, (0, 4, 9), "empty-gather"),
    "a counter with no limit": Case(
        "UNLIMITED_COUNTER", FIXED, loop("y", ", yes, x", RISING), repairs="carried-counter"
    ),
    "a tensor that grows": Case(
        "CHANGING_CARRY",
        X,
        ROWS + loop("y", "n, yes, x", ON + "new = Concat<axis=0>(old, x)"),
        repairs="hidden-count",
    ),
    "a slice up to the counter": Case(
        "SIZE_PER_ITERATION",
        X,
        ROWS
        + loop(
            "y",
            "n, yes, x",
            ON + "u = Reshape(i, v1) a = Slice(x, v0, u, v0) r = ReduceSum(a) new = Add(old, r)",
        ),
        repairs="hidden-count",
    ),
    "a size from floats": Case(
        "SIZE_FROM_FLOAT_INPUT", FIXED, COUNT + CUT, repairs="padded-output"
    ),
    "a size from a branch": Case(
        "SIZE_FROM_BRANCH", X, IS_LONG + CHOICE + CUT, repairs="branch-shapes"
    ),
    "a size from a loop in a branch": Case(
        "SIZE_FROM_LOOP NESTED_DATA_SIZE",
        X,
        IS_LONG + branch("y", COUNTING + "t = Slice(x, v0, s, v0)", "e = Neg(x)"),
    ),
    "nonzero": Case("NONZERO", X, "j = NonZero(x) y = Cast<to=1>(j)", repairs="padded-output"),
    "suppression": Case(
        "SUPPRESSION",
        "float[1,6,4] x, float[1,1,6] s",
        "y = NonMaxSuppression(x, s, v5, one, zero)",
        "int64[?,3] y",
        repairs="padded-output",
    ),
    "unique": Case("UNIQUE", X, "y = Unique(x)", VECTOR, repairs="padded-output"),
}
BUILT = {
    "a size that an integer gives": Case("", X + ", int64[1] k", "s = Abs(k) " + CUT),
    "a side that fixed sizes choose": Case("", FIXED, IS_LONG + RANKS, VECTOR),
    "a loop over some rows": Case("", X, SUMMING, VECTOR),
    "a squeeze of fixed sizes": Case("", FIXED, "a = Squeeze(x) " + FLAT, VECTOR),
    "turns that the data gives": Case(
        "",
        FIXED,
        "m = ReduceSum<keepdims=0>(x) k = Cast<to=7>(m) "
        + loop("y", "k, yes, x", ON + "new = Neg(old)"),
    ),
    "a stack that is cut to its turns": Case(
        "SIZE_FROM_LOOP",
        "float[3] x",
        loop(
            "s, rows",
            "i5, yes, v0",
            "new = Add(old, v1) r = Abs(x) z = Cast<to=1>(i) low = ReduceMin<keepdims=0>(x) "
            "go = Less(z, low)",
            "int64[1]",
            ", float[3] r",
        )
        + "y = Slice(rows, v0, s, v0)",
    ),
    "a squeeze of what is never 1": Case(
        "DYNAMIC_SQUEEZE", X, "a = Squeeze(x) " + FLAT, VECTOR, (2, 4, 9)
    ),
    "sides of two shapes": Case("BRANCH_SHAPES", X, IS_LONG + DOUBLED),
    "a side that squeezes one size": Case(
        "UNCHECKED_SIDE",
        X,
        IS_ONE + branch("y", "t = Squeeze(x, v0)", "e = ReduceMax<keepdims=0>(x, v0)"),
        VECTOR,
    ),
    "a size from the data": Case("SIZE_FROM_DATA", X, COUNT + CUT),
    "a size from a loop": Case("SIZE_FROM_LOOP", X, ROWS + COUNTING + CUT),
}
# The builder takes this one, and gives it five rows whenever it ends.
CASES = REFUSED | BUILT | {"a stack": Case("UNFINISHED_STACK", "float[3] x", STACKING)}


@pytest.mark.parametrize("name", CASES)
def test_the_graph_shows_its_faults_and_no_others(name):
    found = {fault.kind.name for fault in faults(CASES[name].context())}
    assert found == set(CASES[name].kinds.split())


def test_each_kind_has_a_case_and_a_limit_that_claims_no_more_than_the_kind_does():
    assert {kind for case in CASES.values() for kind in case.kinds.split()} == {*Kind.__members__}
    for kind in Kind:
        limit = limit_of(kind)
        assert "{" not in limit.cause.format(tensorrt="TensorRT", op="Op")
        assert limit.of != EVERY or kind in CERTAIN


@pytest.mark.long
@pytest.mark.parametrize("name", REFUSED | BUILT)
def test_tensorrt_rtx_agrees(name):
    pytest.importorskip("tensorrt_rtx")
    assert (refusal(CASES[name].context()) is not None) == (name in REFUSED)


class Scrambled(TensorRtTarget):
    """Refuses what the installed TensorRT refuses, in other words and at no node."""

    def complaints(self, onnx):
        return [Complaint("parse", c.reason[::-1]) for c in super().complaints(onnx)]

    def build(self, order):
        try:
            return super().build(order)
        except TargetRefusal as refused:
            complaints = [Complaint(c.phase, c.reason[::-1]) for c in refused.complaints]
            raise TargetRefusal(refused, complaints) from None


def repairs_for(target, context, folder):
    order = BuildOrder(folder, context.shapes, [], (), True, folder, lambda *_: None)
    rules = repair_trials.rules_for(context.spec)
    repairer, is_built = repair_trials.until_built(context, rules, target, order)
    assert is_built
    return " ".join(step.rule.code for step in repairer.steps)


@pytest.mark.parametrize("name", [name for name, case in REFUSED.items() if case.repairs])
def test_the_same_repairs_are_made_whatever_the_builder_says(name, tmp_path):
    pytest.importorskip("tensorrt_rtx")
    case = REFUSED[name]
    level = "all" if "padded" in case.repairs else "safe"
    assert repairs_for(Scrambled(), case.context(repairs=level), tmp_path) == case.repairs


def test_a_carried_counter_counts_as_the_loop_does():
    feeds = [{"x": np.full((5, 3), start, np.float32)} for start in (-20, 0, 7)]
    assert_same(CarriedCounter(), REFUSED["a counter with no limit"].model(), *feeds)


def codes_for(context, *complaints):
    return [r.code for r in ranked(repair_trials.rules_for(context.spec), context, complaints)]


def test_a_named_node_comes_before_a_fault_that_the_builder_may_take():
    body = "j = NonZero(x) f = Cast<to=1>(j) r = ReduceSum(f) [volume] d = Det(x) y = Add(r, d)"
    context = Case("", "float[3,3] x", body).context()
    assert codes_for(context, Complaint("parse", "", node="volume"))[0] == "determinant"
    assert codes_for(context, Complaint("build", ""))[0] == "hidden-count"


def test_a_loose_rule_is_the_last_resort_unless_the_named_node_is_out_of_its_reach():
    body = IS_LONG + branch("a", "[inner] t = Abs(x)", "e = Neg(x)") + "[outer] y = Relu(a)"
    context = Case("", X, body).context()
    for node in (None, "inner"):
        assert codes_for(context, Complaint("parse", "", node=node))[-1] == "branch-shapes"
    assert "branch-shapes" not in codes_for(context, Complaint("parse", "", node="outer"))
