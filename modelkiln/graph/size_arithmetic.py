"""Evaluates a node on the small tensors that hold sizes, whatever kind of number they hold."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial, reduce
from typing import Any

import numpy as np

from modelkiln.graph.call import NodeCall
from modelkiln.graph.inference import Array

Arithmetic = Mapping[str, Callable[..., Any]]
"""The elementwise operators of one kind of number, as functions of arrays.

Each has at least Add, Mul, Min, Max, Less and LessOrEqual.
"""

MOVES = ("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Expand", "Gather", "Slice")
_MIRRORED = {"Greater": "Less", "GreaterOrEqual": "LessOrEqual"}
_REDUCTIONS = {"ReduceSum": "Add", "ReduceProd": "Mul", "ReduceMin": "Min", "ReduceMax": "Max"}
OPERATORS = {*MOVES, *_MIRRORED, *_REDUCTIONS, "Concat", "Clip"}
"""Those that are evaluated besides an arithmetic's own."""


def evaluate(call: NodeCall, operands: Sequence[Array | None], arithmetic: Arithmetic) -> Any:
    """The node's result as an array, or None if it is not followed."""
    op, given = call.op, [array for array in operands if array is not None]
    if call.node.domain or not given:
        return None
    if op in ("Min", "Max"):
        return reduce(arithmetic[op], given)
    if op in arithmetic:
        return arithmetic[op](*given)
    if op in _MIRRORED:
        return arithmetic[_MIRRORED[op]](*given[::-1])
    if op == "Clip" and not call.node.attributes:
        raised = arithmetic["Max"](*given[:2]) if call.has(1) else given[0]
        return arithmetic["Min"](raised, given[-1]) if call.has(2) else raised
    if op == "Concat":
        return np.concatenate(given, call.attribute("axis"))
    if all(isinstance(n, int | np.integer) for array in given[1:] for n in array.flat):
        if op in _REDUCTIONS:
            return _reduced(call, given[0], arithmetic[_REDUCTIONS[op]])
        with suppress(IndexError, ValueError):  # as in a branch that these sizes do not take
            return _moved(call, *operands) if op in MOVES else None
    return None


def _reduced(call: NodeCall, x: Array, combine: Callable[..., Array]) -> Array | None:
    if (axes := call.reduced_axes(x.ndim)) is None:
        return None
    keeps = call.attribute("keepdims")
    shape = [1 if a in axes else size for a, size in enumerate(x.shape) if keeps or a not in axes]
    if not x.size:
        return np.ones(shape, x.dtype) if call.op == "ReduceProd" else None
    rows = np.moveaxis(x, axes, range(len(axes))).reshape(-1, math.prod(shape))
    return np.reshape(reduce(combine, rows), shape)


def _moved(call: NodeCall, x: Any, *operands: Any) -> Any:
    op, lists = call.op, [[] if array is None else [*map(int, array.flat)] for array in operands]
    first, ends, axes, steps = [*lists, [], [], [], []][:4]
    if op == "Reshape":
        copies = not call.attribute("allowzero")
        return x.reshape([x.shape[a] if copies and not n else n for a, n in enumerate(first)])
    if op == "Flatten":
        axis = call.attribute("axis")
        return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))
    if op in ("Squeeze", "Unsqueeze"):
        named = tuple(first or call.attribute("axes", ()))
        return np.squeeze(x, named or None) if op == "Squeeze" else np.expand_dims(x, named)
    if op == "Expand":
        return np.broadcast_to(x, np.broadcast_shapes(x.shape, first))
    if op == "Gather":
        taken, axis = np.take(x, first, call.attribute("axis")), call.attribute("axis") % x.ndim
        return taken.reshape(x.shape[:axis] + operands[0].shape + x.shape[axis + 1 :])
    if op == "Slice":
        cuts = [slice(None)] * x.ndim
        columns = axes or range(len(first)), first, ends, steps or [1] * len(first)
        for axis, start, end, step in zip(*columns, strict=True):
            # Going backwards, ONNX moves a start that is too low to 0, and Python gives nothing.
            cuts[axis] = slice(max(start, -x.shape[axis]), end, step)
        return x[tuple(cuts)] if first else None
    return x


def elementwise(functions: Mapping[str, Callable[..., Any]]) -> Arithmetic:
    """Makes an arithmetic from functions of single numbers."""
    return {op: partial(each, function) for op, function in functions.items()}


def each(function: Callable[..., Any], *arrays: Array) -> Array:
    """Applies a function element by element. numpy's own loops would ask a symbol for its value."""
    spread = np.broadcast_arrays(*arrays)
    rows = zip(*(array.flat for array in spread), strict=True)
    return objects([function(*row) for row in rows]).reshape(spread[0].shape)


def objects(numbers: Sequence[Any]) -> Array:
    """A vector that holds the numbers as they are."""
    return np.fromiter(numbers, object, len(numbers))
