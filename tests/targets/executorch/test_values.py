"""ExecuTorch's runtime on values that noise lacks, and what is paid for them.

Lowering is slow, so each graph holds many steps. tests/long has one for each rule.
"""

import numpy as np
import pytest

from modelkiln.graph.bounds import Bounds
from modelkiln.targets.executorch.target import ExecuTorchTarget
from modelkiln.targets.executorch.translation.undelegated import Withholding
from modelkiln.targets.offsets import may_share_an_offset
from tests import lowered
from tests.lowered_cases import IMAGE, ROWS, case, floats

LOST_BY_XNNPACK = case(
    IMAGE,
    "y = Exp(x) y1 = Max(x, zero) y2 = Sqrt(x) y3 = AveragePool<kernel_shape=[2,2]>(x) "
    "y4 = BatchNormalization(x, w, w, w, w)",
    w=np.float32([1, 2]),
)
LOST_BY_THE_KERNELS = case(
    f"{IMAGE}, float[1,99999] z, int64[6,8] i",
    "y = LayerNormalization(x, w) y1 = InstanceNormalization(x, b, b) "
    "a = Abs(z) y2 = ReduceMean(a, v1) y3 = ReduceSum(i, v1)",
    ranges={"i": (-(2**58), 2**58)},
    w=floats(9),
    b=floats(2),
)


@pytest.mark.usefixtures("executorch")
@pytest.mark.parametrize(
    ("graph", "odd"), [(LOST_BY_XNNPACK, "nan"), (LOST_BY_THE_KERNELS, "finite")]
)
def test_the_runtime_gives_the_right_values(graph, odd, tmp_path):
    lowered.assert_target_equal(ExecuTorchTarget(), graph, odd, tmp_path)


def test_xnnpack_is_offered_the_steps_that_only_finite_values_reach():
    context = LOST_BY_XNNPACK.context("finite")
    withholding = Withholding(context.model, Bounds(context.model, context.shapes))
    assert not any(map(withholding.applies_to, context.model.graph))


@pytest.mark.parametrize(
    ("steps", "shares"),
    [
        ("h = Identity(x)", True),
        ("h = MatMul(x, m)", False),
        ("h = MatMul(x, even)", True),
        ("p = MatMul(x, m) h = Add(p, x)", True),
        ("p = MatMul(x, m) h = Add(p, w)", False),
        ("p = MatMul(x, m) h = Add(p, far)", True),
        ("n = LayerNormalization(x, w) p = MatMul(n, m) h = Add(p, n)", False),
        ("t = Transpose(x) p = MatMul(t, wide) h = Transpose(p)", True),
    ],
)
def test_a_layer_norm_is_centred_first_unless_weights_spread_its_input(steps, shares):
    weights = {"w": floats(16), "m": floats(16, 16), "wide": floats(6, 16), "far": floats(16) + 999}
    graph = case(ROWS, f"{steps} y = LayerNormalization(h, w)", even=weights["m"] + 9, **weights)
    assert may_share_an_offset(graph.context("finite").model.graph[-1]) == shares
