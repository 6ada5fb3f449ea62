"""QNN has tensors of five axes at most, and its x86 back end gets many steps on five wrong."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import ClassVar

import onnx_ir as ir

from modelkiln.repairs.lifted import attribute, operand
from modelkiln.repairs.rule import Context, Emitter
from modelkiln.repairs.structure.high_rank import HighRank
from modelkiln.targets.dlc.probe import crashes_it, fixed_shape
from modelkiln.targets.dlc.repairs.fixed import (
    BOOL,
    FixedRule,
    given,
    in_three,
    is_float,
    part,
    reshaped,
    setting,
    shape,
    size,
)


class FiveAxes(HighRank):
    code = "five-axes"
    summary = (
        "Steps on a tensor of more than 5 axes, or 4 for int64, now work on fewer axes, by merging "
        "some."
    )
    order = 2410
    most = 5

    def is_high(self, value: ir.Value, context: Context) -> bool:
        return super().is_high(value, context) or crashes_it(value)


class FlatSlice(FixedRule):
    code = "flat-slice"
    summary = "A slice or a split of a tensor of five axes or more now works on three axes."
    order = 2390
    operators: ClassVar[tuple[str, ...]] = ("Slice", "Split")
    preempts = True
    least = 5

    def is_refused(self, node: ir.Node, context: Context) -> bool:
        is_known = all(value.is_initializer() for value in node.inputs[1:] if value)
        return is_known and len(shape(given(node))) >= self.least

    def rewrite(self, node: ir.Node, g: Emitter) -> ir.Value | Sequence[ir.Value]:
        x, rank = given(node), len(shape(given(node)))
        if node.op_type == "Split":
            axis = attribute(node, "axis", 0) % rank
            ends = [0, *itertools.accumulate(shape(piece)[axis] for piece in node.outputs)]
            return [_sliced(g, x, axis, *pair, 1) for pair in itertools.pairwise(ends)]
        starts, stops, axes, steps = (_numbers(node, index) for index in range(1, 5))
        for n, (start, stop) in enumerate(zip(starts, stops, strict=True)):
            x = _sliced(g, x, axes[n] % rank if axes else n, start, stop, steps[n] if steps else 1)
        return x


class FourAxesSlice(FlatSlice):
    """The x86 back end lacks some of these, so it waits to be asked."""

    code = "four-axes-slice"
    summary = "A slice of a tensor of four axes now works on three axes."
    order = 2430
    operators = ("Slice",)
    preempts = False
    least = 4


class FlatTranspose(FixedRule):
    """A permutation is a series of steps, each of which moves one axis to the end."""

    code = "flat-transpose"
    summary = "A permutation of five axes became several permutations of three axes."
    order = 2420
    operators = ("Transpose",)

    def is_refused(self, node: ir.Node, context: Context) -> bool:
        return len(shape(given(node))) == 5

    def rewrite(self, node: ir.Node, g: Emitter) -> ir.Value:
        x, sizes = given(node), shape(given(node))
        order = [axis for axis, count in enumerate(sizes) if count != 1]
        wanted = [axis for axis in attribute(node, "perm", range(5)[::-1]) if axis in order]
        for place, axis in enumerate(wanted):
            if wanted[: place + 1] != sorted(wanted[: place + 1]):
                at, now = order.index(axis), [sizes[each] for each in order]
                three = math.prod(now[:at]), now[at], math.prod(now[at + 1 :])
                x = g.Transpose(reshaped(g, x, three), perm=[0, 2, 1])
                order.append(order.pop(at))
        return g.Reshape(x, shape(node.outputs[0]))


class FlatElementwise(FixedRule):
    """QNN lacks these on five axes, and its x86 back end crashes on some."""

    code = "flat-elementwise"
    summary = "An elementwise step on a tensor of five axes now works on two axes."
    order = 2380
    operators = (
        *("And", "Ceil", "Cos", "Floor", "HardSwish", "Log", "Max", "Min", "Neg", "Not", "Or"),
        *("Relu", "Sign", "Sin", "Softplus", "Sqrt", "Tanh", "Xor", "Cast"),
    )
    preempts = True

    def is_refused(self, node: ir.Node, context: Context) -> bool:
        if node.op_type == "Cast" and not (given(node).dtype == BOOL and is_float(node.outputs[0])):
            return False
        sizes = fixed_shape(node.outputs[0])
        return sizes is not None and len(sizes) == 5 and not crashes_it(node.outputs[0])

    def rewrite(self, node: ir.Node, g: Emitter) -> ir.Value:
        sizes = shape(node.outputs[0])

        def flat(x: ir.Value) -> ir.Value:
            if size(x) == 1:
                return reshaped(g, x, [1, 1])
            whole = x if size(x) == math.prod(sizes) else g.Expand(x, sizes)
            return reshaped(g, whole, [math.prod(sizes[:2]), math.prod(sizes[2:])])

        return reshaped(g, g.like(node, [flat(x) for x in node.inputs if x])[0], sizes)


class FlatReduction(FixedRule):
    code = "flat-reduction"
    summary = "A reduction or a padding of a tensor of five axes or more now works on three axes."
    order = 2400
    exact = False
    operators = ("ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "ArgMax", "ArgMin", "Pad")
    preempts = True

    def is_refused(self, node: ir.Node, context: Context) -> bool:
        is_known = all(value.is_initializer() for value in node.inputs[1:] if value)
        is_idle = attribute(node, "noop_with_empty_axes")
        return is_known and not is_idle and len(shape(given(node))) >= 5

    def rewrite(self, node: ir.Node, g: Emitter) -> ir.Value:
        x, op = given(node), node.op_type
        sizes, named = shape(x), setting(node, 3 if op == "Pad" else 1)
        axes = [] if named is None else [axis % len(sizes) for axis in named.tolist()]
        if op.startswith("Arg"):
            axes = [attribute(node, "axis", 0) % len(sizes)]
        for place, axis in enumerate(axes or range(len(sizes))):
            three = g.shape(math.prod(sizes[:axis]), sizes[axis], math.prod(sizes[axis + 1 :]))
            if op.startswith("Arg"):
                last = attribute(node, "select_last_index")
                x = g.op(op, g.Reshape(x, three), axis=1, select_last_index=last)
            elif op != "Pad":
                x = g.op(op, g.Reshape(x, three), [1])
            elif (pads := setting(node, 1)) is not None:
                before, after = pads.reshape(2, -1)[:, place].tolist()
                if not (before or after):
                    continue
                ends, fill = [0, before, 0, 0, after, 0], filter(None, [operand(node, 2)])
                x = g.Pad(g.Reshape(x, three), ends, *fill, mode=attribute(node, "mode"))
            sizes[axis] = shape(x)[1]
        return g.Reshape(x, shape(node.outputs[0]))


def _numbers(node: ir.Node, index: int) -> list[int]:
    return [] if (found := setting(node, index)) is None else list(found.tolist())


def _sliced(g: Emitter, x: ir.Value, axis: int, start: int, stop: int, step: int) -> ir.Value:
    sizes, taken = shape(x), part(g, in_three(g, x, axis), 1, start, stop, step)
    sizes[axis] = shape(taken)[1]
    return reshaped(g, taken, sizes)
