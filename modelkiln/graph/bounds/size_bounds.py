"""Bounds on the values that a size is read from, for a pass that follows the sizes itself."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import onnx_ir as ir

from modelkiln.graph.bounds import dtypes
from modelkiln.graph.bounds.derivation import Derivation
from modelkiln.graph.bounds.extents import ANY_SIZE
from modelkiln.graph.bounds.interval import ANYTHING, FINITE, Interval
from modelkiln.graph.bounds.rules import RULES, Call
from modelkiln.graph.graphs import subgraphs


class SizeBounds(Derivation):
    """Applies the operators' rules to what a subclass knows of each value.

    A layer's result has no bound here, since nobody wants a capacity as large as its slack.
    """

    @abstractmethod
    def dtype(self, value: ir.Value) -> ir.DataType | None: ...

    @abstractmethod
    def given(self, value: ir.Value) -> Interval | None:
        """The bounds of its elements, or None to derive them from its operands."""

    @abstractmethod
    def shape(self, value: ir.Value) -> Sequence[Any] | None: ...

    @abstractmethod
    def extremes(self, size: Any, /) -> tuple[float, float]:
        """The least and the most that one of a shape's sizes can be."""

    def rank(self, value: ir.Value) -> int | None:
        return None if (shape := self.shape(value)) is None else len(shape)

    def size(self, value: ir.Value, axis: int) -> Interval:
        found = Interval(*self.extremes((self.shape(value) or ())[axis])).clamped(0, ANY_SIZE.high)
        return Interval(int(found.low), int(found.high))

    def _derived(self, value: ir.Value) -> Interval:
        dtype, found = self.dtype(value), self.given(value)
        return stored(found or self._made(value, dtype), dtype)

    def _made(self, value: ir.Value, dtype: ir.DataType | None) -> Interval:
        node = value.producer()
        if node is None or node.domain or subgraphs(node) or dtype is None:
            return ANYTHING
        call, rule = Call(node, value.index() or 0, dtype, self), RULES.get(node.op_type)
        is_number = dtype.is_integer() or dtype.is_floating_point()
        if not is_number or rule is None or (rule.is_loose and call.op != "Div"):
            return ANYTHING
        if call.op in ("ReduceMax", "ReduceMin") and 0 not in call.count(0):
            return call[0]  # the rule adds an infinity for NaN, which is no size either way
        return rule.bound(call)


def stored(exact: Interval, dtype: ir.DataType | None) -> Interval:
    """Bounds the same numbers once they are of that type.

    An int32 or an int64 is left with no bound where it has only its type's, and is taken not to
    wrap there. ONNX leaves open which integer NaN and an infinity are cast to: here NaN is left
    out, and an infinity takes away the bound on its side.
    """
    if not dtypes.is_whole(dtype):
        found = dtypes.stored(exact, dtype)
        return replace(found, neg_inf=found.least == -math.inf, pos_inf=found.most == math.inf)
    low, high = (end if math.isinf(end) else int(end) for end in (exact.least, exact.most))
    if not exact.has_finite and not exact.is_finite:
        low, high = -math.inf, math.inf
    if dtype not in (ir.DataType.INT32, ir.DataType.INT64):
        return dtypes.stored(Interval(low, high), dtype)
    every = dtypes.of_type(dtype)
    if any(math.isfinite(end) and end not in every for end in (low, high)):
        return FINITE
    return Interval(
        -math.inf if low == every.low else low, math.inf if high == every.high else high
    )
