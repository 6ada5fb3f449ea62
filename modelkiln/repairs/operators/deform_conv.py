"""DeformConv = a GridSample of each displaced tap, times the filters as a matrix product.

It declines anything but images, and past the memory limit, since it holds every tap.
"""

from __future__ import annotations

from modelkiln.repairs.lifted import Call, LiftedRule
from modelkiln.repairs.rule import RepairDeclined
from modelkiln.tensors import windows
from modelkiln.tensors.operators import sliding_windows
from modelkiln.tensors.operators.vision import deformed
from modelkiln.tensors.tensor import Tensor


class DeformConv(LiftedRule):
    code = "deform-conv"
    summary = "A deformable convolution became grid sampling and a matrix product."
    order = 1190
    exact = False
    operators = ("DeformConv",)

    def compute(self, call: Call) -> Tensor:
        x, weight = call[0], call[1]
        if x.rank != 4:
            raise RepairDeclined(
                f"It has {x.rank - 2} spatial axes, and only a 2-D one can be rewritten."
            )
        slides = windows.slides(call.node, weight.shape[2:], x.shape[2:])
        groups = call.attribute("group", 1), call.attribute("offset_group", 1)
        result = deformed(x, weight, call[2], call.optional(4), slides, *groups)
        return sliding_windows.biased(result, call.optional(3))
