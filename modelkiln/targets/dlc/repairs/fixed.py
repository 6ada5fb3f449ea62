"""The bases of the rules that need every shape to be known.

QNN has few kernels, so these rules name each node themselves and do not use symbolic tensors.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from modelkiln.graph.bounds import Bounds
from modelkiln.graph.inference import Array, constant
from modelkiln.numerics.sums import EXACT_IN_FLOATS
from modelkiln.repairs.lifted import operand
from modelkiln.repairs.rule import Context, Emitter, NodeRule, RepairDeclined
from modelkiln.targets.dlc.probe import fixed_shape, has_fixed_inputs

INT32, INT64, BOOL = (ir.DataType[name] for name in ("INT32", "INT64", "BOOL"))


class FixedRule(NodeRule):
    """Waits until the shapes of the node's inputs are fixed."""

    def matches(self, node: ir.Node, context: Context) -> bool:
        is_ready = node.op_type in self.operators and has_fixed_inputs(node)
        return is_ready and super().matches(node, context)


class ValueRule(FixedRule):
    """Rewrites a step that QNN takes and gets wrong on some values, if those can reach it.

    It may emit the node's own operator again, since it leaves alone what it has written.
    """

    preempts = True

    @classmethod
    def exempt(cls, g: Emitter) -> None:
        """Keeps the rule from what is emitted from now on."""
        g.mark_all(f"modelkiln.{cls.code}")

    def matches(self, node: ir.Node, context: Context) -> bool:
        is_own = f"modelkiln.{self.code}" in node.metadata_props
        return not is_own and super().matches(node, context)

    def emitter(self, node: ir.Node, context: Context) -> Emitter:
        self.exempt(g := super().emitter(node, context))
        return g


def given(node: ir.Node, index: int = 0) -> ir.Value:
    value = node.inputs[index]
    assert value is not None
    return value


def shape(value: ir.Value) -> list[int]:
    if (sizes := fixed_shape(value)) is None:
        raise RepairDeclined("The shape of one of its tensors is not fixed.")
    return sizes


def size(value: ir.Value) -> int:
    return math.prod(shape(value))


def setting(node: ir.Node, index: int) -> Array | None:
    """An input that says what the operator does. None if it is left out."""
    if (value := operand(node, index)) is None:
        return None
    if (content := constant(value)) is None:
        raise RepairDeclined(f"Input {index} of its {node.op_type} is computed at run time.")
    return content


def is_float(value: ir.Value) -> bool:
    return value.dtype is not None and value.dtype.is_floating_point()


def is_rounded(value: ir.Value, bounds: Bounds) -> bool:
    """Whether it may hold an integer that a kernel which works in float32 would round."""
    return not is_float(value) and bounds.of(value).magnitude > EXACT_IN_FLOATS


def reshaped(g: Emitter, x: ir.Value, sizes: Sequence[int]) -> ir.Value:
    return x if shape(x) == list(sizes) else g.Reshape(x, g.shape(*sizes))


def permuted(g: Emitter, x: ir.Value, order: Sequence[int]) -> ir.Value:
    return x if list(order) == sorted(order) else g.Transpose(x, perm=list(order))


def part(g: Emitter, x: ir.Value, axis: int, start: int, end: int, step: int = 1) -> ir.Value:
    if (start, step) == (0, 1) and end >= shape(x)[axis]:
        return x
    return g.Slice(x, [start], [end], [axis], [step])


def in_three(g: Emitter, x: ir.Value, axis: int) -> ir.Value:
    """All the axes before that one, that one, and all after it."""
    sizes = shape(x)
    return reshaped(g, x, [math.prod(sizes[:axis]), sizes[axis], math.prod(sizes[axis + 1 :])])


def places(sizes: Sequence[int], start: int = 0) -> Array:
    """Each element's place in the flat tensor."""
    return np.arange(start, start + math.prod(sizes), dtype=np.int32).reshape(sizes)


def rows_at(g: Emitter, table: ir.Value, indices: ir.Value) -> ir.Value:
    """table[indices] for a matrix, as a matrix."""
    return g.GatherND(table, g.cast(reshaped(g, indices, [size(indices), 1]), INT64))


def elements_at(g: Emitter, tensors: Sequence[ir.Value], indices: ir.Value) -> ir.Value:
    """From the elements of all the tensors in a row."""
    columns = [reshaped(g, tensor, [size(tensor), 1]) for tensor in tensors]
    table = g.Concat(*columns, axis=0) if len(columns) > 1 else columns[0]
    return reshaped(g, rows_at(g, table, indices), shape(indices))
