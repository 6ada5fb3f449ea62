"""`int(n * 0.7)` = the same, but taken from a table for each `n` at which float32 gives another.

Python computes on sizes in float64, and TensorRT in float32: of 90, the first keeps 62 and the
second 63. The formula is evaluated in both types for every value of its integers. It declines where
the table would be too long.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
import onnx_ir as ir

from modelkiln.graph.call import NodeCall
from modelkiln.graph.inference import Array, small_constant
from modelkiln.repairs.emitter import INT64
from modelkiln.repairs.rule import Context, Emitter, RepairDeclined
from modelkiln.targets.tensorrt.repairs.miscomputed import Miscomputed

_LISTED = "modelkiln.exceptions_listed"
_MOST_EVALUATED, _MOST_LISTED = 2**22, 4096
_LONGEST_SHAPE_TENSOR = 64
_DOUBLE = ir.DataType.DOUBLE
_KEEP = ("Identity", "Reshape", "Squeeze", "Unsqueeze")
_COMPARISONS: dict[str, Callable[..., Any]] = {
    "Less": np.less, "LessOrEqual": np.less_equal, "Equal": np.equal,
    "Greater": np.greater, "GreaterOrEqual": np.greater_equal,
}  # fmt: skip
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Div": np.divide, "Neg": np.negative,
    "Abs": np.abs, "Floor": np.floor, "Ceil": np.ceil, "Round": np.round, "Sqrt": np.sqrt,
    "Min": lambda *each: reduce(np.minimum, each), "Max": lambda *each: reduce(np.maximum, each),
    **_COMPARISONS,
}  # fmt: skip


@dataclass(frozen=True)
class _Exceptions:
    integers: list[tuple[ir.Value, range]]
    keys: Array
    """Each numbers one combination of the integers, of which the last changes fastest."""
    results: Array


class SizeArithmetic(Miscomputed):
    """Known from the parser."""

    code = "size-arithmetic"
    summary = (
        "Float64 arithmetic on sizes now looks its result up in a table, at the sizes where "
        "float32 would give another one."
    )
    order = 2140
    fault = (
        "TensorRT computes float64 in float32, and this arithmetic on sizes then gives a different "
        "result at some sizes."
    )
    operators = ("Cast", *_COMPARISONS)

    def is_refused(self, node: ir.Node, context: Context) -> bool:
        given, result = NodeCall(node).input(0).dtype, node.outputs[0].dtype
        decides = given == _DOUBLE and result is not None and not result.is_floating_point()
        return decides and _LISTED not in node.metadata_props and bool(_exceptions(node, context))

    def rewrite(self, node: ir.Node, g: Emitter) -> ir.Value:
        found = _exceptions(node, g.context)
        assert found is not None
        if found.keys.size > _MOST_LISTED:
            raise RepairDeclined(
                f"The result in float32 differs at {found.keys.size:,} sizes, and the repair's "
                f"table holds at most {_MOST_LISTED:,}. Compute on integers, as in n * 7 // 10 for "
                "int(n * 0.7)."
            )
        [computed] = g.like(node, node.inputs)
        g.mark(computed, _LISTED)
        key, result = g.const(0), g.cast(computed, INT64)
        for value, numbers in found.integers:
            key = g.Add(g.Mul(key, len(numbers)), g.Sub(g.scalar(g.cast(value, INT64)), numbers[0]))
        for start in range(0, found.keys.size, _LONGEST_SHAPE_TENSOR):
            part = slice(start, start + _LONGEST_SHAPE_TENSOR)
            hits = g.cast(g.Equal(key, found.keys[part]), INT64)
            changes = g.Mul(hits, g.Sub(found.results[part], g.scalar(result)))
            result = g.Add(result, g.ReduceSum(changes, keepdims=0))
        return g.cast(result, g.dtype(computed))


def _exceptions(node: ir.Node, context: Context) -> _Exceptions | None:
    """None if there are none, or if the node is no formula of a few bounded integers."""
    formula = _formula(node, set())
    leaves = [value for value in formula if _is_an_integer(value)]
    if not leaves or not all(_is_followed(value, context) for value in formula):
        return None
    bounds = {_identity(value): (value, context.bounds.of(value)) for value in leaves}
    if not math.prod(each.high - each.low + 1 for _, each in bounds.values()) <= _MOST_EVALUATED:
        return None
    integers = [(value, range(int(b.low), int(b.high) + 1)) for value, b in bounds.values()]
    grid = np.meshgrid(*(np.array(n) for _, n in integers), indexing="ij", sparse=True)
    given = dict(zip(bounds, grid, strict=True))
    with np.errstate(all="ignore"):
        wide, narrow = (_evaluated(node, given, double) for double in (np.float64, np.float32))
    keys = np.flatnonzero(wide != narrow)
    return _Exceptions(integers, keys, wide.flat[keys].astype(np.int64)) if keys.size else None


def _is_an_integer(value: ir.Value) -> bool:
    return value.dtype is not None and value.dtype.is_integer() and small_constant(value) is None


def _operands(node: ir.Node) -> Iterator[ir.Value]:
    return filter(None, node.inputs[:1] if node.op_type in _KEEP else node.inputs)


def _formula(node: ir.Node, seen: set[ir.Value]) -> list[ir.Value]:
    """The values that the node is computed from, back to integers and to unknown operators."""
    found = []
    for value in _operands(node):
        if value not in seen:
            seen.add(value)
            found.append(value)
            if not _is_an_integer(value) and (maker := _maker(value)):
                found += _formula(maker, seen)
    return found


def _maker(value: ir.Value) -> ir.Node | None:
    maker = value.producer()
    return maker if maker and maker.op_type in ("Cast", *_KEEP, *_FUNCTIONS) else None


def _is_followed(value: ir.Value, context: Context) -> bool:
    is_known = _is_an_integer(value) or _maker(value) or small_constant(value) is not None
    return bool(is_known) and value.dtype is not None and context.sizes.elements(value) == 1


def _identity(value: ir.Value) -> Hashable:
    """Equal for two readings of the same size."""
    if (content := small_constant(value)) is not None:
        return content.tobytes()
    if (maker := value.producer()) and maker.op_type in ("Shape", "Gather", "Slice", *_KEEP):
        attributes = tuple((name, each.value) for name, each in maker.attributes.items())
        return maker.op_type, attributes, tuple(map(_identity, filter(None, maker.inputs)))
    return value


def _evaluated(node: ir.Node, integers: dict[Hashable, Array], double: type) -> Array:
    known: dict[ir.Value, Array] = {}

    def typed(array: Array, value: ir.Value) -> Array:
        assert value.dtype is not None
        return np.asarray(array).astype(double if value.dtype == _DOUBLE else value.dtype.numpy())

    def of(value: ir.Value) -> Array:
        if _is_an_integer(value):
            return integers[_identity(value)]
        if (content := small_constant(value)) is not None:
            return typed(content.reshape(()), value)
        if value not in known:
            maker = value.producer()
            assert maker is not None
            known[value] = result_of(maker)
        return known[value]

    def result_of(maker: ir.Node) -> Array:
        function = _FUNCTIONS.get(maker.op_type, np.asarray)
        return typed(function(*map(of, _operands(maker))), maker.outputs[0])

    return result_of(node)
