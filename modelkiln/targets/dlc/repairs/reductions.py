"""Reductions and normalisations, from sums, means and maxima."""

from __future__ import annotations

import onnx_ir as ir

from modelkiln.repairs.lifted import attribute, operand
from modelkiln.repairs.rule import Context, Emitter, RepairDeclined
from modelkiln.targets.dlc.probe import used
from modelkiln.targets.dlc.repairs.fixed import (
    FixedRule,
    given,
    is_float,
    reshaped,
    shape,
    size,
)
from modelkiln.targets.dlc.repairs.non_finite import KeptNan, ZeroDivision
from modelkiln.targets.dlc.repairs.sums import by_halves, reduced_axes, running_sum
from modelkiln.targets.offsets import may_share_an_offset

_HAS_NO_OFFSET = "modelkiln.has_no_offset"


class Reduction(FixedRule):
    code = "reduction"
    summary = "A norm, a log-sum-exp, a product or a running sum became simpler steps."
    order = 2130
    exact = False
    operators = (
        *("ReduceL1", "ReduceSumSquare", "ReduceLogSum", "ReduceLogSumExp", "ReduceProd"),
        *("LpNormalization", "CumSum"),
    )

    def is_refused(self, node: ir.Node, context: Context) -> bool:
        return node.op_type != "CumSum" or is_float(given(node))

    def rewrite(self, node: ir.Node, g: Emitter) -> ir.Value:
        x, op = given(node), node.op_type
        if op == "CumSum":
            return running_sum(g, node, x)
        if op == "LpNormalization":
            line = [attribute(node, "axis", -1)]
            is_l1 = attribute(node, "p", 2) == 1
            norm = g.ReduceSum(g.Abs(x), line) if is_l1 else g.Sqrt(g.ReduceSum(g.Mul(x, x), line))
            ZeroDivision.exempt(g)
            return g.Div(x, g.Add(norm, g.cast(g.Equal(norm, 0), g.dtype(x))))
        if not (axes := reduced_axes(node)):
            raise RepairDeclined("Its axes are computed at run time, or it reduces no axis.")
        if op == "ReduceProd":
            for axis in axes:
                x = by_halves(g, g.Mul, x, axis)
        elif op == "ReduceLogSumExp":
            KeptNan.exempt(g)  # the difference passes a NaN on
            bound = g.dtype(x).max  # a row of -inf has that as its maximum, and as its result
            most = g.Clip(g.ReduceMax(x, axes), -bound, bound)
            x = g.Add(g.Log(g.ReduceSum(g.Exp(g.Sub(x, most)), axes)), most)
        elif op == "ReduceLogSum":
            x = g.Log(g.ReduceSum(x, axes))
        else:
            x = g.ReduceSum(g.Abs(x) if op == "ReduceL1" else g.Mul(x, x), axes)
        return reshaped(g, x, shape(node.outputs[0]))


class Normalisation(FixedRule):
    """The x86 back end rounds a layer norm to float16, and lacks the others."""

    code = "normalisation"
    summary = "A normalisation became means and products, or a batch norm on four axes."
    order = 2120
    exact = False
    operators = (
        *("LayerNormalization", "RMSNormalization"),
        *("InstanceNormalization", "GroupNormalization", "BatchNormalization"),
    )

    def survey(self, context: Context) -> None:
        for node in context.model.graph:
            if node.op_type == "LayerNormalization" and not may_share_an_offset(node):
                node.metadata_props[_HAS_NO_OFFSET] = "1"

    def is_refused(self, node: ir.Node, context: Context) -> bool:
        if node.op_type == "BatchNormalization" and len(shape(given(node))) < 5:
            return False
        return used(node) == [node.outputs[0]]

    def rewrite(self, node: ir.Node, g: Emitter) -> ir.Value:
        x, op = given(node), node.op_type
        sizes, scale, bias = shape(x), given(node, 1), operand(node, 2)
        if op == "BatchNormalization":
            rest = (given(node, index) for index in range(1, 5))
            flat = g.BatchNormalization(
                reshaped(g, x, [*sizes[:2], size(x) // sizes[0] // sizes[1], 1]),
                *rest,
                epsilon=attribute(node, "epsilon", 1e-5),
            )
            return reshaped(g, flat, sizes)
        is_by_channel = op in ("InstanceNormalization", "GroupNormalization")
        if is_by_channel:
            groups = attribute(node, "num_groups", sizes[1])
            x, axes = reshaped(g, x, [sizes[0], groups, size(x) // sizes[0] // groups]), [2]
        else:
            axes = list(range(attribute(node, "axis", -1) % len(sizes), len(sizes)))
        if op != "RMSNormalization":
            x = g.Sub(x, g.ReduceMean(x, axes))
            if _HAS_NO_OFFSET not in node.metadata_props:  # a large mean's own error is left in it
                x = g.Sub(x, g.ReduceMean(x, axes))
        variance = g.Add(g.ReduceMean(g.Mul(x, x), axes), attribute(node, "epsilon", 1e-5))
        x = g.Mul(x, g.Reciprocal(g.Sqrt(variance)))  # QNN would fuse a division back
        if is_by_channel:  # before opset 21, a group norm has a weight for each group
            x = reshaped(g, x, [sizes[0], size(scale), size(x) // sizes[0] // size(scale)])
            scale, bias = (
                reshaped(g, scale, [size(scale), 1]),
                bias and reshaped(g, bias, [size(bias), 1]),
            )
        x = g.Mul(x, scale)
        return reshaped(g, x if bias is None else g.Add(x, bias), sizes)
