"""Sums, extremes and pooling over axes or windows."""

from __future__ import annotations

import math
from dataclasses import replace

from modelkiln.graph.bounds import algebra, dtypes
from modelkiln.graph.bounds.interval import ANYTHING, EMPTY, FINITE, NAN, ZERO, Interval, hull
from modelkiln.graph.bounds.rules.call import Call, rule
from modelkiln.graph.bounds.rules.functions import applied


def _terms(call: Call) -> Interval:
    """Bounds how many elements go into one result."""
    if "kernel_shape" in call.node.attributes:
        return Interval(1, math.prod(call.attribute("kernel_shape")))
    if (rank := call.rank(0)) is None:
        return call.count(0)
    if (axes := call.reduced_axes(rank)) is not None:
        return call.count(0, axes)
    sizes = [call.count(0, [axis]) for axis in range(rank)]
    least = int(all(size.low for size in sizes))
    return Interval(least, math.prod(max(size.high, 1) for size in sizes))


@rule("ReduceSum")
def _sum(call: Call) -> Interval:
    return _summed(call, _terms(call))


def _summed(call: Call, count: Interval) -> Interval:
    """Rounding keeps order, so it takes no sum past whole bounds that a float holds exactly."""
    x = call[0]
    is_exact = x.low % 1 == x.high % 1 == 0 and x.magnitude * count.high * call.eps <= 1
    return algebra.total(x, count, 0 if is_exact else call.eps)


@rule("CumSum")
def _running_sum(call: Call) -> Interval:
    length = call.count(0, call.ints(1) or slice(None)).high
    return _summed(call, Interval(0 if call.attribute("exclusive") else 1, max(length, 1)))


@rule("ReduceL1", "ReduceSumSquare", "ReduceL2", "ReduceLogSum")
def _sum_of_a_function(call: Call) -> Interval:
    op, x = call.op, call[0]
    if op != "ReduceLogSum":
        x = algebra.absolute(x) if op == "ReduceL1" else algebra.square(x)
    if not call.is_whole and 0 < x.low < dtypes.float_format(call.dtype).smallest:
        x = hull(x, ZERO)
    total = algebra.total(x, _terms(call), call.eps)
    if op in ("ReduceL1", "ReduceSumSquare"):
        return total
    if call.is_whole:
        return ANYTHING
    return applied("Sqrt" if op == "ReduceL2" else "Log", total, call)


@rule("ReduceMean", "GlobalAveragePool", "AveragePool")
def _mean(call: Call) -> Interval:
    x, count = call[0], _terms(call)
    if call.is_whole:
        total = algebra.total(x, count, 0)
        return hull(x, ZERO) if dtypes.stored(total, call.dtype) == total else ANYTHING
    is_padded = call.attribute("count_include_pad") or call.attribute("ceil_mode")
    found = hull(x, ZERO if is_padded or 0 in count else EMPTY)
    has_nan = 0 in count or (x.neg_inf and x.pos_inf)
    found = found.widened(algebra.rounding_of_a_sum(count.high, call.eps))
    return hull(found, NAN if has_nan else EMPTY)


@rule("ReduceMax", "ReduceMin", "MaxPool", "GlobalMaxPool")
def _extreme(call: Call) -> Interval:
    if call.index:
        return Interval(0, call.count(0).high)
    x, is_least = call[0], call.op == "ReduceMin"
    is_empty = 0 in _terms(call)
    if call.is_whole:
        every = dtypes.of_type(call.dtype)
        return hull(x, Interval.point(every.high if is_least else every.low) if is_empty else EMPTY)
    if not (is_empty or x.nan or (x.pos_inf if is_least else x.neg_inf)):
        return x
    start = Interval.point(math.inf)
    if "Pool" in call.op:  # some runtimes start from the last finite number
        start = hull(start, Interval.point(dtypes.float_format(call.dtype).largest))
    return hull(x, start if is_least else -start)


@rule("LpPool", "GlobalLpPool")
def _power_pool(call: Call) -> Interval:
    sizes = algebra.total(algebra.absolute(call[0]), Interval(0, _terms(call).high), call.eps)
    return sizes.widened(call.slack)


@rule("ReduceProd")
def _product(call: Call) -> Interval:
    x, count = call[0], _terms(call)
    if not x.is_finite:
        return ANYTHING
    if x.magnitude > 1 and count.high * math.log2(x.magnitude) > 1000:
        most = math.inf
    else:
        most = max(x.magnitude, 1) ** count.high
    found = Interval(0 if x.low >= 0 else -most, most)
    if call.is_whole:
        return found.between(1, most) if x.low >= 1 else found
    found = found.widened(algebra.rounding_of_a_sum(count.high, call.eps))
    overflows = found.high > dtypes.float_format(call.dtype).largest  # as an exponential does
    return replace(found, neg_inf=overflows and x.low < 0, pos_inf=overflows, nan=overflows)


@rule("ReduceLogSumExp")
def _log_sum_exp(call: Call) -> Interval:
    x, count = call[0], _terms(call)
    if not x.is_finite or 0 in count or call.is_whole:
        return replace(ANYTHING, pos_inf=x.pos_inf or x.nan)
    return algebra.add(x, Interval(0, math.log(count.high))).widened(call.slack, 64 * call.slack)


@rule("Softmax", "LogSoftmax")
def _softmax(call: Call) -> Interval:
    x = call[0]
    if call.op == "Softmax":
        return Interval(0, 1, nan=not x.is_finite)
    if x.pos_inf or x.nan:
        return ANYTHING
    spread = algebra.add(x.finite, -x.finite) if x.has_finite else FINITE
    low = spread.low - math.log(max(call.count(0).high, 1))
    return Interval(low, 0, neg_inf=x.neg_inf, nan=x.neg_inf).widened(call.slack)
