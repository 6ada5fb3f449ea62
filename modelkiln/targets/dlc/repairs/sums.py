"""Sums that QNN rounds too much: it adds one term after another in float32, integers too."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from modelkiln.graph.call import NodeCall
from modelkiln.numerics.sums import BLOCK, EXACT_IN_FLOATS, LONG_SUM
from modelkiln.repairs.lifted import attribute
from modelkiln.repairs.rule import Context, Emitter
from modelkiln.targets.dlc.repairs.fixed import (
    INT32,
    ValueRule,
    given,
    in_three,
    is_float,
    part,
    reshaped,
    setting,
    shape,
)


def reduced_axes(node: ir.Node) -> list[int] | None:
    return NodeCall(node).reduced_axes(len(shape(given(node))))


def _terms(node: ir.Node) -> int:
    return math.prod(shape(given(node))[axis] for axis in reduced_axes(node) or ())


class LongSum(ValueRule):
    code = "long-sum"
    summary = "A sum or a mean of very many floats is taken in blocks."
    order = 2240
    fault = "QNN adds one term after another, so a sum of more than 16,384 floats drifts."
    exact = False
    operators = ("ReduceSum", "ReduceMean", "ReduceL2", "GlobalAveragePool")

    def is_refused(self, node: ir.Node, context: Context) -> bool:
        return is_float(given(node)) and _terms(node) > LONG_SUM

    def rewrite(self, node: ir.Node, g: Emitter) -> ir.Value:
        x, sizes, is_norm = given(node), shape(given(node)), node.op_type == "ReduceL2"
        op = "ReduceSum" if is_norm or node.op_type == "ReduceSum" else "ReduceMean"
        x = g.Mul(x, x) if is_norm else x
        for axis in reduced_axes(node) or ():
            three = [math.prod(sizes[:axis]), sizes[axis], math.prod(sizes[axis + 1 :])]
            x, sizes[axis] = _in_blocks(g, op, reshaped(g, x, three)), 1
        return reshaped(g, g.Sqrt(x) if is_norm else x, shape(node.outputs[0]))


def _in_blocks(g: Emitter, op: str, x: ir.Value) -> ir.Value:
    """Reduces the second of three axes."""
    before, count, after = shape(x)
    if count <= BLOCK:
        return g.op(op, x, [1])
    blocks = -(-count // BLOCK)
    x = g.Pad(x, [0, 0, 0, 0, spare, 0]) if (spare := blocks * BLOCK - count) else x
    x = g.op(op, reshaped(g, x, [before * blocks, BLOCK, after]), [1])
    x = _in_blocks(g, op, reshaped(g, x, [before, blocks, after]))
    return g.Mul(x, 1 + spare / count) if spare and op == "ReduceMean" else x


class IntegerSum(ValueRule):
    code = "integer-sum"
    summary = "A sum of integers that may pass 2**24 became additions, which QNN does not round."
    order = 2250
    fault = "QNN rounds a sum of integers to float32."
    operators = ("ReduceSum", "CumSum")

    def is_refused(self, node: ir.Node, context: Context) -> bool:
        if is_float(x := given(node)) or not reduced_axes(node):
            return False
        return context.bounds.of(x).magnitude * _terms(node) > EXACT_IN_FLOATS

    def rewrite(self, node: ir.Node, g: Emitter) -> ir.Value:
        x = g.cast(given(node), INT32)
        if node.op_type == "CumSum":
            x = running_sum(g, node, x)
        else:
            for axis in reduced_axes(node) or ():
                x = by_halves(g, g.Add, x, axis)
        return g.cast(reshaped(g, x, shape(node.outputs[0])), g.dtype(given(node)))


def by_halves(g: Emitter, combine: Callable[..., ir.Value], x: ir.Value, axis: int) -> ir.Value:
    """Reduces an axis to one element. Each step combines one half with the other."""
    while (count := shape(x)[axis]) > 1:
        half = count // 2
        halved = combine(part(g, x, axis, 0, half), part(g, x, axis, half, 2 * half))
        x = g.Concat(halved, part(g, x, axis, count - 1, count), axis=axis) if count % 2 else halved
    return x


def running_sum(g: Emitter, node: ir.Node, x: ir.Value) -> ir.Value:
    """Computes a CumSum node of `x`. Each step adds the sums that lie twice as far back."""
    sizes, named = shape(x), setting(node, 1)
    assert named is not None
    x = in_three(g, x, named.item() % len(sizes))
    (before, count, after), is_reversed = shape(x), attribute(node, "reverse")

    def moved(x: ir.Value, by: int) -> ir.Value:
        if is_float(x):
            longer = g.Pad(x, [0, 0, 0, 0, by, 0] if is_reversed else [0, by, 0, 0, 0, 0])
        else:  # QNN pads no integers
            zeros = g.const(np.zeros((before, by, after)), g.dtype(x))
            longer = g.Concat(*((x, zeros) if is_reversed else (zeros, x)), axis=1)
        return part(g, longer, 1, by, count + by) if is_reversed else part(g, longer, 1, 0, count)

    x = moved(x, 1) if attribute(node, "exclusive") else x
    for step in range((count - 1).bit_length()):
        x = g.Add(x, moved(x, 2**step))
    return reshaped(g, x, sizes)
