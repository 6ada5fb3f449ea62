"""Maxima, minima and orders, where an infinity or a NaN can reach them.

In torch a NaN wins every maximum and minimum, and sorts last. ONNX leaves that open. ONNX Runtime
also starts a pooling, and bounds a Clip, at the largest finite number and not at infinity.
"""

from __future__ import annotations

import math
from functools import partial

import torch

from modelkiln.graph.bounds import Interval
from modelkiln.numerics.registry import Rewrite, Subject, again, corrects
from modelkiln.repairs.lifted import Call, Results
from modelkiln.repairs.operators.pool_positions import PoolPositions
from modelkiln.tensors import arrays
from modelkiln.tensors.operators.arithmetic import isnan
from modelkiln.tensors.operators.registry import RULES
from modelkiln.tensors.operators.sorting import sort, unique_consecutive
from modelkiln.tensors.tensor import Tensor, scalar, where


def _may_be_nan(subject: Subject) -> bool:
    return subject.dtype().is_floating_point() and subject.bounds().nan


def _any(call: Call, mask: Tensor) -> Tensor:
    """For each result of a maximum, whether the mask holds for one of its elements."""
    return again(call, mask.to(call[0].dtype))[0] > 0


@corrects("MaxPool", "GlobalMaxPool")
def max_pool(subject: Subject) -> Rewrite | None:
    if not subject.dtype().is_floating_point():
        return None
    bounds = subject.bounds()
    return partial(_max_pool, bounds) if bounds.neg_inf or bounds.nan else None


def _max_pool(bounds: Interval, call: Call) -> Results:
    values, *places = again(call, x := call[0])
    if bounds.neg_inf:
        values = where(_any(call, x > -math.inf), values, -math.inf)
    if bounds.nan:
        values = where(_any(call, isnan(x)), math.nan, values)
    if places:
        found = PoolPositions().compute(call)
        assert not isinstance(found, Tensor)
        return values, found[1]
    return values


@corrects("ReduceMax", "ReduceMin")
def extreme(subject: Subject) -> Rewrite | None:
    axes, keep = subject.axes(), bool(subject.attribute("keepdims", 1))

    def rewrite(call: Call) -> Tensor:
        return where(_has_nan(call[0], axes, keep), math.nan, again(call)[0])

    return rewrite if axes and _may_be_nan(subject) else None


def _has_nan(x: Tensor, axes: list[int], keep: bool) -> Tensor:
    return arrays.total(isnan(x).to(x.dtype), axes, keep) > 0


@corrects("ArgMax", "ArgMin")
def place_of_extreme(subject: Subject) -> Rewrite | None:
    def rewrite(call: Call) -> Results:
        x, winner = call[0], math.inf if call.op == "ArgMax" else -math.inf
        others = where(_has_nan(x, [call.attribute("axis", 0)], True), 0.0, x)
        return again(call, where(isnan(x), winner, others))

    return rewrite if _may_be_nan(subject) else None


@corrects("TopK")
def top_k(subject: Subject) -> Rewrite | None:
    if not _may_be_nan(subject):
        return None
    has_infinity = subject.bounds().pos_inf

    def rewrite(call: Call) -> Results:
        _, places = again(call, sort_key(call[0], has_infinity))
        return arrays.gather(call[0], call.attribute("axis", -1), places), places

    return rewrite


def sort_key(x: Tensor, has_infinity: bool) -> Tensor:
    """Numbers in the order that torch gives the elements, with NaN above infinity."""
    below = arrays.clamp(x, None, torch.finfo(x.dtype).max) if has_infinity else x
    return where(isnan(x), math.inf, below)


@corrects("Unique")
def unique(subject: Subject) -> Rewrite | None:
    """Each NaN is a value of its own. ONNX Runtime takes it to equal every number."""

    def rewrite(call: Call) -> Results:
        ordered, order = sort(call[0])
        values, inverse, counts = unique_consecutive(ordered, True, True)
        first = arrays.take(order, 0, arrays.running_sum(counts, 0) - counts)
        return values, first, arrays.scatter(inverse, 0, order, inverse), counts

    return rewrite if _may_be_nan(subject) and subject.sizes.rank(subject.input(0)) == 1 else None


@corrects("ScatterElements", "ScatterND")
def scattered_extreme(subject: Subject) -> Rewrite | None:
    def rewrite(call: Call) -> Tensor:
        x, places, updates = call[0], call[1], call[2]
        marks = (isnan(each).to(x.dtype) for each in (x, updates))
        [counts] = again(call, next(marks), places, next(marks), reduction="max")
        return where(counts > 0, math.nan, again(call)[0])

    if subject.attribute("reduction") not in ("max", "min"):
        return None
    return rewrite if _may_be_nan(subject) or subject.bounds(2).nan else None


@corrects("Sign")
def sign(subject: Subject) -> Rewrite | None:
    return (lambda call: RULES["sign"](call[0])) if _may_be_nan(subject) else None


@corrects("Clip")
def clip(subject: Subject) -> Rewrite | None:
    def rewrite(call: Call) -> Results:
        x, low, high = call[0], call.optional(1), call.optional(2)
        low = scalar(-math.inf, x.dtype) if low is None else low
        return again(call, x, low, scalar(math.inf, x.dtype) if high is None else high)

    has_low, has_high = subject.has(1), subject.has(2)
    if has_low == has_high or not subject.dtype().is_floating_point():
        return None
    return rewrite if (math.inf if has_low else -math.inf) in subject.bounds() else None
