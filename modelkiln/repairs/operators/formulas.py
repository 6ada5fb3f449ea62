"""An operator that came to ONNX late is the formula that the lifter has for torch's of that name.

It declines a running product whose axis is computed at run time.
"""

from __future__ import annotations

from modelkiln.repairs.lifted import Call, LiftedRule
from modelkiln.repairs.rule import RepairDeclined
from modelkiln.tensors import arrays
from modelkiln.tensors.operators import RULES
from modelkiln.tensors.tensor import Tensor


class Formula(LiftedRule):
    code = "formula"
    summary = "An operator that the target lacks was written out as its formula."
    order = 1280
    exact = False
    operators = ("Expm1", "Log1p", "CumProd")

    def compute(self, call: Call) -> Tensor:
        x, formula = call[0], RULES[call.op.lower()]
        if call.op != "CumProd":
            return formula(x)  # type: ignore[no-any-return]
        if not (axes := call.ints(1)):
            raise RepairDeclined("Its axis is computed at run time.")
        axis = x.axis(axes[0])

        def turned(tensor: Tensor) -> Tensor:
            return RULES["flip"](tensor, [axis]) if call.attribute("reverse") else tensor

        y = turned(x)
        if call.attribute("exclusive"):
            ones = arrays.full(x.resized(axis, 1), 1, x.dtype)
            y = arrays.narrow(arrays.cat([ones, y], axis), axis, 0, x.shape[axis])
        return turned(formula(y, axis, x.dtype))
