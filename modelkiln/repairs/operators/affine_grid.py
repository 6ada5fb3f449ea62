"""AffineGrid(theta) = the grid's own coordinates, with a 1 appended, times theta's transpose.

It declines only past the memory limit.
"""

from __future__ import annotations

from modelkiln.repairs.lifted import Call, LiftedRule
from modelkiln.tensors.operators.resizing import affine_grid
from modelkiln.tensors.tensor import Tensor


class AffineGrid(LiftedRule):
    code = "affine-grid"
    summary = "An affine grid became a matrix product."
    order = 1120
    exact = False
    operators = ("AffineGrid",)

    def compute(self, call: Call) -> Tensor:
        return affine_grid(call[0], call.sizes(1), call.attribute("align_corners", 0))
