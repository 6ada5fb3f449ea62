"""Choosing floats by position = choosing their positions, and one GatherND.

GatherND is the only such operator that the x86 back end has for float32, and it has them all for
integers. No arithmetic touches the values, so infinities and NaNs stay where they are.
"""

from __future__ import annotations

import math
import re

import numpy as np
import onnx_ir as ir

from modelkiln.graph.inference import constant
from modelkiln.graph.origins import OPERATOR
from modelkiln.repairs.lifted import attribute
from modelkiln.repairs.rule import Context, Emitter, RepairDeclined
from modelkiln.targets.dlc.repairs.fixed import (
    INT32,
    FixedRule,
    elements_at,
    given,
    in_three,
    is_float,
    part,
    permuted,
    places,
    reshaped,
    rows_at,
    setting,
    shape,
    size,
)

_NONE_NEGATIVE = "modelkiln.none_negative"
_TAKE_NO_NEGATIVE = re.compile("aten::(embedding|gather|index_select|one_hot|scatter)")


def _from_the_start(g: Emitter, indices: ir.Value, count: object) -> ir.Value:
    """As int32, with none negative."""
    indices = g.cast(indices, INT32)
    return g.Add(indices, g.Mul(g.cast(g.Less(indices, 0), INT32), g.const(count, INT32)))


def _strides(sizes: list[int]) -> list[int]:
    return [math.prod(sizes[axis + 1 :]) for axis in range(len(sizes))]


def _along(g: Emitter, node: ir.Node) -> ir.Value:
    """The flat places that the indices of a GatherElements or a ScatterElements mean."""
    sizes, own = shape(given(node)), shape(given(node, 1))
    axis = attribute(node, "axis", 0) % len(sizes)
    corner = places(sizes)[tuple(slice(1 if a == axis else n) for a, n in enumerate(own))]
    indices = _from_the_start(g, given(node, 1), sizes[axis])
    return g.Add(g.Mul(indices, _strides(sizes)[axis]), np.ascontiguousarray(corner))


class NegativeIndices(FixedRule):
    code = "negative-indices"
    summary = "Indices that may be negative are counted from the start of their axis."
    order = 2330
    fault = "QNN gathers a zero, or writes nothing, at an index that counts from the end."
    operators = ("Gather", "GatherElements", "ScatterElements", "ScatterND", "OneHot")
    preempts = True

    def is_refused(self, node: ir.Node, context: Context) -> bool:
        notes = node.metadata_props
        if _NONE_NEGATIVE in notes or _TAKE_NO_NEGATIVE.match(notes.get(OPERATOR, "")):
            return False
        return constant(given(node, int(node.op_type != "OneHot"))) is None

    def rewrite(self, node: ir.Node, g: Emitter) -> ir.Value:
        inputs, sizes = list(node.inputs), shape(given(node))
        indices = given(node, at := int(node.op_type != "OneHot"))
        count: object
        if node.op_type == "OneHot":
            count = setting(node, 1)
        elif node.op_type == "ScatterND":
            count = sizes[: shape(indices)[-1]]
        else:
            count = sizes[attribute(node, "axis", 0)]
        inputs[at] = g.cast(_from_the_start(g, indices, count), g.dtype(indices))
        g.mark(result := g.like(node, inputs)[0], _NONE_NEGATIVE)
        return result


class FloatGather(FixedRule):
    code = "float-gather"
    summary = "A gather of floats became a slice or a gather of whole rows."
    order = 2920  # late, since most other rules write such steps
    operators = ("Gather", "GatherElements")

    def is_refused(self, node: ir.Node, context: Context) -> bool:
        return is_float(given(node)) or (
            node.op_type == "GatherElements" and len(shape(given(node))) > 4
        )

    def rewrite(self, node: ir.Node, g: Emitter) -> ir.Value:
        x, indices = given(node), given(node, 1)
        if node.op_type == "GatherElements":
            return elements_at(g, [x], _along(g, node))
        sizes = shape(x)
        axis = attribute(node, "axis", 0) % len(sizes)
        result = [*sizes[:axis], *shape(indices), *sizes[axis + 1 :]]
        before, count, after = shape(three := in_three(g, x, axis))
        if (known := constant(indices)) is not None and known.size:
            line = known.reshape(-1) % count
            if len(steps := {*np.diff(line).tolist()} or {1}) == 1 and min(steps) > 0:
                taken = part(g, three, 1, int(line[0]), int(line[-1]) + 1, min(steps))
                return reshaped(g, taken, result)
        table = three if before == 1 else permuted(g, three, [1, 0, 2])
        indices = _from_the_start(g, reshaped(g, indices, [size(indices)]), count)
        rows = rows_at(g, reshaped(g, table, [count, before * after]), indices)
        if before > 1:
            rows = permuted(g, reshaped(g, rows, [size(indices), before, after]), [1, 0, 2])
        return reshaped(g, rows, result)


class FloatScatter(FixedRule):
    code = "float-scatter"
    summary = "A scatter of floats became a scatter of their positions, and a gather."
    order = 2900  # late, since most other rules write such steps
    operators = ("ScatterElements", "ScatterND")

    def is_refused(self, node: ir.Node, context: Context) -> bool:
        return is_float(given(node)) and attribute(node, "reduction", "none") == "none"

    def rewrite(self, node: ir.Node, g: Emitter) -> ir.Value:
        x, indices, updates = (given(node, index) for index in range(3))
        sizes = shape(x)
        g.context.afford(bytes=8 * size(x))
        if node.op_type == "ScatterElements":
            count, targets = size(x), _along(g, node)
        else:
            leading = sizes[: shape(indices)[-1]]
            lines = reshaped(g, indices, [size(indices) // len(leading), len(leading)])
            steps = g.Mul(_from_the_start(g, lines, leading), g.const(_strides(leading), INT32))
            count, targets = math.prod(leading), g.ReduceSum(steps, [1], keepdims=0)
        width, written = size(x) // count, size(targets)
        sources = g.ScatterElements(
            places([count]), reshaped(g, targets, [written]), places([written], count)
        )
        both = reshaped(g, x, [count, width]), reshaped(g, updates, [written, width])
        return reshaped(g, rows_at(g, g.Concat(*both, axis=0), sources), sizes)


class FloatWhere(FixedRule):
    code = "float-where"
    summary = "A choice between floats became a choice between their positions, and a gather."
    order = 2910  # late, since most other rules write such steps
    operators = ("Where",)

    def is_refused(self, node: ir.Node, context: Context) -> bool:
        return is_float(given(node, 1))

    def rewrite(self, node: ir.Node, g: Emitter) -> ir.Value:
        condition, a, b = (given(node, index) for index in range(3))
        g.context.afford(bytes=8 * size(node.outputs[0]))
        return elements_at(
            g, [a, b], g.Where(condition, places(shape(a)), places(shape(b), size(a)))
        )


class EdgePadding(FixedRule):
    code = "edge-padding"
    summary = "A Pad that repeats the edge or wraps around became a gather along each axis."
    order = 2360
    operators = ("Pad",)

    def is_refused(self, node: ir.Node, context: Context) -> bool:
        return attribute(node, "mode") in ("edge", "wrap")

    def rewrite(self, node: ir.Node, g: Emitter) -> ir.Value:
        x, pads, axes = given(node), setting(node, 1), setting(node, 3)
        if pads is None or pads.min() < 0:
            raise RepairDeclined("It crops as well as pads.")
        named = range(len(shape(x))) if axes is None else axes.tolist()
        for axis, ends in zip(named, pads.reshape(2, -1).T, strict=True):
            if ends.any():
                line = np.pad(np.arange(shape(x)[axis]), ends, attribute(node, "mode"))
                x = g.Gather(x, line, axis=axis)
        return x


class Triangle(FixedRule):
    code = "triangle"
    summary = "The upper or lower triangle of a matrix is chosen by a constant mask."
    order = 2370
    operators = ("Trilu",)

    def rewrite(self, node: ir.Node, g: Emitter) -> ir.Value:
        x, offset = given(node), setting(node, 1)
        cut = np.triu if attribute(node, "upper", 1) else np.tril
        mask = cut(np.ones(shape(x)[-2:], bool), 0 if offset is None else offset.item())
        return g.Where(mask, x, 0)
