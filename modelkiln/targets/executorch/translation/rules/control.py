"""If and Loop. What is decided in advance is written out, since XNNPACK takes nothing inside."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing

from modelkiln.graphs import subgraphs
from modelkiln.targets.executorch.translation import flow
from modelkiln.targets.executorch.translation.call import Call, rule
from modelkiln.targets.executorch.translation.ranges import bounds_of, holds, most
from modelkiln.targets.executorch.translation.rules.shapes import narrowed
from modelkiln.targets.executorch.translation.values import (
    Constant,
    NoBound,
    Size,
    Symbolic,
    Untranslatable,
    Value,
    each,
    is_fixed,
    shape_of,
    symbolic,
    tensor_of,
)

_MOST_WRITTEN_OUT = 600
"""Nodes. Lowering takes time for each."""
_ENDLESS = 2**31 - 1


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
    return [value] if isinstance(value, Tensor) else []


def _rebuilt(value: Value, given: Iterator[Any]) -> Value:
    if isinstance(value, list):
        return [_rebuilt(item, given) for item in value]
    if isinstance(value, Symbolic):
        return Symbolic(each(lambda _: next(given), value.array), value.dtype, value.per)
    return next(given) if isinstance(value, Tensor) else value


def _tensors(values: Sequence[Value]) -> list[Tensor]:
    if any(isinstance(value, list) for value in values):
        raise Untranslatable("the length of a list of tensors is not known in advance")
    return [tensor_of(value) for value in values]


def _truth(value: Value) -> bool | None:
    return bool(value.array.item()) if isinstance(value, Constant) else None


@rule("If")
def if_(call: Call) -> tuple[Value, ...]:
    closure, sides = _Closure(call), (call.get("then_branch"), call.get("else_branch"))
    if (truth := _truth(call.value(0))) is not None:
        return tuple(call.scope.run(sides[not truth], closure.values))

    def side(graph: ir.Graph) -> flow.Step:
        return lambda *operands: _tensors(call.scope.run(graph, closure.inside(operands)))

    return tuple(flow.branch(call[0], side(sides[0]), side(sides[1]), closure.operands))


@rule("Loop")
def loop(call: Call) -> tuple[Value, ...]:
    return tuple(_Loop(call).results())


class _Loop:
    def __init__(self, call: Call) -> None:
        self._call, self._closure = call, _Closure(call)
        self._body: ir.Graph = call.get("body")
        self._going = call.value(1) if call.has(1) else symbolic(1, torch.bool)
        self._state = [call.value(index) for index in range(2, len(call.node.inputs))]
        self._turns: Size = most(call.sizes(0, [_ENDLESS])[0], 0)
        self._stacks = len(self._body.outputs) - 1 - len(self._state)

    def results(self) -> list[Value]:
        if _truth(self._going) is False:
            self._turns = 0
        if is_fixed(self._turns) and self._turns and _truth(self._going) and self._never_breaks():
            is_short = self._turns * self._body.num_nodes() <= _MOST_WRITTEN_OUT
            if is_short or any(isinstance(value, list) for value in self._state):
                return self._written_out()
        return [*self._repeated()]

    def _never_breaks(self) -> bool:
        going = self._body.outputs[0]
        while (node := going.producer()) and node.op_type == "Identity" and node.inputs[0]:
            going = node.inputs[0]
        known = self._call.scope.values.get(going)
        is_true = known is not None and _truth(known)
        return bool(is_true or going is self._body.inputs[1] or not self._call.has(1))

    def _turn(
        self, around: dict[ir.Value, Value], turn: Value, state: Sequence[Value]
    ) -> list[Value]:
        given = zip(self._body.inputs, (turn, symbolic(1, torch.bool), *state), strict=True)
        return self._call.scope.run(self._body, around | dict(given))

    def _written_out(self) -> list[Value]:
        state, rows = self._state, []
        for turn in range(self._turns):
            _, *results = self._turn(self._closure.values, symbolic(turn), state)
            state, row = results[: len(state)], results[len(state) :]
            rows.append(_tensors(row))
        return [*state, *(torch.stack(column) for column in zip(*rows, strict=True))]

    def _repeated(self) -> list[Tensor]:
        carried, breaks = len(self._state), not self._never_breaks()
        start = [torch.zeros((), dtype=torch.int64), *_tensors(self._state), *self._empty_stacks()]
        limit = torch.scalar_tensor(self._turns, dtype=torch.int64)
        if is_fixed(self._turns) and self._turns >= _ENDLESS:
            limit = torch.full((), torch.iinfo(torch.int64).max)

        def step(turn: Tensor, *given: Any) -> list[Tensor]:
            state, stacks = given[:carried], given[carried : len(start) - 1]
            last, *operands = given[len(start) - 1 :]
            going, *new = _tensors(self._turn(self._closure.inside(operands), turn, state))
            rows = zip(stacks, new[carried:], strict=True)
            filled = [torch.index_put(s, (turn.reshape(1),), row.unsqueeze(0)) for s, row in rows]
            stop = turn + 1 >= last
            if breaks:
                stop = torch.logical_or(stop, torch.logical_not(going.reshape(())))
            return [stop, turn + 1, *new[:carried], *filled]

        def run(*given: Any) -> list[Tensor]:
            return flow.repeat(step, given[: len(start)], given[len(start) :])

        operands = [*start, limit, *self._closure.operands]
        if (begins := _truth(self._going)) and holds(self._turns > 0):
            count, *results = run(*operands)
        else:
            enters = torch.logical_and(tensor_of(self._going).reshape(()), limit > 0)
            count, *results = flow.branch(enters, run, lambda *given: given[: len(start)], operands)
        if self._stacks and (breaks or not begins):
            taken: Size = count.item()
            torch._check(taken >= 0)
            torch._check(taken <= int(bounds_of(self._turns)[1]))
            results[carried:] = [narrowed(stack, 0, 0, taken) for stack in results[carried:]]
        return results

    def _empty_stacks(self) -> list[Tensor]:
        if not self._stacks:
            return []
        if bounds_of(self._turns)[1] >= _ENDLESS:
            raise NoBound("it keeps a result of each turn, and its turns have no bound")
        with disable_proxy_modes_tracing():
            turn = torch.zeros((), dtype=torch.int64)
            results = self._turn(self._closure.values, turn, _tensors(self._state))
            rows = _tensors(results[-self._stacks :])
        return [torch.zeros([self._turns, *shape_of(row)], dtype=row.dtype) for row in rows]
