"""Recurrent layers, and packed sequences."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from modelkiln.tensors import arrays, symbols
from modelkiln.tensors.operators.activations import dropout
from modelkiln.tensors.operators.cells import Cell, State, gates
from modelkiln.tensors.operators.indexing import index, index_put
from modelkiln.tensors.operators.registry import RULES, rule
from modelkiln.tensors.operators.shapes import flatten
from modelkiln.tensors.symbols import Number
from modelkiln.tensors.tensor import Size, Tensor, emit_many, item, wrap

# The ONNX operator, and the place in torch's weights of each of its gates.
_FUSED = {"lstm": ("LSTM", (0, 3, 1, 2)), "gru": ("GRU", (1, 0, 2))}
_FUSED |= {"rnn_tanh": ("RNN", (0,)), "rnn_relu": ("RNN", (0,))}

Layer = Callable[[Tensor, Tensor | None, State], tuple[Tensor, State]]
"""From [time, batch, features], the lengths and the state, to the output and the new state."""
Unpack = Callable[[Sequence[Any], bool, int], Layer]
"""From one layer's parameters, whether it has biases and its number of directions."""


def _fused(
    kind: str, weights: Sequence[Tensor], ways: int, x: Tensor, lengths: Tensor | None, start: State
) -> tuple[Tensor, State]:
    (op, order), each, width = _FUSED[kind], len(weights) // ways, int(start[0].shape[-1])
    options: dict[str, Any] = {"hidden_size": width}
    options["direction"] = "bidirectional" if ways == 2 else "forward"
    if kind == "gru":
        options["linear_before_reset"] = 1
    if kind == "rnn_relu":
        options["activations"] = ["Relu"] * ways
    ordered = [arrays.cat([gates(w, len(order), 0)[gate] for gate in order]) for w in weights]
    forward, recurrence, *biases = (arrays.stack(ordered[part::each]) for part in range(each))
    inputs = [x, forward, recurrence, arrays.cat(biases, 1) if biases else None, lengths, *start]
    steps, *ends = emit_many(op, inputs, [x.dtype] * (1 + len(start)), **options)
    outputs = arrays.transpose(wrap(steps, [x.shape[0], ways, x.shape[1], width]), 1, 2)
    return flatten(outputs, 2), [wrap(end, start[0].shape) for end in ends]


def stepped(
    cells: Sequence[Cell], x: Tensor, lengths: Tensor | None, start: State
) -> tuple[Tensor, State]:
    """A layer of one cell for each direction."""
    runs = [
        cell.run(x, lengths, [arrays.take(part, 0, way) for part in start], backward=way == 1)
        for way, cell in enumerate(cells)
    ]
    outputs, ends = zip(*runs, strict=True)
    return arrays.cat(outputs, 2), [arrays.stack(part) for part in zip(*ends, strict=True)]


def _float_layer(kind: str, weights: Sequence[Tensor], has_biases: bool, ways: int) -> Layer:
    each = len(weights) // ways
    if each == (4 if has_biases else 2):
        return partial(_fused, kind, weights, ways)
    groups = (weights[way * each : (way + 1) * each] for way in range(ways))
    return partial(stepped, [replace(Cell.plain(kind, *g[:-1]), projection=g[-1]) for g in groups])


def _layers(
    unpack: Unpack,
    x: Tensor,
    lengths: Tensor | None,
    state: Tensor | State,
    parameters: Sequence[Any],
    has_biases: Number,
    layers: Number,
    dropout_p: Number,
    train: Number,
    bidirectional: Number,
) -> tuple[Tensor, ...]:
    ways, each, finals = 2 if bidirectional else 1, len(parameters) // layers, []
    states = [state] if isinstance(state, Tensor) else state
    for number in range(layers):
        layer = unpack(parameters[number * each : (number + 1) * each], bool(has_biases), ways)
        start = [arrays.narrow(part, 0, number * ways, ways) for part in states]
        x, end = layer(dropout(x, dropout_p, train and number), lengths, start)
        finals.append(end)
    return x, *(arrays.cat(column) for column in zip(*finals, strict=True))


def _padded(unpack: Unpack, x: Tensor, *rest: Any, **_: Any) -> tuple[Tensor, ...]:
    *arguments, batch_first = rest
    x = arrays.transpose(x, 0, 1) if batch_first else x
    result, *state = _layers(unpack, x, None, *arguments)
    return arrays.transpose(result, 0, 1) if batch_first else result, *state


def _packed(
    unpack: Unpack, data: Tensor, batch_sizes: Tensor, state: Any, *rest: Any, **_: Any
) -> tuple[Tensor, ...]:
    real = _real(batch_sizes, (state if isinstance(state, Tensor) else state[0]).shape[1])
    lengths = arrays.total(real, 0).to(torch.int32)
    result, *ends = _layers(unpack, _unpacked(data, real, 0), lengths, state, *rest)
    return index(result, [real]), *ends


def register(name: str, unpack: Unpack) -> None:
    RULES[f"{name}.input"] = partial(_padded, unpack)
    RULES[f"{name}.data"] = partial(_packed, unpack)


for _kind in _FUSED:
    register(_kind, partial(_float_layer, _kind))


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
