"""Derives an interval for each value that is asked about, and for those that it depends on."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

import onnx_ir as ir

from modelkiln.contracts.dimensions import ShapeRange
from modelkiln.graph import nesting
from modelkiln.graph.bounds import dtypes, loops, weights
from modelkiln.graph.bounds.derivation import Derivation
from modelkiln.graph.bounds.extents import Extents
from modelkiln.graph.bounds.interval import Interval
from modelkiln.graph.bounds.rules import RULES, Call, element_type
from modelkiln.graph.graphs import subgraphs

Known = Callable[..., list[Interval]]
"""Gives the intervals of the values that it is called with."""
Refine = Callable[[ir.Value, Interval, Known], Interval]


class Bounds:
    """Bounds the values of one graph, in branches and loops too.

    An infinity comes from an infinite constant, from a logarithm of or a division by what may be
    zero, or from an exponential that may overflow. Other arithmetic overflows only where the
    constants and the inputs take it that far, as in the sum of two masks of float32's lowest. A
    bound that passes the type's range because layers or a loop's iterations multiply its slack is
    dropped, and the value counts as finite.

    An operator with no rule may give anything of its type. An axis of unknown size is taken to be
    under 2**31. Answers are kept, so make a new one after a change to what the graph computes.
    """

    def __init__(
        self,
        model: ir.Model,
        shapes: ShapeRange,
        overrides: Mapping[str, Interval] | None = None,
        refine: Refine | None = None,
    ) -> None:
        """`overrides` replaces the domain of the inputs that it names.

        `refine` is given each node's result with its interval, and returns the one to go on with.
        """
        nesting.link(model)
        domain = {item.name: shapes.value_range(item.name) for item in shapes.inputs}
        inputs = {name: Interval(each.low, each.high) for name, each in domain.items()}
        self._graph = _Graph(model, Extents(model, shapes), inputs | dict(overrides or {}), refine)
        self._intervals = _Pass(self._graph, modest=_Pass(self._graph, modest=None))

    def of(self, value: ir.Value | None) -> Interval:
        """Bounds the elements of a tensor, or of all tensors of a sequence."""
        return dtypes.of_type(None) if value is None else self._intervals.of(value)

    def rank(self, value: ir.Value) -> int | None:
        return self._graph.extents.rank(value)

    def size(self, value: ir.Value, axis: int) -> Interval:
        """Bounds the size of one axis."""
        return self._graph.extents.size(value, axis)


@dataclass
class _Graph:
    """What both passes share."""

    model: ir.Model
    extents: Extents
    inputs: Mapping[str, Interval]
    refine: Refine | None
    constants: dict[ir.Value, Interval] = field(default_factory=dict)
    types: dict[ir.Value, ir.DataType | None] = field(default_factory=dict)


class _Pass(Derivation):
    """Bounds the values of the whole graph, from its inputs' domain.

    The modest pass takes each layer's result to be within ±1. Its intervals bound nothing, but
    what overflows in it does not do so by a layer's slack.
    """

    def __init__(self, graph: _Graph, modest: _Pass | None) -> None:
        super().__init__()
        self._graph, self._modest = graph, modest
        self.sums = modest.sums if modest else {}

    def rank(self, value: ir.Value) -> int | None:
        return self._graph.extents.rank(value)

    def size(self, value: ir.Value, axis: int) -> Interval:
        return self._graph.extents.size(value, axis)

    def dtype(self, value: ir.Value) -> ir.DataType | None:
        """Follows the type from the operands where the graph does not declare it."""
        if value.dtype is None:
            self.known(value)
        return value.dtype or self._graph.types.get(value)

    def _derived(self, value: ir.Value) -> Interval:
        node, graph = value.producer(), self._graph
        is_input = value.is_graph_input() and value.graph is graph.model.graph
        if is_input and value.name in graph.inputs:
            return self._stored(graph.inputs[str(value.name)], value, value.dtype)
        if (tensor := ir.convenience.get_const_tensor(value)) is not None:
            if value not in graph.constants:
                graph.constants[value], graph.types[value] = weights.of_tensor(tensor), tensor.dtype
            return graph.constants[value]
        if node is None:
            return self._carried(value)
        found = self._made_by(node, value)
        return graph.refine(value, found, self.known) if graph.refine else found

    def _made_by(self, node: ir.Node, value: ir.Value) -> Interval:
        if node.domain or (rule := RULES.get(node.op_type)) is None:
            return dtypes.of_type(value.dtype)
        self._graph.types[value] = dtype = value.dtype or element_type(node, value, self.dtype)
        if dtype is None:
            return dtypes.of_type(None)
        found = self._stored(rule.bound(Call(node, value.index() or 0, dtype, self)), value, dtype)
        return found.clamped(-1, 1) if rule.is_loose and self._modest is None else found

    def _stored(self, exact: Interval, value: ir.Value, dtype: ir.DataType | None) -> Interval:
        found = dtypes.stored(exact, dtype)
        if dtypes.is_whole(dtype) or (found.low > -math.inf and found.high < math.inf):
            return found
        if self._modest is None:
            below, above = exact.low > -math.inf, exact.high < math.inf
        else:
            modest = self._modest.of(value)
            below, above = modest.neg_inf, modest.pos_inf
        return replace(
            found,
            neg_inf=found.neg_inf or (below and found.low == -math.inf),
            pos_inf=found.pos_inf or (above and found.high == math.inf),
        )

    def _carried(self, value: ir.Value) -> Interval:
        loop = nesting.owner_of(value.graph)
        if loop is None or not loops.is_loop(loop):
            return dtypes.of_type(value.dtype)
        self.known(*filter(None, loop.inputs))
        inputs = loop.attributes["body"].as_graph().inputs
        types = [self.dtype(outer) if outer else None for outer in loop.inputs]
        if loop.op_type == "Loop":
            types[:2] = ir.DataType.INT64, ir.DataType.BOOL
        self._graph.types.update(zip(inputs, types, strict=False))
        loops.solve(loop, self)
        return self._known[value]

    def assume(self, loop: ir.Node, inputs: Mapping[ir.Value, Interval]) -> None:
        for node in nesting.inside(loop):
            for value in (*node.outputs, *(v for body in subgraphs(node) for v in body.inputs)):
                self._known.pop(value, None)
        self._known.update(inputs)
