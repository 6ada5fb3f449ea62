"""Decides whether a result that is out of tolerance is a fault.

The model has rounding errors and ties of its own. So it is run again in ways that leave it the same
model, and a value may differ by as much as the model then differs from itself in that very place.

That happens only after a mismatch. A value may differ `TIMES_OWN_ERROR` times as much as the model
did, or by any amount if the model jumped. Where the shapes differ, rows are paired first, and the
same rule holds for the rows that came or went. The model is run in these ways, in this order:

1. With the first of equal values first, as in ONNX. That excuses another order of ties in a sort or
   a top-k, and the whole output is compared with this run.
2. With each operator in float64, and with noise wherever an operator rounds (`rounding`). That
   excuses rounding, and the ties that it decides in a float, a count, a shape or an order.
3. With equal values shuffled, NaN ordered differently and overflowing casts saturated (`open`).
4. With noise up to the tolerance in the values that a decision reads (`decision`). That excuses
   near ties in a lower precision, or on a GPU.

`excuses` caps how much each cause may excuse.
"""

from __future__ import annotations

import itertools
import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

import numpy as np

from modelkiln.contracts.refusal import gist
from modelkiln.contracts.report import AppliedTolerance
from modelkiln.graph.feeds import Array, Feed
from modelkiln.sources.base import ResultPath, Results
from modelkiln.verify import rows
from modelkiln.verify.channels import Scales
from modelkiln.verify.compare import applied, atol_by_channel, atol_for, compare
from modelkiln.verify.noise import Model, Noise, Outcome
from modelkiln.verify.tally import largest_magnitude

log = logging.getLogger(__name__)

Cause = Literal["rounding", "open", "decision"]
"""The model's rounding; a choice that torch leaves open; a decision within the tolerance."""
CAUSES: tuple[Cause, ...] = ("rounding", "open", "decision")

TIMES_OWN_ERROR = 3
JUMP = 0.05
"""A change of this share of a value's scale is a decision that fell otherwise, not rounding."""
_FEWEST_RUNS, _FEWEST_FOR_A_TIE, _MOST_RUNS = 4, 10, 24
# Strong noise breaks a two-way tie. Weak noise swaps neighbours in a sort and leaves the rest.
_STRENGTHS = (1.0, 0.1, 1.0, 0.01, 1.0, 1.0, 0.001, 1.0) * 8
_RUNS_TO_FIND_ANY = 16
# Rounding gets this many times the usual runs while only this share of an output is unexplained.
_LONGER, _FEW_PLACES = 6, 0.01


@dataclass
class Spread:
    """How far the model has moved from its own result, for one cause."""

    runs: int = 0
    distances: dict[ResultPath, Array] = field(default_factory=dict)
    """By element. A row that came or went is infinitely far."""
    sizes: dict[ResultPath, int] = field(default_factory=dict)
    """The most elements that a result has gained or lost, if its shape has changed."""


@dataclass(eq=False)
class Latitude:
    """What the model itself leaves open on one input. It is run only when that is asked."""

    model: Model
    feed: Feed
    affordable: int = 0
    _spreads: dict[object, Spread] = field(default_factory=dict)

    @cached_property
    def plain(self) -> Outcome | None:
        """With the first of equal values first, which is ONNX's rule."""
        return self._run(Noise())

    @property
    def usual_runs(self) -> int:
        fewest = _FEWEST_FOR_A_TIE if self.plain and self.plain.has_decisions else _FEWEST_RUNS
        return min(max(self.affordable, fewest), _MOST_RUNS)

    def spreads(self, cause: Cause, tolerance: AppliedTolerance) -> Iterator[Spread]:
        """One spread, again after each further run. Runs that were made before are not repeated."""
        if (plain := self.plain) is None:
            return
        key = (cause, tolerance if cause == "decision" else None)
        if (spread := self._spreads.setdefault(key, Spread())).runs:
            yield spread
        for noise in itertools.islice(self._noises(cause, plain, tolerance), spread.runs, None):
            spread.runs += 1
            if outcome := self._run(noise):
                _widen(spread, plain.results, outcome.results)
                yield spread

    def _noises(self, cause: Cause, plain: Outcome, tolerance: AppliedTolerance) -> Iterator[Noise]:
        seeds = range(1, 1 + self.usual_runs)
        if cause == "rounding":
            yield Noise(in_float64=True)
            yield from (Noise(seed, rounding=True) for seed in range(1, _LONGER * len(seeds)))
        elif cause == "open" and plain.has_open_choices:
            yield from (Noise(seed, shuffled=True) for seed in range(1, 2 * len(seeds)))
        elif cause == "decision" and plain.has_decisions:
            bounds = (tolerance.rtol, tolerance.atol_of_max)
            for seed, strength in enumerate(_STRENGTHS):
                yield Noise(seed, decisions=(strength * bounds[0], strength * bounds[1]))

    def _run(self, noise: Noise) -> Outcome | None:
        try:
            return self.model.run(self.feed, noise)
        except Exception as error:
            log.debug("The model does not run with %s: %s", noise, gist(error))
            return None


def _widen(spread: Spread, plain: Results, other: Results) -> None:
    for path in plain.keys() & other.keys():
        own, new = plain[path], other[path]
        if own.shape != new.shape:
            spread.sizes[path] = max(spread.sizes.get(path, 0), abs(own.size - new.size))
        if (apart := distance(new, own, applied(None))) is not None:
            spread.distances[path] = np.maximum(apart, spread.distances.get(path, 0))


def distance(got: Array, wanted: Array, tolerance: AppliedTolerance) -> Array | None:
    """For each element of `wanted`. None if the rows of two shapes cannot be paired."""
    if got.shape != wanted.shape:
        marked = rows.unpaired(got, wanted, tolerance.rtol, atol_for(wanted, tolerance))
        return None if marked is None else np.where(marked, np.float32(np.inf), np.float32(0))
    with np.errstate(invalid="ignore", over="ignore"):
        apart = np.abs(got.astype(np.float64) - wanted).astype(np.float32)
    apart = np.where(np.isnan(apart), np.inf, np.maximum(apart, wanted.dtype.kind != "f"))
    return np.where((got == wanted) | ((got != got) & (wanted != wanted)), np.float32(0), apart)


def allowance(distances: Array, wanted: Array, scales: Scales | None) -> Array:
    """How far past the tolerance each element may be: without limit, if the model jumped there."""
    is_open = distances > JUMP * _scale(wanted, scales)
    return np.where(is_open, np.float32(np.inf), TIMES_OWN_ERROR * distances)


def _scale(wanted: Array, scales: Scales | None) -> Array:
    if wanted.dtype.kind != "f":
        return np.array(np.abs(wanted.astype(np.float64)).max(initial=0))
    return scales.of(wanted) if scales else np.array(largest_magnitude(wanted))


@dataclass
class Ruling:
    """On one output of one input."""

    faults: Array | None
    """The flat places that nothing explains, or None if it is the shape that nothing explains."""
    rounded: int = 0
    """Floats that are a little out of tolerance, as the model is from itself."""
    reordered: int = 0
    """Values that agree once the model puts the first of equal values first."""
    ties: dict[Cause, int] = field(default_factory=dict)
    is_void: bool = False
    """Whether the model leaves so much open that nothing could be compared."""

    is_smooth: bool = False
    """Whether the model decides nothing, so that a float's jump is cancellation and no tie."""

    @property
    def passes(self) -> bool:
        return self.faults is not None and not self.faults.size


class _Dispute:
    def __init__(
        self,
        got: Array,
        wanted: Array,
        tolerance: AppliedTolerance,
        scales: Scales | None,
        may_round: bool,
    ) -> None:
        self._may_round = may_round
        self.got, self.wanted, self._tolerance, self._scales = got, wanted, tolerance, scales
        self._errors, places = distance(got, wanted, tolerance), None
        if got.shape == wanted.shape:
            places = compare(got, wanted, tolerance, scales).differing
        elif self._errors is not None:
            places = np.flatnonzero(self._errors)
        self.ruling, self._disputed = Ruling(places), places

    @property
    def size(self) -> float:
        return np.inf if self.ruling.faults is None else self.ruling.faults.size

    def may_be_chance(self, distances: Array | None) -> bool:
        """Whether a few places are left, which are no further off than the model is in others."""
        places = self.ruling.faults
        if places is None or distances is None or self._errors is None:
            return False
        is_few = places.size <= _FEW_PLACES * self.wanted.size
        moved = np.count_nonzero(
            distances * TIMES_OWN_ERROR >= self._errors.flat[places].max(initial=0)
        )
        return is_few and int(moved) > places.size

    def excuse_nan(self) -> None:
        if self.wanted.dtype.kind == "f" and (is_nan := np.isnan(self.wanted)).any():
            self.excuse("rounding", np.where(is_nan, np.inf, 0), None)

    def excuse(self, cause: Cause, distances: Array | None, sizes: int | None) -> None:
        ruling, places, wanted = self.ruling, self.ruling.faults, self.wanted
        if places is not None and distances is not None and distances.shape == wanted.shape:
            assert self._errors is not None
            allowed = allowance(distances, wanted, self._scales)
            scales = np.broadcast_to(_scale(wanted, self._scales), wanted.shape)
            errors, scale = self._errors.flat[places], scales.flat[places]
            usual = self._usual_share(allowed, scales) if cause == "rounding" else 0
            allowed = allowed.flat[places]
            allowed = np.where(allowed > 0, np.maximum(allowed, usual * scale), 0)
            is_tie = (errors > JUMP * scale) | (wanted.dtype.kind != "f") | (cause != "rounding")
            within = (errors <= allowed + self._bounds(places)) & (allowed > 0)
            within &= is_tie | np.isinf(allowed) | self._may_round
            ruling.ties[cause] = ruling.ties.get(cause, 0) + int(np.sum(within & is_tie))
            ruling.rounded += int(np.sum(within & ~is_tie))
            ruling.faults = places[~within]
        if sizes is not None and cause != "decision" and self.got.shape != wanted.shape:
            ruling.is_void |= abs(self.got.size - wanted.size) <= TIMES_OWN_ERROR * sizes

    def _usual_share(self, allowed: Array, scales: Array) -> float:
        """A few runs leave some places nearly still by chance, among others that they all move."""
        if self.wanted.dtype.kind != "f" or self._disputed is None:
            return 0
        with np.errstate(invalid="ignore", divide="ignore"):
            shares = allowed.flat[self._disputed] / scales.flat[self._disputed]
        return (
            float(np.quantile(smooth, 0.9)) if (smooth := shares[np.isfinite(shares)]).size else 0
        )

    def _bounds(self, places: Array) -> Array:
        if self.wanted.dtype.kind != "f":
            return np.zeros(len(places))
        atol = atol_by_channel(self.wanted, self._tolerance, self._scales)
        sizes = np.nan_to_num(np.abs(self.wanted.flat[places]), posinf=0)
        atol = np.broadcast_to(atol, self.wanted.shape).flat[places]
        return np.asarray(atol + self._tolerance.rtol * sizes)


def rule(
    got: Results,
    wanted: Results,
    scales: Mapping[ResultPath, Scales],
    tolerance: AppliedTolerance,
    latitude: Latitude | None,
    *,
    is_guess: bool,
) -> dict[ResultPath, Ruling]:
    """Rules on each output in `wanted`.

    On an input that `is_guess`, the model has no answer where it gives NaN, or inverts a singular
    matrix. On any other, a tolerance that the spec gave holds as it is, and only ties are excused.
    """
    may_round = is_guess or bool(tolerance.atol_of_max)

    def disputes_with(results: Results) -> dict[ResultPath, _Dispute]:
        found = {
            path: _Dispute(
                got[path], results[path].astype(own.dtype), tolerance, scales.get(path), may_round
            )
            for path, own in wanted.items()
        }
        for dispute in found.values() if is_guess else ():
            dispute.excuse_nan()
        return found

    def is_settled() -> bool:
        return all(dispute.ruling.passes for dispute in disputes.values())

    disputes = disputes_with(wanted)
    if latitude and not is_settled() and (plain := latitude.plain):
        others = disputes_with(plain.results)
        is_nearer = sum(d.size for d in others.values()) < sum(d.size for d in disputes.values())
        if is_nearer or plain.has_open_choices:  # the spreads are measured from it
            for path, other in others.items():
                before, after = (min(d.size, got[path].size) for d in (disputes[path], other))
                other.ruling.reordered = int(max(before - after, 0))
            disputes = others
        for dispute in disputes.values() if is_guess and plain.is_singular else ():
            dispute.ruling.is_void = True
        for path, dispute in disputes.items():
            dispute.ruling.is_smooth = wanted[path].dtype.kind == "f" and not plain.has_decisions
        for cause in CAUSES:
            for spread in () if is_settled() else latitude.spreads(cause, tolerance):
                for path, dispute in disputes.items():
                    if not dispute.ruling.passes:
                        dispute.excuse(cause, spread.distances.get(path), spread.sizes.get(path))
                found = any(d.ruling.ties.get(cause) for d in disputes.values())
                is_in_vain = cause == "decision" and spread.runs >= _RUNS_TO_FIND_ANY and not found
                if cause == "rounding" and spread.runs > latitude.usual_runs:
                    left = {path: d for path, d in disputes.items() if not d.ruling.passes}
                    is_in_vain = not all(
                        d.may_be_chance(spread.distances.get(p)) for p, d in left.items()
                    )
                if is_settled() or is_in_vain:
                    break
    rulings = {path: dispute.ruling for path, dispute in disputes.items()}
    for ruling in rulings.values():
        ruling.is_void &= not ruling.passes
    return rulings
