"""Loop. A tensor whose size changes from iteration to iteration is carried padded, with its count.

The body is walked again with more capacity, until what it returns fits what it was given. A size
that grows by at most `g` per iteration needs `g` for each iteration.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from typing import TYPE_CHECKING

import onnx_ir as ir
import torch

from modelkiln.graph.bounds import Interval
from modelkiln.repairs.context import RepairDeclined
from modelkiln.repairs.padding import counts
from modelkiln.repairs.padding.branches import number_in, value_of, with_numbers
from modelkiln.repairs.padding.call import Call
from modelkiln.repairs.padding.counts import capacity, is_count, ledger
from modelkiln.repairs.padding.iteration_bound import (
    Carried,
    assumed_iterations,
    highest_if,
    most_iterations,
)
from modelkiln.repairs.padding.values import Padded, fitted, inside, padded
from modelkiln.tensors import arrays, symbols
from modelkiln.tensors.builder import Node, Scope, Value, builder
from modelkiln.tensors.symbols import Number
from modelkiln.tensors.tensor import Size, Tensor, scalar, wrap

if TYPE_CHECKING:
    from modelkiln.repairs.padding.walker import Found, Walker

_MOST_WALKS = 16
_MOST_TRIED = 4096
_ENDLESS = 2**31 - 1
Axis = tuple[int, int]
"""Of a carried tensor: the tensor's position, and the axis."""


@dataclass
class _Varying:
    most: int
    least: int = 0
    widenings: int = 0
    growth: float | None = None
    """The growth per iteration that fits in `most`. Infinite if that is the spec's `pad_to`."""


@dataclass
class _Walk:
    scope: Scope
    iteration: Number
    counts: dict[Axis, Size]
    carried: list[Found]
    results: list[Found]
    go_on: Number
    was_cut: Number


def loop(walker: Walker, node: ir.Node, operands: Sequence[Found | None]) -> Sequence[Found]:
    limit, going, *given = operands
    trips = _number(node, limit, None)
    if trips is not None and symbols.extremes(trips)[0] >= _ENDLESS:
        trips = None
    start = [x for x in given if x is not None]
    return _Loop(walker, node, trips, _number(node, going, True), going is not None, start).emit()


def _number(node: ir.Node, x: Found | None, default: Number) -> Number:
    if x is None:
        return default
    if (number := number_in(x)) is None:
        raise Call(node, []).decline("its condition or its number of iterations is not one element")
    return number


@dataclass
class _Loop:
    walker: Walker
    node: ir.Node
    trips: Number | None
    going: Number
    has_condition: bool
    start: Sequence[Found]
    varying: dict[Axis, _Varying] = field(default_factory=dict)

    found_iterations: float = math.inf
    """The bound on the iterations that the last walk showed."""

    @property
    def most_iterations(self) -> float:
        given = math.inf if self.trips is None else max(symbols.extremes(self.trips)[1], 0)
        return self.found_iterations if math.isinf(given) else given

    def emit(self) -> Sequence[Found]:
        for _ in range(_MOST_WALKS):
            walk, assumed = self._walk(), self.most_iterations
            self.found_iterations = most_iterations(walk.go_on, self._numbers(walk))
            if math.isinf(self.most_iterations):
                iterations = assumed_iterations(self.trips, walk.go_on, self._numbers(walk))
                self.walker.assumed_limits[self.node] = iterations
            else:
                self.walker.assumed_limits.pop(self.node, None)
            if self.most_iterations > assumed:  # the capacity that it gave is void
                self.varying = {a: replace(v, growth=None) for a, v in self.varying.items()}
            if self._fits(walk) and self.most_iterations <= assumed:
                # Inside another loop, this may be a walk whose sizes are still too small.
                is_final = not any(scope.inputs for scope in builder().scopes[1:])
                is_sure = is_final and not ledger().may_cut
                if is_sure and self.trips is None and self.found_iterations < _ENDLESS:
                    self.walker.limits[self.node] = int(self.found_iterations)
                return self._finish(walk)
        raise Call(self.node, []).decline("the sizes that it carries have no bound")

    def _walk(self) -> _Walk:
        with builder().inside(builder().new_scope()) as scope:
            last = math.inf if self.trips is None else max(symbols.extremes(self.trips)[1] - 1, 1)
            iteration, going = (
                with_numbers(Padded(wrap(builder().carried(dtype, 0), []), (), spans=(span, span)))
                for dtype, span in ((torch.int64, Interval(0, last)), (torch.bool, Interval(1, 1)))
            )
            sizes = {
                axis: counts.read(
                    builder().carried(torch.int64, 0), (varying.least, max(varying.most, 2))
                )
                for axis, varying in self.varying.items()
            }
            carried = []
            for index, x in enumerate(self.start):
                value = builder().carried(value_of(x).dtype)
                carried.append(self._carried(index, value, sizes))
            body = self.node.attributes["body"].as_graph()
            if self.trips is not None:
                ledger().at_most[_number(self.node, iteration, 0)] = self.trips - 1
            go_on, *results = self.walker.walk(body, [iteration, going, *carried])
            condition = _number(self.node, go_on, True) if self.has_condition else True
            return _Walk(
                scope, number_in(iteration), sizes, carried, results, condition, counts.past_bound()
            )

    def _numbers(self, walk: _Walk) -> Iterator[Carried]:
        yield Carried(0, walk.iteration, walk.iteration + 1)
        for index, trio in enumerate(zip(self.start, walk.carried, walk.results, strict=False)):
            if all(symbols.kind_of(number_in(x)) is int for x in trio):
                yield Carried(*map(number_in, trio))
            sizes = [x.sizes for x in trio if isinstance(x, Padded)]
            for axis, column in enumerate(zip(*sizes, strict=False)):
                if (index, axis) in walk.counts and len(column) == len(trio):
                    yield Carried(*column)

    def _carried(self, index: int, value: Value, sizes: dict[Axis, Size]) -> Found:
        if not isinstance(x := self.start[index], Padded):
            value.is_sequence = x.is_sequence
            return value
        shape = tuple(sizes.get((index, axis), size) for axis, size in enumerate(x.sizes))
        return with_numbers(Padded(wrap(value, [*map(capacity, shape)]), shape))

    def _fits(self, walk: _Walk) -> bool:
        """If not, makes more capacity for the next walk."""
        fits = True
        for index, (first, x) in enumerate(zip(self.start, walk.results, strict=False)):
            if not (isinstance(first, Padded) and isinstance(x, Padded) and x.rank == first.rank):
                if isinstance(first, Padded) or (isinstance(x, Padded) and x.padded_axes):
                    raise Call(self.node, []).decline(
                        "the number of axes of a tensor that it carries is not known"
                    )
                continue
            for axis, (before, after) in enumerate(zip(first.sizes, x.sizes, strict=True)):
                if (index, axis) in walk.counts:
                    varying, count = self.varying[index, axis], walk.counts[index, axis]
                    least = int(
                        highest_if(self.going, -before) < 0 > highest_if(walk.go_on, -after)
                    )
                    fits &= least == varying.least  # 1 if it stops as soon as no row is left
                    varying.least = least
                    fits &= self._has_capacity(varying, counts.most(before), count, after)
                elif before != after and not self._stays(index, axis, before, after):
                    self.varying[index, axis], fits = _Varying(counts.most(before)), False
        return fits

    def _stays(self, index: int, axis: int, before: Size, after: Size) -> bool:
        """Whether two sizes that follow from the inputs' shapes are one, in other words."""
        if is_count(before) or is_count(after):
            return False
        outlines = ledger().context.sizes.outlines(self.node.outputs[index])
        return all(outline.size(axis) is not None for outline in outlines)

    def _has_capacity(self, varying: _Varying, first: int, count: Size, after: Size) -> bool:
        growth = counts.highest(after - count)
        if counts.most(after) <= varying.most or growth <= (varying.growth or 0):
            return True
        varying.widenings += 1
        needed, pad_to = first + growth * self.most_iterations, ledger().context.spec.pad_to
        if varying.widenings == 1:  # enough, if each iteration makes the tensor anew
            varying.most = counts.most(after)
        elif varying.growth is None and needed <= (pad_to or _ENDLESS):
            varying.most, varying.growth = int(needed), growth
        elif varying.growth is None and varying.most < (pad_to or _MOST_TRIED):
            varying.most *= 8  # the condition may be on this size, and show only with more capacity
        else:
            varying.most, varying.growth = max(self._pad_to(), first), math.inf
        return False

    def _pad_to(self) -> int:
        if (pad_to := ledger().context.spec.pad_to) is None:
            reason = "A tensor grows in this loop, and nothing bounds it. Give `pad_to`."
            raise RepairDeclined(reason, setting="pad_to")
        return pad_to

    def _finish(self, walk: _Walk) -> Sequence[Found]:
        go_on = walk.go_on
        ends, pieces = walk.results[: len(self.start)], walk.results[len(self.start) :]
        is_counted = is_count(self.trips) or self.trips is None
        runs_out = go_on is True and self.going is True and self.trips is not None
        iterations = symbols.maximum(self.trips, 0) if runs_out else None
        collects = bool(pieces) and (is_counted or not runs_out)
        if self.varying or is_count(self.trips) or collects:
            is_padded = any(isinstance(x, Padded) and x.padded_axes for x in self.start)
            self.walker.note_rewritten(self.node, is_source=not is_padded)
        state = _State(walk.scope)
        sizes = {
            axis: self._carry_count(state, walk, axis, ends, iterations) for axis in self.varying
        }
        results = [self._carry(state, walk, i, x, sizes) for i, x in enumerate(ends)]
        if collects:
            results += self._collected(state, walk, pieces, iterations)
        was_cut = state.flag(walk.was_cut, *self._cuts(walk, ends))
        if not collects:
            results += [
                self._stacked(state, x, iterations, old)
                for x, old in zip(pieces, self.node.outputs[len(ends) :], strict=True)
            ]
        # TensorRT takes the number of iterations from shapes, so a count becomes a condition.
        going: Number = self.going
        limit: Number = self.trips
        if limit is None and self.found_iterations < _ENDLESS:
            limit = int(self.found_iterations)
        if is_count(self.trips):
            going, go_on = (
                symbols.both(going, limit > 0),
                symbols.both(go_on, walk.iteration + 1 < limit),
            )
            limit = None if math.isinf(self.most_iterations) else int(self.most_iterations)
        state.emit(
            limit, going if go_on is True else symbols.both(going, ledger().is_wanted), go_on
        )
        counts.note_past_bound(was_cut)
        found = [result() for result in results]
        return [with_numbers(x) if isinstance(x, Padded) else x for x in found]

    def _cuts(self, walk: _Walk, ends: Sequence[Found]) -> list[Number]:
        return [
            x.sizes[axis] > varying.most
            for (index, axis), varying in self.varying.items()
            if varying.growth == math.inf and isinstance(x := ends[index], Padded)
        ]

    def _carry_count(
        self,
        state: _State,
        walk: _Walk,
        where: Axis,
        ends: Sequence[Found],
        iterations: Size | None,
    ) -> Size:
        (index, axis), varying = where, self.varying[where]
        first, last = self.start[index], ends[index]
        assert isinstance(first, Padded)
        assert isinstance(last, Padded)
        with builder().inside(walk.scope):
            after = scalar(symbols.minimum(last.sizes[axis], varying.most))
        value = state.carry(scalar(first.sizes[axis]).value, after.value, 0)
        growth = last.sizes[axis] - walk.counts[where]
        if iterations is not None and symbols.visible(growth) and varying.growth != math.inf:
            return first.sizes[axis] + growth * iterations
        return counts.read(value, (0, varying.most))

    def _carry(
        self, state: _State, walk: _Walk, index: int, last: Found, sizes: dict[Axis, Size]
    ) -> _Later:
        first = self.start[index]
        if not (isinstance(first, Padded) and isinstance(last, Padded)):
            value = state.carry(value_of(first), value_of(last), None)
            value.is_sequence = value_of(first).is_sequence
            return lambda: value
        capacities = {axis: capacity(size) for (i, axis), size in walk.counts.items() if i == index}
        shape = [capacities.get(axis, length) for axis, length in enumerate(first.tensor.shape)]
        with builder().inside(walk.scope):
            after = fitted(
                last.tensor, [capacities.get(a, n) for a, n in enumerate(last.tensor.shape)]
            )
        value = state.carry(fitted(first.tensor, shape).value, after.value, first.rank)
        final = [sizes.get((index, axis), size) for axis, size in enumerate(first.sizes)]
        return lambda: padded(wrap(value, shape), final)

    def _piece(self, x: Found) -> Padded:
        if not isinstance(x, Padded) or not all(map(symbols.visible, x.sizes)):
            raise Call(self.node, []).decline(
                "it stacks tensors whose sizes are computed inside the loop"
            )
        return x

    def _stacked(self, state: _State, x: Found, iterations: Size, old: ir.Value) -> _Later:
        value = state.stack(value_of(x))
        if isinstance(x, Padded) and (x.padded_axes or all(map(symbols.visible, x.sizes))):
            piece = self._piece(x)
            return lambda: padded(
                wrap(value, [iterations, *piece.tensor.shape]), [iterations, *piece.sizes]
            )
        return partial(self.walker.plain, value, old)

    def _collected(
        self, state: _State, walk: _Walk, pieces: Sequence[Found], iterations: Size | None
    ) -> list[_Later]:
        """What a loop of unknown length stacks is written into rows that are made before it."""
        length = max(
            int(self.most_iterations) if self.most_iterations < _ENDLESS else self._pad_to(), 1
        )
        if iterations is None:
            with builder().inside(walk.scope):
                builder().carried(torch.int64, 0)
                done = scalar(walk.iteration + 1)
            value = state.carry(scalar(0).value, done.value, 0)
            iterations = counts.read(value, (0, max(self.most_iterations, 1)))
        found: list[_Later] = []
        for x in map(self._piece, pieces):
            shape = [length, *x.tensor.shape]
            with builder().inside(walk.scope):
                before = wrap(builder().carried(x.dtype), shape)
                row = arrays.flat(inside(scalar(walk.iteration), length))
                after = arrays.put(before, 0, row, arrays.unsqueeze(x.tensor, 0))
            rows = wrap(state.carry(arrays.full(shape, 0, x.dtype).value, after.value, None), shape)
            found.append(partial(_cut, rows, [iterations, *x.sizes]))
        return found


def _cut(rows: Tensor, sizes: Sequence[Size]) -> Padded:
    return padded(rows, [counts.capped(sizes[0], rows.shape[0]), *sizes[1:]])


_Later = Callable[[], "Found"]
"""A result, which can be read only once the Loop is in the graph."""


@dataclass
class _State:
    """The Loop's inputs and outputs, in the order of its body's inputs."""

    scope: Scope
    first: list[Value] = field(default_factory=list)
    results: list[Value] = field(default_factory=list)

    def carry(self, first: Value, after: Value, rank: int | None) -> Value:
        self.first.append(first)
        return self.stack(after, rank)

    def stack(self, piece: Value, rank: int | None = None) -> Value:
        self.scope.outputs.append(piece)
        self.results.append(Value(builder().scope, piece.dtype, rank))
        return self.results[-1]

    def flag(self, *conditions: Number) -> Number:
        """Whether any of them held in any iteration."""
        if (condition := reduce(symbols.either, conditions)) is False:
            return False
        with builder().inside(self.scope):
            after = wrap(builder().carried(torch.bool), []) | scalar(condition)
        return counts.read(self.carry(scalar(False).value, after.value, 0), (0, 1))

    def emit(self, limit: Number | None, going: Number, go_on: Number) -> None:
        with builder().inside(self.scope):
            self.scope.outputs.insert(0, scalar(go_on).value)
        inputs = [None if limit is None else scalar(limit).value, scalar(going).value, *self.first]
        node = Node("Loop", inputs, self.results, {"body": self.scope}, builder().site)
        builder().scope.nodes.append(node)
