"""Operators that the parser writes out in a way that fails on some values, written out rightly.

TensorRT-RTX's parser has the better formulas, but the sources of 8.5 to 10.2 do not, and no release
note says when that changed. So these rules serve every classic release.
They decline only axes that are computed at run time.
"""

from __future__ import annotations

import math
from functools import reduce

import onnx_ir as ir
import torch

from modelkiln.graph.call import NodeCall
from modelkiln.graph.typing_rules import HALVES
from modelkiln.repairs.lifted import Call, LiftedRule
from modelkiln.repairs.rule import Context, Emitter, RepairDeclined
from modelkiln.targets.tensorrt.repairs.miscomputed import Miscomputed
from modelkiln.tensors import arrays
from modelkiln.tensors.tensor import Tensor, emit, where

_STARTS_AT_ZERO = "modelkiln.starts_at_zero"


def _may_not_be_finite(node: ir.Node, context: Context) -> bool:
    x = NodeCall(node).input(0)
    dtype = context.sizes.dtype(x)
    return (dtype is None or dtype.is_floating_point()) and not context.bounds.of(x).is_finite


class ShiftedLogSumExp(Miscomputed, LiftedRule):
    """Known from the parser."""

    code = "shifted-log-sum-exp"
    summary = "A log-sum-exp now subtracts the maximum before it takes exponentials."
    order = 2090
    exact = False
    on_rtx = "right"
    fault = (
        "The parsers of some releases of TensorRT compute a log-sum-exp without subtracting the "
        "maximum, so it is infinite past 88, or past 11 in float16."
    )
    operators = ("ReduceLogSumExp",)

    def compute(self, call: Call) -> Tensor:
        x = call[0].floating()
        if (axes := call.reduced_axes(x.rank)) is None:
            raise RepairDeclined("Its axes are computed at run time.")
        if not axes:
            return call[0]
        most = arrays.reduce("ReduceMax", x, axes, True)
        shift = where(abs(most) < math.inf, most, 0.0)
        result = arrays.total((x - shift).apply("Exp"), axes, True).apply("Log") + shift
        kept = result if call.attribute("keepdims") else arrays.squeeze(result, axes)
        return kept.to(call[0].dtype)


class InfiniteTriangle(Miscomputed, LiftedRule):
    """Known from the parser."""

    code = "infinite-triangle"
    summary = (
        "The upper or lower triangle of a tensor that may hold infinities is now chosen by a mask."
    )
    order = 2100
    on_rtx = "right"
    fault = (
        "The parsers of some releases of TensorRT clear the rest of a triangle by multiplying it "
        "by 0, which makes an infinity a NaN."
    )
    operators = ("Trilu",)

    def is_refused(self, node: ir.Node, context: Context) -> bool:
        return _may_not_be_finite(node, context)

    def compute(self, call: Call) -> Tensor:
        x = call[0]
        rows, columns = (arrays.arange(size, torch.int64) for size in x.shape[-2:])
        diagonals = columns - arrays.unsqueeze(rows, 1)
        edge = arrays.reshape(call[1], []) if call.has(1) else 0
        return where(diagonals >= edge if call.attribute("upper") else diagonals <= edge, x, 0.0)


class InfiniteRunningSum(Miscomputed, LiftedRule):
    """Known from the parser."""

    code = "infinite-running-sum"
    summary = "A running sum of a tensor that may hold infinities now starts from an extra 0."
    order = 2110
    on_rtx = "right"
    fault = (
        "The parsers of some releases of TensorRT start a running sum at its first element times "
        "0, which makes an infinity a NaN."
    )
    operators = ("CumSum",)

    def is_refused(self, node: ir.Node, context: Context) -> bool:
        return _STARTS_AT_ZERO not in node.metadata_props and _may_not_be_finite(node, context)

    def compute(self, call: Call) -> Tensor:
        if not (axes := call.ints(1)):
            raise RepairDeclined("Its axis is computed at run time.")
        call.g.mark_all(_STARTS_AT_ZERO)
        x, axis = call[0], call[0].axis(axes[0])
        longer = arrays.pad(x, [(1, 0), *[(0, 0)] * (x.rank - axis - 1)])
        options = {name: call.attribute(name) for name in ("exclusive", "reverse")}
        sums = emit("CumSum", [longer, call[1]], x.dtype, longer.shape, **options)
        return arrays.narrow(sums, axis, 1, x.shape[axis])


class HalfMean(Miscomputed):
    """Known from the parser."""

    code = "half-mean"
    summary = "The mean of several tensors became their sum and a division."
    order = 2120
    exact = False
    on_rtx = "right"
    fault = (
        "The parsers of some releases of TensorRT scale the mean of several half-precision "
        "tensors by a wrong number."
    )
    operators = ("Mean",)

    def is_refused(self, node: ir.Node, context: Context) -> bool:
        is_lowered = context.spec.precision != "fp32"
        return is_lowered or context.sizes.dtype(node.outputs[0]) in HALVES

    def rewrite(self, node: ir.Node, g: Emitter) -> ir.Value:
        return g.Div(reduce(g.Add, filter(None, node.inputs)), len(node.inputs))
