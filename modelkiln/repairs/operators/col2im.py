"""Col2Im = for each pixel, the sum of the taps that land on it, gathered one axis at a time.

It declines only past the memory limit.
"""

from __future__ import annotations

from modelkiln.repairs.lifted import Call, LiftedRule
from modelkiln.tensors import windows
from modelkiln.tensors.operators.convolution import folded
from modelkiln.tensors.tensor import Tensor


class Col2Im(LiftedRule):
    code = "col2im"
    summary = "A fold of patches into an image became gathers and sums."
    order = 1100
    exact = False
    operators = ("Col2Im",)

    def compute(self, call: Call) -> Tensor:
        sizes = call.sizes(1)
        return folded(call[0], windows.slides(call.node, call.sizes(2), sizes), sizes)
