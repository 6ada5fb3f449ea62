"""Finds each sigmoid, tanh and softmax whose small absolute error can become a large one.

A result is followed for as long as it may stay tiny: through products, moves and sums with others
of its kind. A bias or an epsilon ends that. Its error is magnified if it first reaches a logarithm,
a divisor, a root, a normalisation or an order, or if it is a sigmoid's and reaches an output.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping

import onnx_ir as ir

from modelkiln.graph.bounds import Interval
from modelkiln.graph.graphs import subgraphs
from modelkiln.numerics.registry import bounds_of, is_constant
from modelkiln.repairs.context import Context

_HIDDEN_BY = {"Sigmoid": 1e-3, "Tanh": 1e-3, "Softmax": 1e-34}
"""The least epsilon that hides each operator's error."""
_INVERT = {"Log", "Reciprocal"}
_MAGNIFY = {"Sqrt", "LpNormalization", "LayerNormalization", "InstanceNormalization"}
_MAGNIFY |= {"GroupNormalization", "RMSNormalization"}
_STEEP_AT_ONE = {"Atanh", "Asin", "Acos"}
_COMPARE = {"Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Equal"}
_DECIDE = {"TopK", "ArgMax", "ArgMin", "NonMaxSuppression", "Sign", "NonZero", "Unique", *_COMPARE}
_ADD, _BOUND = {"Add", "Sub", "Sum"}, {"Max", "Clip", *_COMPARE}
_END = {"Shape", "Size", "Exp", "Cos", "LogSoftmax", "Softplus", "Round", "HardSigmoid", "IsNaN"}
_END |= {"BatchNormalization", "QuantizeLinear", "LSTM", "GRU", "RNN", *_HIDDEN_BY}
_LAYERS = {"Conv", "ConvTranspose", "Gemm", "MatMul", "Einsum"}

Sources = frozenset[ir.Node]
_NONE: Sources = frozenset()


def magnified(context: Context) -> set[ir.Node]:
    walk = _Walk(context)
    walk.graph(context.model.graph)
    walk.note(_of(walk.tiny, context.model.graph.outputs), "Sigmoid")
    return walk.found


def _of(table: Mapping[ir.Value, Sources], values: Iterable[ir.Value | None]) -> Sources:
    return _NONE.union(*(table.get(value, ()) for value in values if value))


class _Walk:
    def __init__(self, context: Context) -> None:
        self._context = context
        self.tiny: dict[ir.Value, Sources] = {}
        """For each value, the nodes in whose tails it may be tiny."""
        self.near_one: dict[ir.Value, Sources] = {}
        """The same for being all but 1 or -1, which taking 1 off makes tiny."""
        self.found: set[ir.Node] = set()

    def note(self, sources: Sources, *operators: str) -> None:
        self.found |= {node for node in sources if node.op_type in operators}

    def graph(self, graph: ir.Graph) -> None:
        for node in graph:
            own = frozenset({node})
            if bodies := subgraphs(node):
                tiny, near_one = self._through_bodies(node, bodies)
            else:
                tiny = own if node.op_type in ("Sigmoid", "Softmax") else self._tiny(node)
                near_one = own if node.op_type in ("Sigmoid", "Tanh") else self._near_one(node)
            self._mark(node.outputs, tiny, near_one)

    def _mark(self, values: Iterable[ir.Value], tiny: Sources, near_one: Sources) -> None:
        for table, sources in ((self.tiny, tiny), (self.near_one, near_one)):
            table |= dict.fromkeys(values, sources) if sources else {}

    def _through_bodies(self, node: ir.Node, bodies: list[ir.Graph]) -> tuple[Sources, Sources]:
        """A loop's body is walked twice, for what one iteration hands to the next."""
        passed = [*node.inputs, *(value for body in bodies for value in body.outputs)]
        for body in bodies * (1 if node.op_type == "If" else 2):
            self._mark(body.inputs, _of(self.tiny, passed), _of(self.near_one, passed))
            self.graph(body)
        return _of(self.tiny, passed), _of(self.near_one, passed)

    def _near_one(self, node: ir.Node) -> Sources:
        op, sources = node.op_type, _of(self.near_one, node.inputs)
        if op in _STEEP_AT_ONE:
            self.note(sources, *_HIDDEN_BY)
        is_scaled = op in ("Mul", "Div") and not all(x in self.near_one for x in node.inputs)
        ends = any(op in kind for kind in (_END, _LAYERS, _ADD, _INVERT, _DECIDE))
        return _NONE if is_scaled or ends else sources

    def _tiny(self, node: ir.Node) -> Sources:
        op, sources = node.op_type, _of(self.tiny, node.inputs)
        if op in _END or (op in _LAYERS and op != "Einsum" and any(node.inputs[2:])):
            return _NONE
        if op in _ADD and (near := _of(self.near_one, node.inputs)) and self._takes_one(node):
            return near
        if sources and (op in _ADD or op in _BOUND):
            floor = self._floor(node)
            sources = frozenset(each for each in sources if floor < _HIDDEN_BY[each.op_type])
        if not sources:
            return _NONE
        if op == "Div":
            self.note(_of(self.tiny, node.inputs[1:]), *_HIDDEN_BY)
        elif op in _INVERT or (op == "Pow" and self._bounds(node.inputs[1]).low < 1):
            self.note(sources, *_HIDDEN_BY)
        elif op in _MAGNIFY:
            self.note(sources, "Sigmoid", "Tanh")
        elif op in _DECIDE:
            self.note(sources, "Sigmoid")
        if op in _LAYERS:  # an attention's weights sum to 1, and a gelu is not tiny throughout
            return frozenset(each for each in sources if each.op_type == "Sigmoid")
        return _NONE if op == "Log" or op in _COMPARE else sources

    def _takes_one(self, node: ir.Node) -> bool:
        """Whether it adds 1, or 1 and an epsilon, to what is near 1 or -1, or takes that off."""
        others = [x for x in node.inputs if x and x not in self.near_one and is_constant(x)]
        return any(abs(self._bounds(x).magnitude - 1) < _HIDDEN_BY["Tanh"] for x in others)

    def _floor(self, node: ir.Node) -> float:
        """The size of what a tiny operand is added to, held above or compared with."""
        others = [value for value in node.inputs[:2] if value and value not in self.tiny]
        if not others:
            return 0
        if not is_constant(others[0]):
            return math.inf if node.op_type in _ADD else 0
        bounds = self._bounds(others[0])
        return max(bounds.low, 0) if node.op_type in ("Max", "Clip") else bounds.magnitude

    def _bounds(self, value: ir.Value | None) -> Interval:
        return self._context.once(bounds_of).of(value)
