"""Follows the small tensors that hold sizes as symbols, so that equal counts are seen to be so."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from modelkiln.repairs.padding import counts
from modelkiln.repairs.padding.call import Call
from modelkiln.repairs.padding.values import Padded
from modelkiln.tensors import arrays, symbols
from modelkiln.tensors.symbols import Number, Sym, known

MOST = 16
"""Elements: two for each axis of a Pad."""
_MOST_TERMS = 128
_WHOLE = (torch.int64, torch.int32, torch.bool)


def _divide(a: Number, b: Number) -> Number:
    if float in (symbols.kind_of(a), symbols.kind_of(b)):
        return a / b if known(b > 0) else None
    return a // b if known(a >= 0) and known(b > 0) else None


def _multiply(a: Number, b: Number) -> Number:
    terms = [len(x.args) if isinstance(x, Sym) and x.op == "sum" else 1 for x in (a, b)]
    is_large = any(2**62 < abs(end) < np.inf for x in (a, b) for end in symbols.extremes(x))
    return None if is_large or terms[0] * terms[1] > _MOST_TERMS else a * b


_EACH: dict[str, Callable[..., Number]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": _multiply,
    "Div": _divide,
    "Mod": lambda a, b: a % b if known(a >= 0) and known(b > 0) else None,
    "Neg": operator.neg,
    "Floor": lambda a: symbols.function("floor", a),
    "Min": lambda *all_: reduce(counts.smaller, all_),
    "Max": lambda *all_: reduce(counts.larger, all_),
    "Less": operator.lt,
    "LessOrEqual": operator.le,
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
    "Equal": symbols.equal,
    "Not": symbols.negation,
    "And": symbols.both,
    "Or": symbols.either,
    "Where": symbols.select,
}
_CASTS = {torch.bool: symbols.to_bool, torch.int64: symbols.to_int, torch.float64: symbols.to_float}


def as_array(numbers: list[Number], shape: tuple[int, ...]) -> NDArray[Any]:
    array = np.empty(len(numbers), object)
    for index, number in enumerate(numbers):
        array[index] = number
    return array.reshape(shape)


def may_hold_sizes(x: Padded) -> bool:
    """Python computes sizes from shapes in float64 too, and only there is it exact to follow."""
    is_exact = x.dtype in _WHOLE or (x.dtype == torch.float64 and not x.from_data)
    return is_exact and arrays.is_static(*x.sizes) and x.tensor.numel <= MOST


def computed(call: Call, result: Padded) -> NDArray[Any] | None:
    """From the operands' symbols. None if this operator is not followed."""
    if any(x.numbers is None for x in call.given) or not call.given:
        return None
    given = [x.numbers for x in call.given if x.numbers is not None]
    if (each := _CASTS.get(result.dtype) if call.op == "Cast" else _EACH.get(call.op)) is not None:
        spread = [np.broadcast_to(array, result.sizes).flat for array in given]
        found = [each(*row) for row in zip(*spread, strict=True)]
        return None if any(n is None for n in found) else as_array(found, result.sizes)
    if call.op in ("Identity", "Reshape", "Squeeze", "Unsqueeze", "Flatten"):
        return given[0].reshape(result.sizes)
    if call.op == "Concat":
        return np.concatenate(given, call.axis())
    if call.op == "Expand":
        return np.broadcast_to(given[0], result.sizes)
    if call.op == "ReduceProd" and result.tensor.numel == 1:
        return as_array([symbols.product(given[0].flat)], result.sizes)
    if given[0].ndim != 1 or any(isinstance(n, Sym) for array in given[1:] for n in array.flat):
        return None
    line, rest = list(given[0]), [list(array.flat) for array in given[1:]]
    if call.op == "Gather" and all(-len(line) <= index < len(line) for index in rest[0]):
        return as_array([line[index] for index in rest[0]], result.sizes)
    if call.op == "Slice" and (call.ints(4) or [1]) == [1]:
        return as_array(line[rest[0][0] : rest[1][0]], result.sizes)
    return None


def read(x: Padded) -> NDArray[Any] | None:
    """A new symbol for each element. Nodes that nothing comes to need are dropped later."""
    if x.dtype not in _WHOLE:
        return None
    line = x.tensor if x.tensor.numel == 1 else arrays.flat(x.tensor)
    parts = [line] if x.tensor.numel == 1 else [arrays.take(line, 0, i) for i in range(line.numel)]
    found = [counts.read(part.value, *x.spans, from_data=x.from_data) for part in parts]
    return as_array(found, x.sizes)
