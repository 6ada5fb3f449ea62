"""What half precision would spoil, told before any of it is run.

| `kept`          | A tensor of the layer                                                        |
| --------------- | ---------------------------------------------------------------------------- |
| `overflow`      | can pass the type's largest value, was measured within `HEADROOM` of it, or  |
|                 | is squared past it by a normalization                                        |
| `underflow`     | is so small that under 8 bits would be left, or is guarded by such a value   |
| `whole-numbers` | holds counts or positions past 2,048 in fp16, or 256 in bf16                 |
| `untested`      | was made by no test input, as in a branch that none took                     |
| `accuracy`      | is a sum of more than 64 terms in fp16, or 8 in bf16                         |
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

import ml_dtypes
import onnx_ir as ir

from modelkiln.fusion import attention
from modelkiln.graph import graphs
from modelkiln.graph.call import NodeCall
from modelkiln.graph.typing_rules import Retyping
from modelkiln.precision import cancellation
from modelkiln.precision.layers import Reason
from modelkiln.precision.worst_cases import WorstCases

# Real data will be larger than what was measured.
HEADROOM = 4
_FEW_VALUES = 8
_EXACT_IN_FLOAT32 = 2**24
_AFTER_A_GUARD = {"Div", "Log", "Mul", "Pow", "Reciprocal", "Sqrt"}
_AFTER_A_GUARD |= {"Expand", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze"}
_SQUARING = {"InstanceNormalization", "LayerNormalization", "GroupNormalization", "LRN"}
_SQUARING |= {"LpNormalization", "MeanVarianceNormalization", "RMSNormalization", "ReduceL2"}
_SUMS = {"CumSum", "ReduceSum", "ReduceSumSquare", "ReduceL1", "ReduceL2"}
_MOST_ROUNDING_OF_A_SUM = 1 / 16
_FLOAT32_MOST = float(ml_dtypes.finfo("float32").max)


@dataclass
class Judge:
    half: ir.DataType
    worst: WorstCases
    _guarded: set[ir.Value | None] = field(default_factory=set)

    def reason(self, node: ir.Node, change: Retyping) -> Reason | None:
        """Why the node must stay in float32, if it must. Ask in the graph's order."""
        if node.metadata_props.get(attention.PART) in ("mask", "weights"):
            return None  # the scores are judged before the mask, which may well round to -inf
        found = self._by_ranges(node, change) or self._by_length(node)
        if found and found.kept == "underflow":
            self._guarded.update(node.outputs)
        elif node.op_type in _AFTER_A_GUARD and not self._guarded.isdisjoint(node.inputs):
            # No test input need be zero, where the epsilon is all that is left.
            has_data = sum(bool(v and not v.is_initializer()) for v in node.inputs) > 1
            if node.op_type != "Log" and not (node.op_type in ("Div", "Mul") and has_data):
                self._guarded.update(node.outputs)
            name = self.half.name.lower()
            why = f"It relies on a small constant in an earlier step, which {name} would lose."
            return found or Reason("underflow", why)
        return found

    def _by_length(self, node: ir.Node) -> Reason | None:
        """A kernel may round a sum after each term, which the simulation would not show."""
        eps = float(ml_dtypes.finfo(self.half.numpy()).eps)
        if node.op_type not in _SUMS or self.worst.terms(node) * eps <= _MOST_ROUNDING_OF_A_SUM:
            return None
        why = f"It adds up many terms, and in {self.half.name.lower()} each addition may round."
        return Reason("accuracy", why)

    def _by_ranges(self, node: ir.Node, change: Retyping) -> Reason | None:
        reasons = (self._of_tensor(node, role, value) for role, value in _tensors(node, change))
        return next(filter(None, reasons), None)

    def _of_tensor(self, node: ir.Node, role: str, value: ir.Value) -> Reason | None:
        limits, name = ml_dtypes.finfo(self.half.numpy()), self.half.name.lower()
        most, worst = float(limits.max), self.worst.of(value)
        seen = None if value.is_initializer() else self.worst.measured.get(str(value.name))
        if seen is None and not value.is_initializer():
            return Reason("untested", "No test input reaches it, so its range is unknown.")
        if math.isinf(worst):
            if most < _FLOAT32_MOST / 2:
                return Reason("overflow", f"{role} has no bound, and {name} ends at {most:.5g}.")
            worst = 0
        measured = seen.largest if seen else 0
        size = max(measured, worst)
        if size > most:
            verb = "reaches" if measured > most or not seen else "can reach"
            shown = measured if measured > most else size
            return Reason("overflow", f"{role} {verb} {shown:.3g}, past {name}'s {most:.5g}.")
        if measured * HEADROOM > most:
            why = f"{role} reaches {measured:.3g}, too near {name}'s {most:.5g}."
            return Reason("overflow", why)
        is_squared = value is node.inputs[0] or node.op_type == "ReduceL2"
        if node.op_type in _SQUARING and is_squared and size * size > most:
            return Reason("overflow", f"It squares values of {size:.3g}, past {name}'s range.")
        if 0 < (typical := measured or worst) < float(limits.smallest_normal) / 8:
            why = f"{role} is at most {typical:.3g}, of which {name} keeps few digits or none."
            return Reason("underflow", why)
        is_whole = seen is not None and seen.is_whole and 0 < measured <= _EXACT_IN_FLOAT32
        if is_whole and size > 2 / float(limits.eps):
            why = f"{role} holds whole numbers up to {size:.0f}, which {name} would round."
            return Reason("whole-numbers", why)
        return None


def _tensors(node: ir.Node, change: Retyping) -> Iterator[tuple[str, ir.Value]]:
    for index in change.outputs:
        if NodeCall(node).wants(index):
            yield "Its result", node.outputs[index]
    for value in filter(None, (node.inputs[index] for index in change.inputs)):
        yield "One of its constants" if value.is_initializer() else "Its input", value


def exact_nodes(graph: ir.Graph) -> set[ir.Node]:
    """Those that are not layers at all, and that rounding would break at sizes no test has.

    They compute sizes, positions and coordinates, work on a few numbers, take an offset off an
    input, or stand between the Q/DQ nodes of a model that came quantized.
    """
    exact = cancellation.on_raw_inputs(graph)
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
