"""Recurrent layers, their cells, and packed sequences."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from modelkiln.export.lifter import arrays, symbols
from modelkiln.export.lifter.errors import NoRule
from modelkiln.export.lifter.rules.activations import dropout
from modelkiln.export.lifter.rules.indexing import index, index_put
from modelkiln.export.lifter.rules.linear_algebra import linear
from modelkiln.export.lifter.rules.registry import RULES, rule
from modelkiln.export.lifter.rules.shapes import flatten
from modelkiln.export.lifter.symbols import Number
from modelkiln.export.lifter.tensor import Size, Tensor, emit_many, item, wrap

# The ONNX operator, and the place in torch's weights of each of its gates.
_KINDS = {"lstm": ("LSTM", (0, 3, 1, 2)), "gru": ("GRU", (1, 0, 2))}
_KINDS |= {"rnn_tanh": ("RNN", (0,)), "rnn_relu": ("RNN", (0,))}


def _gates(x: Tensor, count: int, dim: int) -> list[Tensor]:
    width = x.shape[dim] // count
    return [arrays.narrow(x, dim, gate * width, width) for gate in range(count)]


def _layers(
    kind: str,
    x: Tensor,
    lengths: Tensor | None,
    state: Tensor | Sequence[Tensor],
    weights: Sequence[Tensor],
    has_biases: Number,
    layers: Number,
    dropout_p: Number,
    train: Number,
    bidirectional: Number,
) -> tuple[Tensor, ...]:
    (op, order), ways, each = _KINDS[kind], 2 if bidirectional else 1, 4 if has_biases else 2
    if len(weights) != layers * ways * each:
        raise NoRule("it has projections")
    states = [state] if isinstance(state, Tensor) else state
    options: dict[str, Any] = {"hidden_size": int(states[0].shape[-1])}
    options["direction"] = "bidirectional" if bidirectional else "forward"
    if kind == "gru":
        options["linear_before_reset"] = 1
    if kind == "rnn_relu":
        options["activations"] = ["Relu"] * ways
    ordered = [arrays.cat([_gates(w, len(order), 0)[gate] for gate in order]) for w in weights]
    finals = []
    for layer in range(layers):
        own = ordered[layer * ways * each : (layer + 1) * ways * each]
        forward, recurrence, *biases = (arrays.stack(own[part::each]) for part in range(each))
        starts = [arrays.narrow(start, 0, layer * ways, ways) for start in states]
        inputs = [
            dropout(x, dropout_p, train and layer),
            forward,
            recurrence,
            arrays.cat(biases, 1) if biases else None,
        ]
        steps, *ends = emit_many(
            op, [*inputs, lengths, *starts], [x.dtype] * (1 + len(starts)), **options
        )
        finals.append([wrap(end, starts[0].shape) for end in ends])
        x = flatten(
            arrays.transpose(
                wrap(steps, [x.shape[0], ways, x.shape[1], options["hidden_size"]]), 1, 2
            ),
            2,
        )
    return x, *(arrays.cat(list(column)) for column in zip(*finals, strict=True))


def _padded(kind: str, x: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    *arguments, batch_first = rest
    result, *state = _layers(
        kind, arrays.transpose(x, 0, 1) if batch_first else x, None, *arguments
    )
    return arrays.transpose(result, 0, 1) if batch_first else result, *state


def _packed(
    kind: str, data: Tensor, batch_sizes: Tensor, state: Any, *rest: Any
) -> tuple[Tensor, ...]:
    real = _real(batch_sizes, (state if isinstance(state, Tensor) else state[0]).shape[1])
    lengths = arrays.total(real, 0).to(torch.int32)
    result, *ends = _layers(kind, _unpacked(data, real, 0), lengths, state, *rest)
    return index(result, [real]), *ends


for _kind in _KINDS:
    RULES[f"{_kind}.input"], RULES[f"{_kind}.data"] = (
        partial(_padded, _kind),
        partial(_packed, _kind),
    )


def _real(batch_sizes: Tensor, batch: Size) -> Tensor:
    """As [time, batch]."""
    return arrays.arange(batch) < arrays.unsqueeze(batch_sizes, 1)


def _unpacked(data: Tensor, real: Tensor, filler: Number) -> Tensor:
    return index_put(arrays.full([*real.shape, *data.shape[1:]], filler, data.dtype), [real], data)


@rule("_pack_padded_sequence")
def pack(x: Tensor, lengths: Tensor, batch_first: Number) -> tuple[Tensor, Tensor]:
    x, longest = arrays.transpose(x, 0, 1) if batch_first else x, item(arrays.take(lengths, 0, 0))
    real = arrays.unsqueeze(arrays.arange(longest), 1) < lengths
    return index(arrays.narrow(x, 0, 0, longest), [real]), arrays.total(real, 1)


@rule("_pad_packed_sequence")
def pad_packed(
    data: Tensor, batch_sizes: Tensor, batch_first: Number, filler: Number, length: Size
) -> tuple[Tensor, Tensor]:
    extra = symbols.maximum(length - batch_sizes.shape[0], 0)
    real = _real(arrays.pad(batch_sizes, [(0, extra)]), item(arrays.take(batch_sizes, 0, 0)))
    padded = _unpacked(data, real, filler)
    return arrays.transpose(padded, 0, 1) if batch_first else padded, arrays.total(real, 0)


@rule("lstm_cell")
def lstm_cell(x: Tensor, state: Sequence[Tensor], *weights: Any) -> tuple[Tensor, Tensor]:
    summed = linear(x, *weights[::2]) + linear(state[0], *weights[1::2])
    write, keep, new, show = _gates(summed, 4, -1)
    cell = keep.apply("Sigmoid") * state[1] + write.apply("Sigmoid") * new.apply("Tanh")
    return show.apply("Sigmoid") * cell.apply("Tanh"), cell


@rule("gru_cell")
def gru_cell(x: Tensor, state: Tensor, *weights: Any) -> Tensor:
    seen, held = (
        _gates(linear(x, *weights[::2]), 3, -1),
        _gates(linear(state, *weights[1::2]), 3, -1),
    )
    reset, keep = ((seen[gate] + held[gate]).apply("Sigmoid") for gate in (0, 1))
    new = (seen[2] + reset * held[2]).apply("Tanh")
    return new + keep * (state - new)


def _plain_cell(op: str, x: Tensor, state: Tensor, *weights: Any) -> Tensor:
    return (linear(x, *weights[::2]) + linear(state, *weights[1::2])).apply(op)


RULES |= {
    "rnn_tanh_cell": partial(_plain_cell, "Tanh"),
    "rnn_relu_cell": partial(_plain_cell, "Relu"),
}
