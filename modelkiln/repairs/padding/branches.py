"""If. Both sides pad a result to the same capacity, and return its count beside it.

TensorRT often fails on an If that holds a loop with a condition. Both sides of such an If are run,
with their indices kept in range and the unwanted side's loops stopped, and a select chooses.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import onnx_ir as ir

from modelkiln.graph.bounds import hull
from modelkiln.repairs.padding import counts, numbers
from modelkiln.repairs.padding.call import Call
from modelkiln.repairs.padding.counts import capacity, is_count, ledger
from modelkiln.repairs.padding.data_dependence import holds_a_while
from modelkiln.repairs.padding.values import Padded, fitted
from modelkiln.tensors import ranges, symbols
from modelkiln.tensors.builder import Node, Scope, Value, builder
from modelkiln.tensors.symbols import Number, Sym
from modelkiln.tensors.tensor import Size, Tensor, scalar, where, wrap

if TYPE_CHECKING:
    from modelkiln.repairs.padding.walker import Found, Walker


def branch(walker: Walker, node: ir.Node, operands: Sequence[Found | None]) -> Sequence[Found]:
    test, bodies = (
        operands[0],
        [node.attributes[f"{s}_branch"].as_graph() for s in ("then", "else")],
    )
    if test is None or (condition := number_in(test)) is None:
        raise Call(node, []).decline("its condition is not one element")
    if (outcome := symbols.decide(condition)) is not None:
        return walker.walk(bodies[not outcome])
    if node in walker.opened or holds_a_while(node):
        return _both_sides(walker, node, condition, bodies)
    scopes, sides, past = [builder().new_scope() for _ in bodies], [], []
    for scope, body, holds in zip(scopes, bodies, (True, False), strict=True):
        with builder().inside(scope):
            symbols.assume(condition, holds)
            sides.append(walker.walk(body))
            past.append(counts.past_bound())
    join = _Join(walker, node, condition, scopes)
    results = [join.result(old, *pair) for old, *pair in zip(node.outputs, *sides, strict=True)]
    was_cut = join.number(*past)
    graphs = dict(zip(("then_branch", "else_branch"), scopes, strict=True))
    inputs = [value_of(test)]
    builder().scope.nodes.append(Node("If", inputs, join.outputs, graphs, builder().site))
    counts.note_past_bound(was_cut)
    results = [with_numbers(x) if isinstance(x, Padded) else x for x in results]
    for trio in zip(results, *sides, strict=True):
        joined, a, b = map(number_in, trio)
        if isinstance(joined, Sym) and a is not None and b is not None:
            if joined.kind is bool:  # as `a and b` is scripted
                a, b = symbols.both(condition, a), symbols.both(symbols.negation(condition), b)
            ledger().sides[joined] = a, b
    return results


def _both_sides(
    walker: Walker, node: ir.Node, condition: Sym, bodies: Sequence[ir.Graph]
) -> list[Padded]:
    sides, results = [], []
    for body, wanted in zip(bodies, (condition, symbols.negation(condition)), strict=True):
        with counts.wanted_only_if(wanted):
            sides.append(walker.walk(body))
    walker.note_rewritten(node, is_source=False)
    for a, b in zip(*sides, strict=True):
        if not (isinstance(a, Padded) and isinstance(b, Padded)) or a.rank != b.rank:
            raise Call(node, []).decline("its sides differ in their number of axes")
        pairs = zip(a.sizes, b.sizes, strict=True)
        sizes = [counts.bounded(symbols.select(condition, *pair)) for pair in pairs]
        first, second = (fitted(x.tensor, [*map(capacity, sizes)]) for x in (a, b))
        chosen = where(scalar(condition), first, second)
        results.append(with_numbers(_either(chosen, sizes, condition, a, b)))
    return results


def _either(tensor: Tensor, sizes: Sequence[Size], condition: Sym, a: Padded, b: Padded) -> Padded:
    from_data = is_count(condition) or a.from_data or b.from_data
    always, assumed = map(hull, a.spans, b.spans)
    return Padded(tensor, tuple(sizes), from_data, (always, assumed))


def with_numbers(x: Padded) -> Padded:
    return replace(x, numbers=numbers.read(x)) if numbers.may_hold_sizes(x) else x


def number_in(x: Found | None) -> Number | None:
    """Its element, if it has just one."""
    if isinstance(x, Padded) and x.numbers is not None and x.numbers.size == 1:
        return x.numbers.flat[0]
    return None


def value_of(x: Found) -> Value:
    return x.tensor.value if isinstance(x, Padded) else x


class _Join:
    def __init__(
        self, walker: Walker, node: ir.Node, condition: Sym, scopes: Sequence[Scope]
    ) -> None:
        self._walker, self._node, self._condition, self._scopes = walker, node, condition, scopes
        self._numbers: dict[tuple[Number, Number], Number] = {}
        self.outputs: list[Value] = []

    def result(self, old: ir.Value, a: Found, b: Found) -> Found:
        if not (isinstance(a, Padded) and isinstance(b, Padded)) or a.rank != b.rank:
            if any(isinstance(x, Padded) and x.padded_axes for x in (a, b)):
                raise Call(self._node, []).decline("its sides differ in their number of axes")
            value = self._output([value_of(a), value_of(b)])
            value.is_sequence = value_of(a).is_sequence
            return value
        sizes = [self._size(*pair) for pair in zip(a.sizes, b.sizes, strict=True)]
        if any(map(is_count, sizes)):
            self._walker.note_rewritten(self._node, is_source=not (a.padded_axes or b.padded_axes))
        values = []
        for scope, x in zip(self._scopes, (a, b), strict=True):
            pairs = zip(x.tensor.shape, sizes, strict=True)
            with builder().inside(scope):
                shape = [capacity(size) if is_count(size) else own for own, size in pairs]
                values.append(fitted(x.tensor, shape).value)
        value = self._output(values)
        for axis, size in enumerate(sizes):
            if size is None:
                bounds = ranges.hull(symbols.extremes(x.sizes[axis]) for x in (a, b))
                sizes[axis] = symbols.make("size", int, value, axis, bounds=bounds)
        return _either(wrap(value, [*map(capacity, sizes)]), sizes, self._condition, a, b)

    def _size(self, a: Size, b: Size) -> Size | None:
        """None is a size that follows from the inputs' shapes, to be read from the result."""
        if a == b or any(map(is_count, (a, b, self._condition))):
            return counts.bounded(self.number(a, b))
        if symbols.visible(a) and symbols.visible(b):
            return symbols.select(self._condition, a, b)
        return None

    def number(self, a: Number, b: Number) -> Number:
        if a == b and symbols.visible(a):
            return a
        if symbols.visible(a) and symbols.visible(b):
            return symbols.select(self._condition, a, b)
        if (a, b) not in self._numbers:
            values = []
            for scope, number in zip(self._scopes, (a, b), strict=True):
                with builder().inside(scope):
                    values.append(scalar(number).value)
            bounds = ranges.hull(map(symbols.extremes, (a, b)))
            self._numbers[a, b] = joined = counts.read(self._output(values), bounds)
            if isinstance(joined, Sym):
                ledger().sides[joined] = a, b
        return self._numbers[a, b]

    def _output(self, values: Sequence[Value]) -> Value:
        for scope, value in zip(self._scopes, values, strict=True):
            scope.outputs.append(value)
        rank = values[0].rank if values[0].rank == values[1].rank else None
        self.outputs.append(Value(builder().scope, values[0].dtype, rank))
        return self.outputs[-1]
