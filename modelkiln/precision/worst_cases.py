"""How large each tensor can get anywhere in the domain, by derivation where that is tight.

Intervals are exact for constants, for a first layer, and for arithmetic on independent operands.
Through a second layer, or a product of two values that move together, they soon mean nothing. Such
a tensor takes its measured range, and the derivation goes on from there.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import onnx_ir as ir

from modelkiln.contracts.dimensions import ShapeRange
from modelkiln.graph.bounds import Bounds, Interval, Known
from modelkiln.graph.bounds.rules import RULES
from modelkiln.graph.call import NodeCall
from modelkiln.graph.graphs import subgraphs
from modelkiln.precision.ranges import Ranges

_WEIGHTED = {"Conv", "ConvTranspose", "Gemm", "MatMul", "Einsum"}
_ELEMENTWISE = {"Div", "Pow", "Reciprocal"}


class WorstCases:
    def __init__(
        self,
        model: ir.Model,
        shapes: ShapeRange,
        measured: Ranges,
        overrides: Mapping[str, Interval] | None = None,
    ) -> None:
        self.measured = measured
        self._inputs: dict[ir.Value, frozenset[ir.Value]] = {
            value: frozenset({value}) for value in model.graph.inputs
        }
        """The inputs whose values reach each tensor."""
        self._after_a_layer: set[ir.Value] = set()
        self._trace(model.graph)
        self._bounds = Bounds(model, shapes, overrides, self._refined)

    def of(self, value: ir.Value) -> float:
        """The largest finite magnitude. It is infinite at a pole, and 0 if nothing is known."""
        found = self._bounds.of(value)
        return found.magnitude if math.isfinite(found.magnitude) or found.may_be_infinite else 0

    def terms(self, node: ir.Node) -> float:
        """The most elements that go into one result of a sum over axes."""
        x = node.inputs[0]
        if x is None or (rank := self._bounds.rank(x)) is None:
            return math.inf
        axes = NodeCall(node).reduced_axes(rank) or range(rank)
        return math.prod(self._bounds.size(x, axis).high for axis in axes)

    def _trace(self, graph: ir.Graph) -> None:
        for node in graph:
            operands = [value for value in node.inputs if value is not None]
            for body in subgraphs(node):
                self._inherit(operands, body.inputs, is_layer=True)
                self._trace(body)
            operands += [value for body in subgraphs(node) for value in body.outputs]
            if node.op_type not in ("Shape", "Size"):
                self._inherit(operands, node.outputs, _is_layer(node))

    def _inherit(
        self, operands: Sequence[ir.Value], results: Sequence[ir.Value], is_layer: bool
    ) -> None:
        inputs = frozenset[ir.Value]().union(*(self._inputs.get(value, ()) for value in operands))
        self._inputs.update(dict.fromkeys(results, inputs))
        if is_layer or not self._after_a_layer.isdisjoint(operands):
            self._after_a_layer.update(results)

    def _refined(self, value: ir.Value, derived: Interval, known: Known) -> Interval:
        seen, node = self.measured.get(str(value.name)), value.producer()
        if seen is None or node is None or self._is_tight(node, derived, known):
            return derived
        return Interval(seen.low, seen.high) if seen.low <= seen.high else derived

    def _is_tight(self, node: ir.Node, derived: Interval, known: Known) -> bool:
        operands = [value for value in node.inputs if value is not None]
        if node.domain or node.op_type not in RULES:
            return False
        if math.isinf(derived.magnitude) and not derived.may_be_infinite:
            return False
        if _is_layer(node):
            return node.op_type in _WEIGHTED and self._after_a_layer.isdisjoint(operands)
        if node.op_type not in ("Mul", "Div"):
            return True
        a, b = operands
        if self._inputs.get(a, frozenset()).isdisjoint(self._inputs.get(b, ())):
            return True
        return node.op_type == "Mul" and (a is b or any(x.magnitude <= 1 for x in known(a, b)))


def _is_layer(node: ir.Node) -> bool:
    rule = RULES.get(node.op_type)
    return rule is not None and rule.is_loose and node.op_type not in _ELEMENTWISE
