"""LSTM, GRU and RNN. The inputs' share of the gates is one product, before the loop."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from modelkiln.targets.executorch.translation import flow
from modelkiln.targets.executorch.translation.call import Call, rule
from modelkiln.targets.executorch.translation.rules.indexing import picked
from modelkiln.targets.executorch.translation.rules.shapes import stacked
from modelkiln.targets.executorch.translation.values import Untranslatable, cast, eagerly, shape_of

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "Sigmoid": torch.sigmoid,
    "Tanh": torch.tanh,
    "Relu": torch.relu,
}
_DEFAULTS = {"LSTM": ["Sigmoid", "Tanh", "Tanh"], "GRU": ["Sigmoid", "Tanh"], "RNN": ["Tanh"]}


@rule("LSTM", "GRU", "RNN")
def recurrent(call: Call) -> tuple[Tensor, ...]:
    if call.has(7) or any(call.attribute(name) for name in ("clip", "input_forget", "layout")):
        raise Untranslatable(
            "peepholes, clipping, coupled gates and a batch-first layout are not supported"
        )
    ways = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
    runs = [_one_way(call, *way) for way in enumerate(ways[call.attribute("direction")])]
    outputs, *states = zip(*runs, strict=True)
    return stacked(outputs, 1), *map(stacked, states)


def _one_way(call: Call, way: int, backwards: bool) -> list[Tensor]:
    x, op, width = call[0], call.op, call.attribute("hidden_size")
    steps, batch, _ = shape_of(x)
    count = len(_DEFAULTS[op])
    names = call.attribute("activations", _DEFAULTS[op] * 2)[way * count :][:count]
    if unknown := set(names) - _ACTIVATIONS.keys():
        raise Untranslatable(f"the activation {min(unknown)} is not supported in a recurrent layer")
    are_known = all(call.constant(i) is not None for i in (1, 2, 3) if call.has(i))
    with eagerly() if are_known else nullcontext():
        inward, onward = call[1][way].clone(), call[2][way].t().contiguous()
        biases = call[3][way] if call.has(3) else inward.new_zeros(2 * inward.shape[0])
        own_bias, onward_bias = (half.clone() for half in biases.chunk(2))
    given = [call[i][way] if call.has(i) else x.new_zeros(batch, width) for i in (5, 6)]
    state = given[: 1 + (op == "LSTM")]
    lengths = cast(call[4], torch.int64) if call.has(4) else torch.full([batch], steps)
    cell = _Cell(call, [_ACTIVATIONS[name] for name in names])

    def step(iteration: Tensor, outputs: Tensor, *rest: Any) -> list[Tensor]:
        *old, gates, weight, bias, ends = rest
        at = -iteration + (gates.shape[0] - 1) if backwards else iteration
        new = cell.advanced(picked(gates, 0, at), weight, bias, old)
        is_live = (at < ends).unsqueeze(1)
        row = new[0].masked_fill(torch.logical_not(is_live), 0)
        outputs = torch.index_put(outputs, (at.reshape(1),), row.unsqueeze(0))
        kept = (torch.where(is_live, a, b) for a, b in zip(new, old, strict=True))
        return [iteration + 1 >= gates.shape[0], iteration + 1, outputs, *kept]

    start = [torch.zeros((), dtype=torch.int64), x.new_zeros(steps, batch, width), *state]
    operands = F.linear(x, inward, own_bias), onward, onward_bias, lengths
    return flow.repeat(step, start, operands)[1:]


class _Cell:
    def __init__(self, call: Call, activations: list[Callable[[Tensor], Tensor]]) -> None:
        self._op, self._activations = call.op, activations
        self._resets_last = call.attribute("linear_before_reset")

    def advanced(
        self, own: Tensor, weight: Tensor, bias: Tensor, old: list[Tensor]
    ) -> list[Tensor]:
        hidden, (gate, *others) = old[0], self._activations
        carried = torch.addmm(bias, hidden, weight)
        if self._op == "RNN":
            return [gate(own + carried)]
        if self._op == "LSTM":
            admit, show, keep, candidate = (own + carried).chunk(4, 1)
            memory = gate(keep) * old[1] + gate(admit) * others[0](candidate)
            return [gate(show) * others[1](memory), memory]
        update, reset, _ = gate(own + carried).chunk(3, 1)
        if self._resets_last:
            past = reset * carried.chunk(3, 1)[2]
        else:
            past = torch.addmm(bias, reset * hidden, weight).chunk(3, 1)[2]
        candidate = others[0](own.chunk(3, 1)[2] + past)
        return [candidate + update * (hidden - candidate)]
