"""Holds a converted model against the references. Serves both `verify` and `validate`."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from modelkiln.contracts.dimensions import describe_shapes
from modelkiln.contracts.precision import AccuracyResult
from modelkiln.contracts.report import (
    AppliedTolerance,
    Check,
    Divergence,
    Finding,
    Output,
    StageName,
    TrialResult,
)
from modelkiln.contracts.spec import Accuracy
from modelkiln.diagnose.codes import Caution, Code
from modelkiln.diagnose.refusal import Refusal, caution, gist
from modelkiln.sources.base import Array, Feed
from modelkiln.verify.budget import ERROR, Tally, is_near, same_fillers, shortfall
from modelkiln.verify.compare import Comparison, compare, largest_error
from modelkiln.verify.references import Reference
from modelkiln.verify.runners import Runner
from modelkiln.verify.ties import TieProbe
from modelkiln.verify.trimming import Padding, PastBound

log = logging.getLogger(__name__)

# Rounding makes few ties. More than this share of an output is a rule that differs.
_MOST_TIES = 0.005
_FROZEN_SIZE = (
    "The usual shape passed, so the step goes wrong at other sizes only. Narrow the range, or "
    "convert at a fixed shape by removing min_shape and max_shape."
)
_REWRITE = (
    "Write that step with other operators, or upload the model in another form (scripted, traced "
    "or .pt2), which is exported in another way."
)


class Disagreement(Refusal):
    """A refusal that has the input on which it shows, and the result that was wanted."""

    def __init__(
        self, refusal: Refusal, feed: Feed, output: str | None = None, *arrays: Array
    ) -> None:
        """`arrays` are that output as the model gives it, and as the runner does."""
        super().__init__(refusal.code, refusal.cause, *refusal.hints, detail=refusal.detail)
        self.feed, self.wanted = feed, arrays[0] if arrays else None
        self.divergence = Divergence(
            shapes={name: list(array.shape) for name, array in feed.items()},
            output=output,
            max_error=largest_error(*arrays) if len(arrays) == 2 else None,
        )


@dataclass(frozen=True)
class Checker:
    references: Sequence[Reference]
    outputs: Sequence[str]
    tolerance: AppliedTolerance
    padding: Padding = field(default_factory=Padding)
    budget: Accuracy | None = None
    """It replaces the tolerance, and holds over the references that are `held_out`."""
    judges_each: bool = False
    """Whether each input must keep to the default budget too: sums hide a fault at one shape."""
    most_ties: Mapping[str, float] = field(default_factory=dict)
    """By output. A checker of only some references keeps what all of them were allowed."""
    keeps_spread: bool = False
    """Whether errors must be small against an output's spread too: an offset widens a tolerance."""

    def ties_allowed(self, name: str) -> float:
        index = self.outputs.index(name)
        elements = sum([*other.results.values()][index].size for other in self.references)
        return max(2 * (elements > 400), _MOST_TIES * elements, self.most_ties.get(name, 0))

    def expecting(self, outputs: Sequence[Output], overflow: str | None = None) -> Checker:
        """For a graph with padded outputs, or with one that says when a size found no room."""
        counts = {output.name: output.count for output in outputs if output.count}
        return replace(self, padding=Padding(counts, overflow))

    def check(self, runner: Runner, probe: TieProbe, stage: StageName) -> Check:
        """Raises a Refusal at the first disagreement."""
        first = self.references[0]
        again = Reference("the first input again", first.feed, first.results)
        ties: Counter[str] = Counter()
        tallies = {name: Tally(name) for name in self.outputs}
        trials, compared = [], []
        for reference in (first, again, *self.references[1:]):
            try:
                counted = Counter[str]() if reference is again else ties
                trials.append(self._trial(runner, reference, probe, counted, tallies))
                compared.append(reference)
            except PastBound:
                if reference.label.startswith("sample"):
                    raise _past_bound(f"Your {reference.label} goes", reference) from None
        if len(compared) <= len(self.references) and not any(
            all(array.size for array in reference.results.values()) for reference in compared
        ):
            raise _past_bound("Every test input that keeps anything goes", first)
        check = Check(
            stage=stage,
            runner=runner.name,
            tolerance=self.tolerance,
            trials=trials,
            ties=ties.total(),
            overflows=len(self.references) + 1 - len(trials),
        )
        if self.budget:
            judged = [
                t for t, reference in zip(trials, compared, strict=True) if reference.held_out
            ]
            accuracy = self._accuracy(runner, tallies, self.budget, len(judged))
            changes = {"tolerance": None, "accuracy": accuracy, "trials": judged}
            return check.model_copy(update=changes)
        for found in (tally.result() for tally in tallies.values()) if self.keeps_spread else ():
            if missed := shortfall(found, Accuracy(error=ERROR)):
                refusal = Refusal(Code.VALUE_MISMATCH, f"'{found.name}' has {missed}.")
                raise Disagreement(refusal, first.feed, found.name)
        log.info(
            "On %s, it agreed with the model on %d inputs, within %.2g of the tolerance.",
            runner.name,
            len(trials),
            max(trial.tolerance_used for trial in trials),
        )
        return check

    def _accuracy(
        self, runner: Runner, tallies: dict[str, Tally], budget: Accuracy, judged: int
    ) -> AccuracyResult:
        if not judged:
            raise _past_bound("Every input that the budget is judged on goes", self.references[0])
        outputs = [tally.result() for tally in tallies.values()]
        for output in outputs:
            if missed := shortfall(output, budget):
                cause = f"Over {judged} inputs on {runner.name}, '{output.name}' has {missed}."
                feed = next(r.feed for r in self.references if r.held_out)
                hint = "If you accept that, set `accuracy`. Else use fp16."
                raise Disagreement(Refusal(Code.ACCURACY_NOT_MET, cause, hint), feed, output.name)
        log.info("On %s, it met the budget over %d inputs.", runner.name, judged)
        return AccuracyResult(budget=budget, outputs=outputs)

    def _trial(
        self,
        runner: Runner,
        reference: Reference,
        probe: TieProbe,
        ties: Counter[str],
        tallies: dict[str, Tally],
    ) -> TrialResult:
        at = f"{describe_shapes(reference.shapes)} ({reference.label})"
        hint = _REWRITE if reference.shapes == self.references[0].shapes else _FROZEN_SIZE
        try:
            results = self.padding.trimmed(runner.run(reference.feed))
        except PastBound:
            raise
        except Exception as error:
            cause = f"The model runs at {at}, but {runner.name} fails there: {gist(error)}"
            refusal = Refusal(Code.RUN_FAILED, cause, hint, detail=error)
            raise Disagreement(refusal, reference.feed) from error
        comparisons = []
        for name, wanted in zip(self.outputs, reference.results.values(), strict=True):
            got, gives = results.get(name), f"At {at}, {runner.name} gives '{name}'"
            if not isinstance(got, np.ndarray) or got.dtype != wanted.dtype:
                found = getattr(got, "dtype", type(got).__name__)
                cause = f"{gives} as {found}, and the model as {wanted.dtype}."
                refusal = Refusal(
                    Code.TYPE_MISMATCH, cause, "Cast it in the model, with .to(dtype)."
                )
                raise Disagreement(refusal, reference.feed, name, wanted)
            if got.shape != wanted.shape:
                cause = f"{gives} the shape {list(got.shape)}, and the model {list(wanted.shape)}."
                refusal = Refusal(Code.SHAPE_MISMATCH, cause, hint)
                raise Disagreement(refusal, reference.feed, name, wanted)
            if self.budget and not reference.held_out and np.isnan(wanted).any():
                comparisons.append(Comparison(np.zeros(0)))  # int8 has no NaN to pass on
                continue
            if (
                self.budget
                and same_fillers(got, wanted)
                and (not self.judges_each or is_near(got, wanted))
            ):
                if reference.held_out:
                    tallies[name].add(got, wanted)
                comparisons.append(Comparison(np.zeros(0), largest_error(got, wanted)))
                continue
            comparisons.append(comparison := compare(got, wanted, self.tolerance))
            if comparison.agrees:
                if self.keeps_spread and wanted.dtype.kind == "f":
                    tallies[name].add(got, wanted)
                continue
            ties[name] += comparison.differing.size
            if (
                wanted.dtype.kind == "f"
                or ties[name] > self.ties_allowed(name)
                or not probe.explains(
                    reference.feed, name, comparison.differing, got, wanted, self.padding
                )
            ):
                refusal = _value_mismatch(gives, got, wanted, comparison, hint)
                raise Disagreement(refusal, reference.feed, name, wanted, got)
        return TrialResult(
            label=reference.label,
            shapes=reference.shapes,
            max_error=max(comparison.max_error for comparison in comparisons),
            tolerance_used=max(comparison.tolerance_used for comparison in comparisons),
        )


def tie_warnings(check: Check) -> list[Finding]:
    """What a check that passed left out: near ties, and inputs that went past a bound."""
    findings = []
    if check.ties:
        summary = (
            f"On {check.runner}, {check.ties} integers over {len(check.trials)} test inputs differ "
            "from the model's. Each was decided by values that are within the tolerance of a tie."
        )
        findings.append(caution(Caution.NEAR_TIES, summary))
    if check.overflows:
        summary = (
            f"On {check.runner}, {check.overflows} of {check.overflows + len(check.trials)} test "
            "inputs went past the spec's bound on a size. The graph flagged each, and they were "
            "not compared. Raise `pad_to` if real inputs can be like them."
        )
        findings.append(caution(Caution.WEAK_CHECK, summary))
    return findings


def _past_bound(which: str, reference: Reference) -> Disagreement:
    cause = f"{which} past the bound that `pad_to`, `low` or `high` puts on a size."
    hint = "Raise that bound, or send inputs that stay within it as `samples`."
    return Disagreement(Refusal(Code.DATA_DEPENDENT_SHAPE, cause, hint), reference.feed)


def _value_mismatch(
    gives: str, got: Array, wanted: Array, comparison: Comparison, hint: str
) -> Refusal:
    first = int(comparison.differing[0])
    position = [int(index) for index in np.unravel_index(first, wanted.shape)]
    cause = (
        f"{gives} other values in {comparison.differing.size} of {wanted.size} places. At "
        f"{position} it has {got.flat[first]!s}, and the model {wanted.flat[first]!s}."
    )
    hints = [hint]
    if 1 < comparison.tolerance_used < 50:
        cause += f" The largest error is {comparison.tolerance_used:.2g} times the tolerance."
        hints.insert(0, "An error this small may be rounding. If you accept it, set `tolerance`.")
        if wanted.dtype == np.float16:
            hints.insert(0, 'For a model in half precision, "precision": "fp16" sets a tolerance.')
    return Refusal(Code.VALUE_MISMATCH, cause, *hints)
