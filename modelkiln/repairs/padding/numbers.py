"""Follows the small tensors that hold sizes as symbols, so that equal counts are seen to be so."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np
import torch

from modelkiln.graph.bounds import Interval
from modelkiln.graph.bounds.size_bounds import stored
from modelkiln.graph.inference import Array
from modelkiln.graph.size_arithmetic import each, elementwise, evaluate, objects
from modelkiln.repairs.padding import counts
from modelkiln.repairs.padding.call import Call
from modelkiln.repairs.padding.values import Padded
from modelkiln.tensors import arrays, symbols
from modelkiln.tensors.ranges import Bounds
from modelkiln.tensors.symbols import Number, Sym, known

MOST = 16
"""Elements: two for each axis of a Pad."""
_MOST_TERMS = 128
_WIDEST_BOUND = 2**30
_WHOLE = (torch.int64, torch.int32, torch.bool)


def _divide(a: Number, b: Number) -> Number:
    if float in (symbols.kind_of(a), symbols.kind_of(b)):
        return a / b if known(b > 0) else None
    return a // b if known(a >= 0) and known(b > 0) else None


def _multiply(a: Number, b: Number) -> Number:
    if a is None:  # in a product of many
        return None
    terms = [len(x.args) if isinstance(x, Sym) and x.op == "sum" else 1 for x in (a, b)]
    is_large = any(2**62 < abs(end) < np.inf for x in (a, b) for end in symbols.extremes(x))
    return None if is_large or terms[0] * terms[1] > _MOST_TERMS else a * b


_ARITHMETIC = elementwise({
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": _multiply,
    "Div": _divide,
    "Mod": lambda a, b: a % b if known(a >= 0) and known(b > 0) else None,
    "Neg": operator.neg,
    "Floor": lambda a: symbols.function("floor", a),
    "Min": counts.smaller,
    "Max": counts.larger,
    "Less": operator.lt,
    "LessOrEqual": operator.le,
    "Equal": symbols.equal,
    "Not": symbols.negation,
    "And": symbols.both,
    "Or": symbols.either,
    "Where": symbols.select,
})  # fmt: skip
_CASTS = {torch.bool: symbols.to_bool, torch.int64: symbols.to_int, torch.float64: symbols.to_float}
_READ_BACK = ("ReduceSum", "ReduceMin", "ReduceMax")
"""To follow these would put a node for each element in the graph."""


def may_hold_sizes(x: Padded) -> bool:
    """Python computes sizes from shapes in float64 too, and only there is it exact to follow."""
    is_exact = x.dtype in _WHOLE or (x.dtype == torch.float64 and not x.from_data)
    return is_exact and arrays.is_static(*x.sizes) and x.tensor.numel <= MOST


def computed(call: Call, result: Padded) -> Array | None:
    """The result's elements, from the operands' symbols. None if they are not followed."""
    if call.op in _READ_BACK or any(x.numbers is None for x in call.given):
        return None
    operands: list[Any] = [x and x.numbers for x in call.operands]
    if call.op == "Cast" and result.dtype in _CASTS:
        return each(_CASTS[result.dtype], *operands)
    found = evaluate(call, operands, _ARITHMETIC)
    return None if found is None or any(n is None for n in found.flat) else found


def read(x: Padded) -> Array | None:
    """A new symbol for each element. Nodes that nothing comes to need are dropped later."""
    if x.dtype not in _WHOLE:
        return None
    line = x.tensor if x.tensor.numel == 1 else arrays.flat(x.tensor)
    parts = [line] if x.tensor.numel == 1 else [arrays.take(line, 0, i) for i in range(line.numel)]
    bounds = [_for_a_count(stored(span, x.onnx_dtype)) for span in x.spans]
    found = [counts.read(part.value, *bounds, from_data=x.from_data) for part in parts]
    return objects(found).reshape(x.sizes)


def _for_a_count(span: Interval) -> Bounds:
    """A very wide bound counts as none, so that the spec's is used in its place."""
    low, high = span.ends
    return (
        low if abs(low) < _WIDEST_BOUND else -np.inf,
        high if abs(high) < _WIDEST_BOUND else np.inf,
    )
