"""Recurrent cells, and a Loop over time for the layers that ONNX's own operators cannot express."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from modelkiln.tensors import arrays
from modelkiln.tensors.builder import builder
from modelkiln.tensors.operators.linear_algebra import linear
from modelkiln.tensors.operators.registry import RULES
from modelkiln.tensors.tensor import Size, Tensor, emit_many, scalar, where, wrap

KINDS = ("lstm", "gru", "rnn_tanh", "rnn_relu")
State = Sequence[Tensor]
Map = Callable[[Tensor], Tensor]


def gates(x: Tensor, count: int, dim: int) -> list[Tensor]:
    width = x.shape[dim] // count
    return [arrays.narrow(x, dim, gate * width, width) for gate in range(count)]


@dataclass(frozen=True)
class Cell:
    """One direction of one layer, as its linear maps."""

    kind: str
    of_input: Map
    of_state: Map
    projection: Tensor | None = None

    @classmethod
    def plain(
        cls,
        kind: str,
        input_weight: Tensor,
        state_weight: Tensor,
        input_bias: Tensor | None = None,
        state_bias: Tensor | None = None,
        projection: Tensor | None = None,
    ) -> Cell:
        of_input = partial(linear, weight=input_weight, bias=input_bias)
        return cls(
            kind, of_input, partial(linear, weight=state_weight, bias=state_bias), projection
        )

    def step(self, seen: Tensor, state: State) -> State:
        """`seen` has been through `of_input`."""
        held = self.of_state(state[0])
        if self.kind == "lstm":
            write, keep, new, show = gates(seen + held, 4, -1)
            memory = keep.apply("Sigmoid") * state[1] + write.apply("Sigmoid") * new.apply("Tanh")
            shown = show.apply("Sigmoid") * memory.apply("Tanh")
            return shown if self.projection is None else linear(shown, self.projection), memory
        if self.kind == "gru":
            ours, theirs = gates(seen, 3, -1), gates(held, 3, -1)
            reset, keep = ((ours[gate] + theirs[gate]).apply("Sigmoid") for gate in (0, 1))
            new = (ours[2] + reset * theirs[2]).apply("Tanh")
            return [new + keep * (state[0] - new)]
        return [(seen + held).apply("Tanh" if self.kind == "rnn_tanh" else "Relu")]

    def once(self, x: Tensor, state: Tensor | State) -> Any:
        """With the state and the result as torch's own cells have them."""
        new = self.step(self.of_input(x), [state] if isinstance(state, Tensor) else state)
        return new[0] if isinstance(state, Tensor) else tuple(new)

    def run(
        self, x: Tensor, lengths: Tensor | None, start: State, backward: bool
    ) -> tuple[Tensor, State]:
        """Over [time, batch, features]: the output at each time, and the last state."""
        seen, count = self.of_input(x), x.shape[0]

        def iteration(number: Tensor, state: State) -> State:
            time = count - 1 - number if backward else number
            now = arrays.take(seen, 0, time)
            if lengths is None:
                return self.step(now, state)
            # Zeroed, so that an ended sequence does not widen a quantized cell's range.
            real = arrays.unsqueeze(time < lengths, 1)
            new = self.step(now, [where(real, part, 0.0) for part in state])
            return [where(real, a, b) for a, b in zip(new, state, strict=True)]

        outputs, end = _loop(count, start, iteration)
        if backward:
            outputs = arrays.take(outputs, 0, count - 1 - arrays.arange(count))
        if lengths is not None:
            real = arrays.unsqueeze(arrays.arange(count), 1) < lengths
            outputs = where(arrays.unsqueeze(real, 2), outputs, 0.0)
        return outputs, end


def _loop(
    count: Size, start: State, iteration: Callable[[Tensor, State], State]
) -> tuple[Tensor, State]:
    """The first part of the state after each iteration, stacked, and all of it after the last."""
    with builder().inside(builder().new_scope()) as body:
        number, going = builder().carried(torch.int64, 0), builder().carried(torch.bool, 0)
        new = iteration(
            wrap(number, []), [wrap(builder().carried(x.dtype), x.shape) for x in start]
        )
        body.outputs = [going, *(part.value for part in new), new[0].value]
    dtypes = [part.dtype for part in (*start, start[0])]
    *ends, stacked = emit_many("Loop", [scalar(count), scalar(True), *start], dtypes, body=body)
    state = [wrap(end, part.shape) for end, part in zip(ends, start, strict=True)]
    return wrap(stacked, [count, *start[0].shape]), state


def _cell(kind: str, x: Tensor, state: Tensor | State, *weights: Any) -> Any:
    return Cell.plain(kind, *weights).once(x, state)


RULES |= {f"{kind}_cell": partial(_cell, kind) for kind in KINDS}
