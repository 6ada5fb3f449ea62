"""Det = the product of the pivots of an elimination with partial pivoting, signed by its swaps.

ONNX has no operator for a solve or an inverse; the lifter writes those with the same elimination.
It declines only past the memory limit.
"""

from __future__ import annotations

from modelkiln.repairs.lifted import Call, LiftedRule
from modelkiln.tensors.operators.solvers import determinant
from modelkiln.tensors.tensor import Tensor


class Determinant(LiftedRule):
    code = "determinant"
    summary = "A determinant became a Gaussian elimination, with one step for each row."
    order = 1110
    exact = False
    operators = ("Det",)

    def compute(self, call: Call) -> Tensor:
        return determinant(call[0])
