"""What an element type does to an interval: floats round and overflow, and integers wrap."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cache

import ml_dtypes
import onnx_ir as ir

from modelkiln.graph.bounds.interval import ANYTHING, Interval

_FLUSHED = 2.0**-126
"""Some runtimes take a float32 under this for zero."""


@dataclass(frozen=True)
class FloatFormat:
    eps: float
    largest: float
    smallest: float
    """The least positive number that every runtime keeps."""


@cache
def float_format(dtype: ir.DataType) -> FloatFormat:
    info = ml_dtypes.finfo(dtype.numpy())
    smallest = float(info.smallest_subnormal)
    if dtype != ir.DataType.DOUBLE:
        smallest = max(smallest, _FLUSHED)
    return FloatFormat(float(info.eps), float(info.max), smallest)


@cache
def of_type(dtype: ir.DataType | None) -> Interval:
    """Every value of the type."""
    if dtype == ir.DataType.BOOL:
        return Interval(0, 1)
    if dtype is not None and dtype.is_integer():
        return Interval(int(dtype.min), int(dtype.max))
    return ANYTHING


def is_whole(dtype: ir.DataType | None) -> bool:
    return of_type(dtype).is_finite


def stored(exact: Interval, dtype: ir.DataType | None) -> Interval:
    """Bounds the same numbers once they are of that type. Past a float's range no bound is left."""
    if dtype is not None and dtype.is_floating_point():
        if not exact.has_finite:
            return exact
        form = float_format(dtype)
        return replace(exact, low=-_up(-exact.low, form), high=_up(exact.high, form))
    every = of_type(dtype)
    if not is_whole(dtype) or not exact.is_within(every.low, every.high):
        return every
    return Interval(int(exact.low), int(exact.high)) if exact.has_finite else exact


def _up(number: float, form: FloatFormat) -> float:
    """Rounds towards positive infinity."""
    if abs(number) > form.largest:
        return math.inf if number > 0 else -form.largest
    if abs(number) < form.smallest:
        return form.smallest if number > 0 else 0.0
    step = math.ldexp(form.eps, math.frexp(number)[1] - 1)
    if form.smallest != _FLUSHED:
        step = max(step, form.smallest)
    return math.ceil(number / step) * step
