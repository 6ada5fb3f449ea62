"""QNN on values that noise lacks, and what is paid for them. tests/long has every case."""

import numpy as np
import pytest
import torch

from modelkiln.repairs.application import applied
from modelkiln.targets import width
from modelkiln.targets.dlc.repairs import WRONG_ON_SOME_VALUES
from modelkiln.targets.dlc.repairs.windows import PaddedPooling
from modelkiln.targets.dlc.target import DlcTarget
from tests import lowered
from tests.lowered_cases import CASES, IMAGE, LINE, ROWS, case, floats

MENDED_BY = {
    "zero-division": ("Reciprocal", "finite"),
    "kept-nan": ("Log", "finite"),
    "infinite-pooling": ("max pooling", "masked"),
    "infinite-resize": ("linear resize", "infinite"),
    "infinite-deconvolution": ("deconvolution", "infinite"),
    "softplus-tail": ("Softplus", "finite"),
    "long-sum": ("long sums", "finite"),
    "integer-sum": ("sums of 32 bits", "finite"),
    "stable-sort": ("sort", "finite"),
    "integer-position": ("positions of 32 bits", "finite"),
    "nearest-int32": ("open clamp", "finite"),
    "large-constant": ("clamp of 32 bits", "finite"),
    "float-remainder": ("remainder by a constant", "finite"),
    "average-of-padded": ("average of a padded image", "finite"),
    "flat-elementwise": ("five axes", "finite"),
    "one-batch-axis": ("broadcast product", "finite"),
}
QUICK = ("zero-division", "kept-nan", "nearest-int32", "large-constant", "one-batch-axis")
CELLS = {"name": "cells", "shape": [4, 3], "dtype": "int64", "low": 0}


class Keys(torch.nn.Module):
    def forward(self, cells):
        rows = cells[:, 0] % 1000 + cells[:, 1]
        return rows * 2_000_000 + cells[:, 2]


@pytest.mark.usefixtures("qnn")
@pytest.mark.parametrize(
    "code", [pytest.param(c, marks=[pytest.mark.long] * (c not in QUICK)) for c in MENDED_BY]
)
def test_a_rule_gives_qnn_the_right_values(code, tmp_path):
    name, odd = MENDED_BY[code]
    repairer, _ = lowered.assert_target_equal(DlcTarget(), CASES[name], odd, tmp_path)
    assert code in {step.rule.code for step in repairer.steps}


@pytest.mark.parametrize(
    "harmless",
    [
        case(LINE, "a = Abs(x) b = Add(a, half) y = Div(x, b) y1 = Log(b) y2 = Relu(y)"),
        case(LINE, "y = Reciprocal(x) y1 = Softplus(x)", ranges={"x": (1, 9)}),
        case(LINE, "s = Softplus(x) t = Tanh(s) y = Mul(x, t)"),
        case(IMAGE, 'p = MaxPool<kernel_shape=[2,2]>(x) y = Resize<mode="linear">(p, , , to) '
            "y1 = ConvTranspose(x, w)", to=[2, 2, 9, 9], w=floats(2, 2, 2, 2)),
        case(ROWS, "y, y1 = TopK(x, v3) y2 = ReduceMean(x)"),
        case("int64[99] i", "y = ReduceSum(i) y1 = ArgMax(i)", ranges={"i": (0, 30000)}),
    ],
)  # fmt: skip
def test_a_step_that_no_such_value_reaches_gains_nothing(harmless):
    context = harmless.context("finite")
    pairs = ((rule, node) for rule in WRONG_ON_SOME_VALUES for node in context.model.graph)
    assert [rule.code for rule, node in pairs if rule.matches(node, context)] == []


def test_the_lowest_number_that_pads_a_pooling_is_not_taken_to_reach_what_follows():
    body = "p = MaxPool<kernel_shape=[3,3], pads=[1,1,1,1]>(x) y = Add(p, p)"
    context = applied(PaddedPooling(), case(IMAGE, body).context("finite"))
    assert context.changes
    assert context.bounds.of(context.model.graph.outputs[0]).is_finite


@pytest.mark.parametrize(
    ("inputs", "body", "steps"),
    [
        ("int64[4] i", "a = Mul(i, i) b = Mod(a, i7) y = Mul(b, i7)", ["Mul"]),
        ("int64[4] i", "a = Mod(i, i7) y = Mul(a, large)", []),
        ("int32[4] i", "y = Mul(i, i)", ["Mul"]),
        ("int64[4] i", "y = Min(i, far) y1 = Slice(i, v1, far)", []),
        ("float[4] x", "a = Mul(x, giga) y = Cast<to=7>(a)", ["Cast"]),
        ("float[4] x", "a = MatMul(x, w) b = MatMul(a, w) y = Cast<to=7>(b)", []),
    ],
)
def test_only_an_integer_that_is_known_to_pass_32_bits_is_too_wide(inputs, body, steps):
    weights = {"large": 2**28, "far": [2**63 - 1], "giga": np.float32(1e9), "w": floats(4, 4) * 999}
    context = case(inputs, body, ranges={"i": (0, 10**5)}, **weights).context("finite")
    assert [node.op_type for node in width.too_wide(context)] == steps


@pytest.mark.usefixtures("qnn")
def test_integers_past_32_bits_are_refused_with_the_line(convert):
    failure = convert(Keys(), CELLS | {"high": 999}, target="dlc").report.failure
    assert (failure.code, "may be 3,996,000,000" in failure.cause) == ("dlc-unsupported", True)
    assert "rows * 2_000_000" in failure.location.source
    assert any("`low` and `high`" in hint for hint in failure.hints)


@pytest.mark.usefixtures("qnn")
def test_a_repair_does_not_make_integers_that_fit_seem_too_wide(tmp_path):
    fitting = case("int64[4] i", "a = Mod(i, i7) y = Mul(a, n)", ranges={"i": (0, 10**6)}, n=2**28)
    lowered.assert_target_equal(DlcTarget(), fitting, "finite", tmp_path)
