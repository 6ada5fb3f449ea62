"""Functions of one operand."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from modelkiln.graph.bounds import algebra, dtypes
from modelkiln.graph.bounds.interval import EMPTY, FINITE, NAN, ZERO, Interval, hull
from modelkiln.graph.bounds.rules.call import Call, rule

_UNIT, _SIGNED_UNIT, _POSITIVE = Interval(0, 1), Interval(-1, 1), Interval(0, math.inf)


@dataclass(frozen=True)
class _Monotone:
    function: Callable[[Any], Any]
    results: Interval = FINITE
    domain: Interval = FINITE
    """Outside it the result is NaN, and at its ends the result may be infinite."""
    error: Literal["relative", "absolute", "none"] = "relative"
    """How runtimes miss it. An absolute error may lose a tail."""
    grows_fast: bool = False


_MONOTONE = {
    "Floor": _Monotone(np.floor, error="none"),
    "Ceil": _Monotone(np.ceil, error="none"),
    "Round": _Monotone(np.rint, error="none"),
    "Sign": _Monotone(np.sign, _SIGNED_UNIT, error="none"),
    "Sqrt": _Monotone(np.sqrt, _POSITIVE, _POSITIVE),
    "Exp": _Monotone(np.exp, _POSITIVE, grows_fast=True),
    "Sinh": _Monotone(np.sinh, grows_fast=True),
    "Cosh": _Monotone(np.cosh, Interval(1, math.inf), grows_fast=True),
    "Log": _Monotone(np.log, domain=_POSITIVE),
    "Sigmoid": _Monotone(lambda x: 1 / (1 + np.exp(-x)), _UNIT, error="absolute"),
    "Softplus": _Monotone(lambda x: np.logaddexp(x, 0), _POSITIVE, error="absolute"),
    "Softsign": _Monotone(
        lambda x: np.sign(x) * (1 - 1 / (1 + abs(x))), _SIGNED_UNIT, error="absolute"
    ),
    "Tanh": _Monotone(np.tanh, _SIGNED_UNIT.widened(2**-21), error="absolute"),  # it overshoots
    "Erf": _Monotone(math.erf, _SIGNED_UNIT, error="absolute"),
    "Atan": _Monotone(np.arctan),
    "Asin": _Monotone(np.arcsin, domain=_SIGNED_UNIT),
    "Acos": _Monotone(np.arccos, _POSITIVE, _SIGNED_UNIT),
    "Asinh": _Monotone(np.arcsinh),
    "Acosh": _Monotone(np.arccosh, _POSITIVE, Interval(1, math.inf)),
    "Atanh": _Monotone(np.arctanh, domain=_SIGNED_UNIT),
}
_DIPS = {"Gelu": -0.171, "HardSwish": -0.376, "Mish": -0.309}
"""The least value of each. All lie between that and the greater of the operand and zero."""


@rule(*_MONOTONE)
def _monotone(call: Call) -> Interval:
    op, x = call.op, call[0]
    if call.is_whole:
        return x.clamped(-1, 1) if op == "Sign" else x if _MONOTONE[op].error == "none" else FINITE
    found = applied(op, algebra.absolute(x) if op == "Cosh" else x, call)
    return hull(found, NAN) if op == "Softsign" and x.may_be_infinite else found


def applied(op: str, x: Interval, call: Call) -> Interval:
    """Bounds the monotone function of that name, in the type of the call's result."""
    kind, form = _MONOTONE[op], dtypes.float_format(call.dtype)
    inside = x.between(kind.domain.low, kind.domain.high)
    with np.errstate(all="ignore"):
        ends = [float(kind.function(np.float64(end))) for end in (inside.low, inside.high)]
        limits = [float(kind.function(end)) for end in (-math.inf, math.inf) if end in x]
    found = Interval(min(ends), max(ends)) if inside.has_finite else EMPTY
    if found.has_finite:
        low, high = min(found.low, form.largest), max(found.high, -form.largest)
        # An infinite result at an end that is only unbounded is no pole.
        poles = [y for y, end in zip(ends, (inside.low, inside.high), strict=True) if abs(end) <= 1]
        found = hull(Interval(low, high), *(Interval.point(y) for y in poles))
    found = hull(found, *map(Interval.point, limits))
    if kind.error != "none":
        found = found.widened(call.slack, call.slack if kind.error == "absolute" else 0)
    if op == "Log":  # the logarithm of the least positive float64
        found = found.clamped(-745, 710)
    if kind.grows_fast:
        below, above = found.low < -form.largest, found.high > form.largest
        found = replace(found, neg_inf=found.neg_inf or below, pos_inf=found.pos_inf or above)
    if x.nan:  # some runtimes clamp it to an end first
        found = hull(found, NAN, kind.results if math.isfinite(kind.results.magnitude) else EMPTY)
    found = found.clamped(kind.results.low, kind.results.high)
    return hull(found, NAN) if x.finite != inside.finite else found


@rule("Sin", "Cos", "Tan")
def _periodic(call: Call) -> Interval:
    found = FINITE if call.op == "Tan" else _SIGNED_UNIT
    return found if call[0].is_finite else hull(found, NAN)


@rule("HardSigmoid")
def _hard_sigmoid(call: Call) -> Interval:
    slope, offset = call.attribute("alpha"), call.attribute("beta")
    line = algebra.multiply(call[0], Interval.point(slope)).widened(call.slack)
    line = algebra.add(line, Interval.point(offset).widened(call.slack))
    return algebra.minimum(algebra.maximum(line, ZERO), Interval(1, 1))


@rule(*_DIPS)
def _gated(call: Call) -> Interval:
    x = call[0]
    low = _DIPS[call.op] if x.least < 0 else 0
    found = Interval(low, max(x.high, 0), pos_inf=x.pos_inf, nan=not x.is_finite)
    return found.widened(call.slack)


@rule("Elu", "Selu", "Celu")
def _exponential_unit(call: Call) -> Interval:
    x, alpha = call[0], call.attribute("alpha")
    if alpha <= 0:
        return dtypes.of_type(call.dtype)
    found = hull(algebra.maximum(x, ZERO), Interval(-alpha, 0) if x.least <= 0 or x.nan else EMPTY)
    scale = Interval.point(call.attribute("gamma") if call.op == "Selu" else 1)
    return algebra.multiply(found, scale).widened(call.slack)
