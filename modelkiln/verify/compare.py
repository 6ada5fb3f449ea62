"""When two arrays of one shape count as the same.

Integers and booleans must be equal. Floats must have NaN and infinities in the same places, and

    |got - wanted| <= rtol * |wanted| + max(atol_of_max * scale, atol)

where `scale` is that of the element's channel, from `channels`. A `tolerance` in the spec replaces
the whole bound, and has no part that follows the scale.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from modelkiln.contracts.report import AppliedTolerance
from modelkiln.contracts.spec import Tolerance
from modelkiln.contracts.targets import Precision
from modelkiln.graph.feeds import Array
from modelkiln.verify.channels import Scales
from modelkiln.verify.tally import largest_magnitude

RTOL = 1e-3
ATOL_OF_MAX = 1e-4
ATOL_FLOOR = 1e-6
# About ten of the type's steps at the value, and five at the output's largest.
_OF_HALVES = {"fp16": (1e-2, 5e-3), "bf16": (8e-2, 4e-2)}
_CHUNK = 1 << 18


def applied(tolerance: Tolerance | None, precision: Precision = "fp32") -> AppliedTolerance:
    if tolerance is None:
        rtol, atol_of_max = _OF_HALVES.get(precision, (RTOL, ATOL_OF_MAX))
        return AppliedTolerance(rtol=rtol, atol=ATOL_FLOOR, atol_of_max=atol_of_max)
    return AppliedTolerance(rtol=tolerance.rtol, atol=tolerance.atol, atol_of_max=0)


@dataclass(frozen=True)
class Comparison:
    differing: Array
    """The flat positions that are out of tolerance."""
    max_error: float = 0
    tolerance_used: float = 0

    @property
    def agrees(self) -> bool:
        return not self.differing.size


def compare(
    got: Array, wanted: Array, tolerance: AppliedTolerance, scales: Scales | None = None
) -> Comparison:
    """Without `scales`, all of `wanted` has one scale."""
    if wanted.dtype.kind != "f":
        return Comparison(np.flatnonzero(got != wanted))
    atols = atol_by_channel(wanted, tolerance, scales)
    atols = np.broadcast_to(atols, wanted.shape if atols.ndim else wanted.size).reshape(-1)
    got, wanted = got.reshape(-1), wanted.reshape(-1)
    differing, max_error, used = [np.zeros(0, np.int64)], 0.0, 0.0
    for start in range(0, wanted.size, _CHUNK):  # in pieces, as the work is done in float64
        a, b, atol = (x[start : start + _CHUNK].astype(np.float64) for x in (got, wanted, atols))
        finite = np.isfinite(a) & np.isfinite(b)
        with np.errstate(invalid="ignore", over="ignore", divide="ignore"):
            error, bound = np.abs(a - b), atol + tolerance.rtol * np.abs(b)
            close = np.where(finite, error <= bound, (a == b) | (np.isnan(a) & np.isnan(b)))
            used = max(used, float(np.max(error / bound, where=finite & (bound > 0), initial=0)))
        max_error = max(max_error, float(np.max(error, where=finite, initial=0)))
        differing.append(start + np.flatnonzero(~close))
    return Comparison(np.concatenate(differing), max_error, used)


def atol_by_channel(wanted: Array, tolerance: AppliedTolerance, scales: Scales | None) -> Array:
    """In a shape that broadcasts. An output that is tiny on every input gets a lower floor."""
    if scales is None or not tolerance.atol_of_max:
        return np.array(atol_for(wanted, tolerance))
    floor = min(tolerance.atol, tolerance.atol_of_max * scales.overall) or tolerance.atol
    return np.asarray(np.maximum(tolerance.atol_of_max * scales.of(wanted), floor))


def atol_for(wanted: Array, tolerance: AppliedTolerance) -> float:
    return max(tolerance.atol, tolerance.atol_of_max * largest_magnitude(wanted))


def largest_error(a: Array, b: Array) -> float:
    """Among the places where both are finite."""
    exact = AppliedTolerance(rtol=0, atol=0, atol_of_max=0)
    a, b = (x if x.dtype.kind == "f" else x.astype(np.float64) for x in (a, b))
    return compare(a, b, exact).max_error
