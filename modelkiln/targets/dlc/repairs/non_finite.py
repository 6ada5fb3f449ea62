"""Infinities and NaNs that QNN loses or spreads. Each rule matches only where one can occur.

The back end has no choice between floats, so a special value is added or multiplied in.
"""

from __future__ import annotations

import onnx_ir as ir

from modelkiln.repairs.lifted import attribute
from modelkiln.repairs.operators.deconvolution import Deconvolution
from modelkiln.repairs.operators.resize import Resize
from modelkiln.repairs.rule import Context, Emitter
from modelkiln.targets.dlc.repairs.fixed import ValueRule, given, is_float


def nan_where(g: Emitter, condition: ir.Value, x: ir.Value) -> ir.Value:
    """Adds the root of -1 to `x` where the condition holds, and that of -0 elsewhere."""
    return g.Add(x, g.Sqrt(g.Neg(g.cast(condition, g.dtype(x)))))


class ZeroDivision(ValueRule):
    """a / b = a / (b + z) * b ** -z, where z is 1 at a zero of b, and 0 elsewhere.

    QNN's power is +inf there. None of its steps tells -0 from 0, so the infinity of `x / -0.0` has
    the sign of `x`.
    """

    code = "zero-division"
    summary = "A division whose divisor may be zero now gives an infinity or a NaN there."
    order = 2180
    fault = "QNN gives 255 for a division by zero."
    operators = ("Div", "Reciprocal")

    def is_refused(self, node: ir.Node, context: Context) -> bool:
        return is_float(given(node)) and 0 in context.bounds.of(node.inputs[-1])

    def rewrite(self, node: ir.Node, g: Emitter) -> ir.Value:
        *top, bottom = node.inputs
        is_zero = g.cast(g.Equal(bottom, 0), g.dtype(given(node)))
        [quotient] = g.like(node, [*top, g.Add(bottom, is_zero)])
        return g.Mul(quotient, g.Pow(bottom, g.Neg(is_zero)))


class KeptNan(ValueRule):
    code = "kept-nan"
    summary = "A NaN is put back where QNN gives a number in its place."
    order = 2190
    fault = (
        "QNN loses a NaN in a ReLU, a clamp, a maximum, a minimum, a sign and a cast to `bool`, "
        "and gives none for the logarithm of a negative number."
    )
    operators = ("Relu", "Clip", "Max", "Min", "Sign", "Log", "Cast")

    def is_refused(self, node: ir.Node, context: Context) -> bool:
        is_kept = node.op_type == "Cast" and node.outputs[0].dtype != ir.DataType.BOOL
        if is_kept or not is_float(given(node)):
            return False
        if node.op_type == "Log":
            return context.bounds.of(given(node)).least < 0
        return any(context.bounds.of(value).nan for value in node.inputs if value)

    def rewrite(self, node: ir.Node, g: Emitter) -> ir.Value:
        if node.op_type == "Cast":
            return g.Not(g.Equal(given(node), 0))
        [result] = g.like(node, node.inputs)
        if node.op_type == "Log":
            return nan_where(g, g.Less(given(node), 0), result)
        for value in node.inputs:
            if value is not None and g.context.bounds.of(value).nan:
                result = nan_where(g, g.IsNaN(value), result)
        return result


class InfinitePooling(ValueRule):
    """Adds the logarithm of whether any element is above -inf, which is -inf or 0."""

    code = "infinite-pooling"
    summary = "A max pooling now gives -inf for a window that holds nothing else."
    order = 2200
    fault = "QNN starts a window's maximum at the lowest finite number, and not at -inf."
    operators = ("MaxPool", "GlobalMaxPool")

    def is_refused(self, node: ir.Node, context: Context) -> bool:
        return len(node.outputs) == 1 and context.bounds.of(given(node)).neg_inf

    def rewrite(self, node: ir.Node, g: Emitter) -> ir.Value:
        x = given(node)
        is_above = g.cast(g.Not(g.Equal(x, float("-inf"))), g.dtype(x))
        return g.Add(g.like(node, [x])[0], g.Log(g.like(node, [is_above])[0]))


class InfiniteResize(Resize):
    code = "infinite-resize"
    summary = "A resize of a tensor that may hold infinities became weighted sums along each axis."
    order = 2210
    fault = "QNN interpolates as a + (b - a) * t, which makes a NaN of an infinity."
    preempts = True

    def is_refused(self, node: ir.Node, context: Context) -> bool:
        is_blend = attribute(node, "mode", "nearest") != "nearest"
        return is_blend and context.bounds.of(given(node)).may_be_infinite


class InfiniteDeconvolution(Deconvolution):
    code = "infinite-deconvolution"
    summary = (
        "A transposed convolution of a tensor that may hold infinities or NaNs became a sum of "
        "patches."
    )
    order = 2220
    fault = "QNN pads the kernel with zeros, which spread a NaN to the neighbouring pixels."
    preempts = True

    def is_refused(self, node: ir.Node, context: Context) -> bool:
        return not context.bounds.of(given(node)).is_finite
