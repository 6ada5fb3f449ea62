"""Tells which steps XNNPACK would get wrong on values that can reach them.

They are left to ExecuTorch's own kernels.
"""

from __future__ import annotations

import math
from functools import cached_property

import numpy as np
import onnx_ir as ir

from modelkiln.graph.bounds import Bounds, hull
from modelkiln.graph.inference import small_constant

WITHHELD = "withheld"
"""In a traced node's custom metadata: that XNNPACK is not to be offered it."""

_LOSE_NAN = {"Exp", "Max", "Min", "Clip", "MaxPool", "NonMaxSuppression"}
_FULL_KERNELS = (9, 25)
_FAIL_WHEN_HUGE = {"Sqrt", "Log", "Sigmoid", "Swish", "ReduceL2", "LpNormalization"}
_HUGE = 1e19
_WIDEST_ANGLE = 1e7


class Withholding:
    def __init__(self, model: ir.Model, bounds: Bounds) -> None:
        self._model, self._bounds = model, bounds

    def applies_to(self, node: ir.Node) -> bool:
        op = node.op_type
        if op in _LOSE_NAN:
            return hull(*(self._bounds.of(value) for value in node.inputs if value)).nan
        if op == "AveragePool":
            x = self._bounds.of(node.inputs[0])
            return x.nan or (x.neg_inf and x.pos_inf)
        if op == "BatchNormalization":  # it becomes a convolution, with zeros between channels
            return not self._bounds.of(node.inputs[0]).is_finite
        if op == "Conv":
            return _has_spare_taps(node) and self._bounds.of(node.inputs[0]).may_be_infinite
        if op == "Neg":  # it gives 0 for 0, whose sign a division would keep
            divides = any(_is_divisor(*use) for use in node.outputs[0].uses())
            return divides and 0 in self._bounds.of(node.inputs[0])
        if op in ("Sin", "Cos"):
            return self._bounds.of(node.inputs[0]).magnitude > _WIDEST_ANGLE
        if op in _FAIL_WHEN_HUGE:
            x = self._bounds.of(node.inputs[0])
            return x.may_be_infinite or (x.magnitude > _HUGE and self._has_a_huge_constant)
        return False

    @cached_property
    def _has_a_huge_constant(self) -> bool:
        """Without one, such as a mask's, so wide a bound is only the slack of many layers."""
        arrays = map(small_constant, self._model.graph.initializers.values())
        sizes = (np.abs(array) for array in arrays if array is not None and array.dtype.kind == "f")
        return any(((size > np.float64(_HUGE)) & np.isfinite(size)).any() for size in sizes)


def _has_spare_taps(conv: ir.Node) -> bool:
    """Whether it is depthwise, with a kernel that XNNPACK fills out with weights of zero."""
    weight = conv.inputs[1]
    if weight is None or weight.const_value is None or conv.attributes.get_int("group", 1) == 1:
        return False
    _, channels, *kernel = weight.const_value.shape.numpy()
    return channels == 1 and math.prod(kernel) not in _FULL_KERNELS


def _is_divisor(user: ir.Node, index: int) -> bool:
    return (user.op_type, index) in (("Div", 1), ("Reciprocal", 0))
