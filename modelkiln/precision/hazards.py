"""What half precision would spoil, told before any of it is run."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import ml_dtypes
import onnx_ir as ir

from modelkiln import graphs
from modelkiln.precision.layers import Reason
from modelkiln.precision.ranges import Range, of_constant
from modelkiln.precision.typing_rules import Retyping

# Real data will be larger than what was measured.
HEADROOM = 4
_FEW_VALUES = 8
_EXACT_IN_FLOAT32 = 2**24
_AFTER_A_GUARD = {"Div", "Log", "Mul", "Pow", "Reciprocal", "Sqrt"}
_AFTER_A_GUARD |= {"Expand", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze"}
_SQUARING = {"InstanceNormalization", "LayerNormalization", "GroupNormalization", "LRN"}
_SQUARING |= {"LpNormalization", "MeanVarianceNormalization", "RMSNormalization", "ReduceL2"}


@dataclass
class Judge:
    half: ir.DataType
    ranges: Mapping[str, Range]
    _constants: dict[ir.Value, Range] = field(default_factory=dict)
    _guarded: set[ir.Value | None] = field(default_factory=set)

    def reason(self, node: ir.Node, change: Retyping) -> Reason | None:
        """Why the node must stay in float32, if it must. Ask in the graph's order."""
        found = self._by_ranges(node, change)
        if found and found.kept == "underflow":
            self._guarded.update(node.outputs)
        elif node.op_type in _AFTER_A_GUARD and not self._guarded.isdisjoint(node.inputs):
            # No test input need be zero, where the epsilon is all that is left.
            has_data = sum(bool(v and not v.is_initializer()) for v in node.inputs) > 1
            if node.op_type != "Log" and not (node.op_type in ("Div", "Mul") and has_data):
                self._guarded.update(node.outputs)
            why = f"It relies on a small constant before it, which {self.half.name.lower()} loses."
            return found or Reason("underflow", why)
        return found

    def _by_ranges(self, node: ir.Node, change: Retyping) -> Reason | None:
        limits, name = ml_dtypes.finfo(self.half.numpy()), self.half.name.lower()
        most = float(limits.max)
        for role, value in _tensors(node, change):
            if (found := self._range(value)) is None:
                return Reason("untested", "No test input reaches it, so its range is unknown.")
            size = found.largest
            if size * (1 if value.is_initializer() else HEADROOM) > most:
                how = "past" if size > most else "too near"
                return Reason("overflow", f"{role} reaches {size:.3g}, {how} {name}'s {most:.5g}.")
            if node.op_type in _SQUARING and value is node.inputs[0] and size * size > most:
                return Reason("overflow", f"It squares values of {size:.3g}, past {name}'s range.")
            if 0 < size < float(limits.smallest_normal) / 8:
                why = f"{role} is at most {size:.3g}, of which {name} keeps few digits or none."
                return Reason("underflow", why)
            if found.is_whole and 2 / float(limits.eps) < size <= _EXACT_IN_FLOAT32:
                why = f"{role} holds whole numbers up to {size:.0f}, which {name} would round."
                return Reason("whole-numbers", why)
        return None

    def _range(self, value: ir.Value) -> Range | None:
        if not value.is_initializer():
            return self.ranges.get(str(value.name))
        if value not in self._constants:
            assert value.const_value is not None
            self._constants[value] = of_constant(value.const_value.numpy())
        return self._constants[value]


def _tensors(node: ir.Node, change: Retyping) -> Iterator[tuple[str, ir.Value]]:
    for index in change.outputs:
        if node.outputs[index].uses() or node.outputs[index].is_graph_output():
            yield "Its result", node.outputs[index]
    for value in filter(None, (node.inputs[index] for index in change.inputs)):
        yield "A constant of it" if value.is_initializer() else "Its input", value


def exact_nodes(graph: ir.Graph) -> set[ir.Node]:
    """Those that are not layers at all, and that rounding would break at sizes no test has.

    They compute sizes, positions and coordinates, work on a few numbers, or stand between the
    Q/DQ nodes of a model that came quantized.
    """
    exact: set[ir.Node] = set()
    _follow(graph, set(graph.inputs), set(), exact)
    return exact


def _follow(
    graph: ir.Graph, data: set[ir.Value], sizes: set[ir.Value], exact: set[ir.Node]
) -> None:
    for node in graph:
        for body in graphs.subgraphs(node):
            counter = body.inputs[:1] if node.op_type == "Loop" else []
            data.update(value for value in body.inputs if value not in counter)
            _follow(body, data, sizes, exact)
        operands = [value for value in node.inputs if value is not None]
        if node.op_type in ("Shape", "Size"):
            continue
        if graphs.subgraphs(node) or not data.isdisjoint(operands):
            data.update(node.outputs)
        elif node.op_type in ("Cast", "Range") or not sizes.isdisjoint(operands):
            sizes.update(value for value in node.outputs if _is_float(value))
            exact.add(node)
        makers = {maker.op_type for value in operands if (maker := value.producer())}
        floats = [value for value in (*operands, *node.outputs) if _is_float(value)]
        if "DequantizeLinear" in makers or all(map(_is_few, floats)):
            exact.add(node)


def _is_float(value: ir.Value) -> bool:
    return value.dtype == ir.DataType.FLOAT


def _is_few(value: ir.Value) -> bool:
    shape = value.shape
    is_vector = shape is not None and shape.rank() < 2 and shape.is_static()
    return is_vector and shape is not None and math.prod(shape.numpy()) <= _FEW_VALUES
