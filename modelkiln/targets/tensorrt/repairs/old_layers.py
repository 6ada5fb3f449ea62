"""A layer that an old release has in fewer forms is computed by gathers, products or slices.

Most of these borrow the algorithm of a shared rule, which is for other forms of the same layer.
"""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from modelkiln.contracts.releases import Release
from modelkiln.graph.call import NodeCall
from modelkiln.repairs.lifted import Call, LiftedRule
from modelkiln.repairs.operators.deconvolution import Deconvolution
from modelkiln.repairs.operators.dynamic_convolution import DynamicConvolution
from modelkiln.repairs.operators.resize import Resize
from modelkiln.repairs.rule import Context, Emitter, RepairDeclined
from modelkiln.targets.releases import forms, table
from modelkiln.targets.tensorrt.repairs.old_release import ForOldRelease
from modelkiln.tensors.operators.linear_algebra import einsum
from modelkiln.tensors.operators.resizing import sampled
from modelkiln.tensors.tensor import Tensor

_ALLOWZERO_SINCE = 14


class OldResize(ForOldRelease, Resize):
    summary = "A resize that the named release lacks became weighted sums along each axis."
    order = 2520


class OldConvolution(ForOldRelease, DynamicConvolution):
    summary = "A convolution with computed weights became a matrix product, for the named release."
    order = 2530


class OldDeconvolution(ForOldRelease, Deconvolution):
    summary = "A transposed convolution with computed weights became a matrix product."
    order = 2540


class OldGridSample(ForOldRelease, LiftedRule):
    code = "grid-sampling"
    summary = "Grid sampling became gathers of the pixels around each point."
    order = 2550
    exact = False
    operators = ("GridSample",)

    def is_lacking(self, node: ir.Node, context: Context, release: Release) -> bool:
        return bool(table.lacking(node, context, release))

    def compute(self, call: Call) -> Tensor:
        if "cubic" in (mode := call.attribute("mode")):
            raise RepairDeclined("It cannot rewrite bicubic sampling.")
        padding = ("zeros", "border", "reflection").index(call.attribute("padding_mode"))
        corners = bool(call.attribute("align_corners"))
        return sampled(call[0], call[1], int(mode == "nearest"), padding, corners)


class OldEinsum(ForOldRelease, LiftedRule):
    code = "einsum"
    summary = "An einsum was spelt without an ellipsis, for two operands at a time."
    order = 2560
    exact = False
    operators = ("Einsum",)

    def compute(self, call: Call) -> Tensor:
        equation = call.attribute("equation").replace(" ", "")
        operands = [call[at] for at in range(len(call.node.inputs))]
        if "." in equation or "->" not in equation:  # what is left comes back, spelt out
            return einsum(equation, operands)
        left, _, wanted = equation.partition("->")
        first, *terms = left.split(",")
        if any(len(set(term)) < len(term) for term in (first, *terms)):
            raise RepairDeclined("Its equation takes a diagonal, which the repair cannot rewrite.")
        result = operands.pop(0)
        while terms:
            term = terms.pop(0)
            later = wanted + "".join(terms)
            kept = "".join(c for c in dict.fromkeys(first + term) if c in later)
            kept = kept if terms else wanted
            result, first = einsum(f"{first},{term}->{kept}", [result, operands.pop(0)]), kept
        return result


class OldTopK(ForOldRelease):
    """The axis is filled up to the greatest k with what sorts last, so that k is a constant."""

    code = "fixed-top-k"
    summary = "A top-k whose k depends on a dynamic size became one for the largest k, and a slice."
    order = 2570
    operators = ("TopK",)

    def is_lacking(self, node: ir.Node, context: Context, release: Release) -> bool:
        is_ready = not table.lacking_type(node, context, release)
        return is_ready and bool(forms.refused_form(node, context, release))

    def rewrite(self, node: ir.Node, g: Emitter) -> Sequence[ir.Value]:
        call = NodeCall(node)
        x, largest = call.input(0), call.attribute("largest")
        axis = call.attribute("axis") % g.rank(x)
        most, bounds = g.most(node.outputs[0], axis), g.context.bounds.of(x)
        if (g.sizes.least(x, axis) or 0) < most:
            # TensorRT does not say which of equal values comes first.
            if bounds.nan or (bounds.neg_inf if largest else bounds.pos_inf):
                raise RepairDeclined(
                    "Its values may be infinite, and would tie with the padding that the repair "
                    "adds."
                )
            lack = g.Max(g.Sub([most], g.dim(x, axis)), 0)
            filling = float("-inf" if largest else "inf")
            x = g.Pad(x, g.shape(0, lack), filling, [axis])
        whole = g.multi("TopK", 2, x, [most], axis=axis, largest=largest)
        return [g.Slice(part, [0], call.input(1), [axis]) for part in whole]


class OldReshape(ForOldRelease):
    """Before opset 14, a size of 0 in a reshape stands for the operand's own."""

    code = "empty-reshape"
    summary = (
        "A reshape was rewritten so that none of its sizes is 0, which opset 13 cannot express."
    )
    order = 2580
    operators = ("Reshape",)

    def is_lacking(self, node: ir.Node, context: Context, release: Release) -> bool:
        call = NodeCall(node)
        sizes = call.ints(1) if call.attribute("allowzero") else []
        return release.opset < _ALLOWZERO_SINCE and (sizes is None or 0 in sizes)

    def rewrite(self, node: ir.Node, g: Emitter) -> ir.Value:
        x, shape, y = NodeCall(node).input(0), NodeCall(node).input(1), node.outputs[0]
        if all(g.sizes.least(y, axis) for axis in range(g.rank(y))):
            return g.Reshape(x, shape)
        # An empty tensor is filled up to the shape with 1 for each 0, and then cut back.
        is_zero = g.cast(g.Equal(shape, 0), ir.DataType.INT64)
        filled = g.Add(shape, is_zero)
        lack = g.Mul(g.ReduceProd(filled), g.ReduceMax(is_zero))
        whole = g.Reshape(g.Pad(g.Reshape(x, [-1]), g.shape(0, lack)), filled)
        return g.Slice(whole, [0] * g.rank(y), g.Sub(g.Shape(whole), is_zero))
