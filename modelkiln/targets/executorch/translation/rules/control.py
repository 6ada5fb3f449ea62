"""If and Loop. What is decided in advance is written out, since XNNPACK takes nothing inside."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor
from torch._guards import detect_fake_mode
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing

from modelkiln.graph.bounds import Interval
from modelkiln.graph.graphs import behind_identities, subgraphs
from modelkiln.graph.size_arithmetic import each
from modelkiln.targets.executorch.translation import flow, size_scopes
from modelkiln.targets.executorch.translation.call import Call, rule
from modelkiln.targets.executorch.translation.loop_state import (
    UNKNOWN_LENGTH,
    Carrier,
    end_of,
    join_of,
)
from modelkiln.targets.executorch.translation.ranges import bounds_of, holds, most
from modelkiln.targets.executorch.translation.rules.shapes import narrowed, stacked
from modelkiln.targets.executorch.translation.values import (
    Constant,
    Joined,
    NoBound,
    Size,
    Symbolic,
    Untranslatable,
    Value,
    is_fixed,
    read_size,
    shape_of,
    symbolic,
    tensor_of,
)

_MOST_WRITTEN_OUT = 600
"""Nodes. Lowering takes time for each."""
_MANY, _ENDLESS = 2**31 - 1, 2**63 - 1


class _Closure:
    """What the node's graphs use from around them, as operands."""

    def __init__(self, call: Call) -> None:
        inner = [graph for top in subgraphs(call.node) for graph in (top, *top.subgraphs())]
        used = (v for g in inner for v in (*(v for n in g for v in n.inputs), *g.outputs))
        known = call.scope.values
        self.values = {
            value: known[value] for value in used if value is not None and value in known
        }
        self.operands = [part for value in self.values.values() for part in _parts(value)]

    def inside(self, operands: Sequence[Any]) -> dict[ir.Value, Value]:
        given = iter(operands)
        return {key: _rebuilt(value, given) for key, value in self.values.items()}


def _parts(value: Value) -> list[Any]:
    if isinstance(value, list):
        return [part for item in value for part in _parts(item)]
    if isinstance(value, Symbolic):
        return list(value.array.flat)
    if isinstance(value, Joined):
        return [value.whole]
    return [value] if isinstance(value, Tensor) else []


def _rebuilt(value: Value, given: Iterator[Any]) -> Value:
    if isinstance(value, list):
        return [_rebuilt(item, given) for item in value]
    if isinstance(value, Symbolic):
        return Symbolic(each(lambda _: next(given), value.array), value.dtype, value.per)
    if isinstance(value, Joined):
        return Joined(next(given), value.join)
    return next(given) if isinstance(value, Tensor) else value


def _tensors(values: Sequence[Value]) -> list[Tensor]:
    if any(isinstance(value, list) for value in values):
        raise Untranslatable(UNKNOWN_LENGTH)
    return [tensor_of(value) for value in values]


def _truth(value: Value) -> bool | None:
    return bool(value.array.item()) if isinstance(value, Constant) else None


@rule("If")
def if_(call: Call) -> tuple[Value, ...]:
    closure, sides = _Closure(call), (call.attribute("then_branch"), call.attribute("else_branch"))
    if (truth := _truth(call.value(0))) is not None:
        return tuple(call.scope.run(sides[not truth], closure.values))

    def run(graph: ir.Graph, *operands: Any) -> list[Tensor]:
        with size_scopes.isolated(call.node, operands, closure.operands) as given:
            return _tensors(call.scope.run(graph, closure.inside(given)))

    then, otherwise = (partial(run, graph) for graph in sides)
    return tuple(flow.branch(call[0], then, otherwise, closure.operands))


@rule("Loop")
def loop(call: Call) -> tuple[Value, ...]:
    return tuple(_Loop(call).results())


class _Loop:
    def __init__(self, call: Call) -> None:
        self._call, self._closure = call, _Closure(call)
        self._body: ir.Graph = call.attribute("body")
        self._going = call.value(1) if call.has(1) else symbolic(1, torch.bool)
        self._state = [call.value(index) for index in range(2, len(call.node.inputs))]
        self._iterations: Size = most(call.sizes(0, [_ENDLESS])[0], 0)
        self._most_iterations = bounds_of(self._iterations)[1]
        if self._most_iterations >= _MANY:
            self._most_iterations = math.inf
        self._is_entered = bool(_truth(self._going)) and holds(self._iterations > 0)
        self._is_counted = bool(_truth(self._going)) and self._never_breaks()

    def results(self) -> list[Value]:
        may_write_out = (
            self._is_counted and is_fixed(self._iterations) and 0 < self._iterations < _MANY
        )
        if may_write_out and self._iterations * self._body.num_nodes() <= _MOST_WRITTEN_OUT:
            return self._written_out()
        try:
            carriers, stacks = self._planned()
        except Untranslatable:
            if may_write_out:
                return self._written_out()
            raise
        return self._repeated(carriers, stacks)

    def _never_breaks(self) -> bool:
        going = behind_identities(self._body.outputs[0])
        known = self._call.scope.values.get(going)
        is_true = known is not None and _truth(known)
        return bool(is_true or going is self._body.inputs[1] or not self._call.has(1))

    def _iteration(
        self, around: dict[ir.Value, Value], iteration: Value, state: Sequence[Value]
    ) -> list[Value]:
        given = zip(self._body.inputs, (iteration, symbolic(1, torch.bool), *state), strict=True)
        bounds = {self._body.inputs[0]: Interval(0, max(self._most_iterations - 1, 0))}
        return self._call.scope.run(self._body, around | dict(given), bounds)

    def _turn_on(
        self, operands: Sequence[Any], iteration: Value, state: list[Value]
    ) -> list[Value]:
        """Runs an iteration that is traced once. A loop that may not be entered is a branch."""
        if self._is_entered:
            return self._iteration(self._closure.inside(operands), iteration, state)
        outer = [*self._closure.operands, *_parts(self._state)]
        with size_scopes.isolated(self._call.node, [*_parts(state), *operands], outer) as own:
            given = iter(own)
            state = [_rebuilt(value, given) for value in state]
            return self._iteration(self._closure.inside(list(given)), iteration, state)

    def _written_out(self) -> list[Value]:
        state, rows = self._state, []
        for iteration in range(self._iterations):
            _, *results = self._iteration(self._closure.values, symbolic(iteration), state)
            state, row = results[: len(state)], results[len(state) :]
            rows.append(_tensors(row))
        return [*state, *(stacked(column) for column in zip(*rows, strict=True))]

    def _planned(self) -> tuple[list[Carrier], list[Tensor]]:
        """From an unrecorded iteration: how each state is carried, and the stacks' capacity."""
        state: list[Value] = [x if isinstance(x, list) else tensor_of(x) for x in self._state]
        mode: Any = detect_fake_mode()
        with disable_proxy_modes_tracing(), mode.shape_env.ignore_fresh_unbacked_symbols():
            iteration = torch.empty((), dtype=torch.int64)
            _, *after = self._turn_on(self._closure.operands, iteration, state)
            joins = [join_of(output) for output in self._call.node.outputs]
            ends = [end_of(*pair) for pair in zip(after, joins, strict=True)]
        columns = zip(state, ends, joins, strict=False)
        carriers = [Carrier.between(a, b, self._most_iterations, join) for a, b, join in columns]
        rows = ends[len(state) :]
        if rows and self._most_iterations == math.inf:
            raise NoBound(
                "it keeps a result of each iteration, and the number of iterations has no bound"
            )
        return carriers, [
            torch.zeros([self._iterations, *shape_of(x)], dtype=x.dtype) for x in rows
        ]

    def _repeated(self, carriers: list[Carrier], stacks: list[Tensor]) -> list[Value]:
        start = [torch.zeros((), dtype=torch.int64), *stacks]
        start += [part for carrier in carriers for part in carrier.packed(carrier.start)]

        def step(iteration: Tensor, *operands: Any) -> list[Tensor]:
            given = iter(operands)
            old = [next(given) for _ in stacks]
            state, last = [carrier.unpacked(given) for carrier in carriers], next(given)
            going, *new = self._turn_on(list(given), iteration, state)
            rows = zip(old, _tensors(new[len(carriers) :]), strict=True)
            filled = [
                torch.index_put(s, (iteration.reshape(1),), row.unsqueeze(0)) for s, row in rows
            ]
            stop = (following := iteration + 1) >= last
            if not self._never_breaks():
                stop = torch.logical_or(stop, torch.logical_not(tensor_of(going).reshape(())))
            parts = (part for c, x in zip(carriers, new, strict=False) for part in c.packed(x))
            return [stop, following, *filled, *parts]

        def run(*given: Any) -> list[Tensor]:
            return flow.repeat(step, given[: len(start)], given[len(start) :])

        limit = torch.scalar_tensor(self._iterations, dtype=torch.int64)
        operands = [*start, limit, *self._closure.operands]
        if self._is_entered:
            count, *results = run(*operands)
        else:
            enters = torch.logical_and(tensor_of(self._going).reshape(()), limit > 0)
            count, *results = flow.branch(enters, run, lambda *given: given[: len(start)], operands)
        filled, rest = results[: len(stacks)], iter(results[len(stacks) :])
        if stacks and not self._is_counted:
            taken = read_size(count, 0, self._most_iterations)
            filled = [narrowed(stack, 0, 0, taken) for stack in filled]
        # Where the length of a list follows from the iterations, XNNPACK can take what comes after.
        is_even = self._is_counted and all(c.join or not c.capacities for c in carriers)
        return [
            *(c.unpacked(rest, self._iterations if is_even else None) for c in carriers),
            *filled,
        ]
