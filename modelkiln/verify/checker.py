"""Holds a converted model against the references. Serves both `verify` and `validate`.

The check may leave out three kinds of input, and counts each for a warning:

- One on which a padded graph flags an overflow. The check fails if that is a sample, or if no input
  with a non-empty result is left.
- One that the referee sets aside. If it had one of the three required shapes, another is drawn.
- One with unequal sizes on which what was built gives an error. A wrong result for it still fails.
"""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from modelkiln.contracts.codes import Code
from modelkiln.contracts.precision import AccuracyResult
from modelkiln.contracts.refusal import GpuOutOfMemory, Refusal
from modelkiln.contracts.report import AppliedTolerance, Check, Output, StageName, TrialResult
from modelkiln.contracts.spec import Accuracy
from modelkiln.graph.feeds import Array, Feed
from modelkiln.runners.onnx_runtime import Runner
from modelkiln.sources.base import Results
from modelkiln.verify import referee, sequences
from modelkiln.verify.budget import Tally, shortfall
from modelkiln.verify.compare import Comparison, compare, largest_error
from modelkiln.verify.excuses import MOST_DECISIONS, Excuses
from modelkiln.verify.mismatches import UNDECIDED, Disagreement, Mismatch, past_bound
from modelkiln.verify.padded_outputs import Padding, PastBound
from modelkiln.verify.references import Reference
from modelkiln.verify.tally import ERROR, Detections, is_near, matched, same_fillers

log = logging.getLogger(__name__)

_MOST_DRAWN_AGAIN = 3
_NOT_MEASURED = Comparison(np.zeros(0))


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
    detections: Sequence[Detections] = ()
    """Under a budget, these outputs are compared on the boxes that match."""
    keeps_spread: bool = False
    """Whether errors must be small against an output's spread too: an offset widens a tolerance."""

    def ties_allowed(self, name: str) -> float:
        index = self.outputs.index(name)
        elements = sum([*other.results.values()][index].size for other in self.references)
        return max(2 * (elements > 400), MOST_DECISIONS * elements, self.most_ties.get(name, 0))

    def expecting(self, outputs: Sequence[Output], overflow: str | None = None) -> Checker:
        """For a graph with padded outputs, or with one that flags a size past its capacity."""
        counts = {output.name: output.count for output in outputs if output.count}
        return replace(self, padding=Padding(counts, overflow))

    def starting_with(self, feed: Feed) -> Checker:
        """With that input first, or the whole sequence of calls that it is in."""
        own = next((r.call for r in self.references if r.feed is feed), None)

        def is_later(other: Reference) -> bool:
            return not (other.feed is feed or (own and other.call and other.call[0] == own[0]))

        return replace(self, references=sorted(self.references, key=is_later))

    def check(self, runner: Runner, stage: StageName) -> Check:
        """Raises a Refusal at the first disagreement."""
        return _Run(self, runner, stage).check()


class _Run:
    def __init__(self, checker: Checker, runner: Runner, stage: StageName) -> None:
        self._checker, self._runner, self._stage = checker, runner, stage
        self._tallies = {name: Tally(name) for name in checker.outputs}
        self._excuses = self._new_excuses()
        self._states: dict[tuple[int, int], Feed] = {}
        """The runner's own state for each later call of a sequence."""
        self._compared: list[tuple[Reference, TrialResult]] = []
        self._set_aside = self._overflows = self._unequal = 0

    def _new_excuses(self) -> Excuses:
        checker = self._checker
        most = {name: checker.ties_allowed(name) for name in checker.outputs}
        return Excuses(len(checker.references), most, self._stage in ("build", "validate"))

    def check(self) -> Check:
        checker, name = self._checker, self._runner.name
        first, *others = checker.references
        self._meet(first)
        # A second run shows state that the runner keeps. What it excuses has been counted.
        counted = self._excuses, self._set_aside
        self._excuses = self._new_excuses()
        self._meet(replace(first, label="the first input again", held_out=False, another=None))
        self._excuses, self._set_aside = counted
        for reference in others:
            self._meet(reference)
        if self._overflows and not any(
            all(array.size for array in each.results.values()) for each, _ in self._compared
        ):
            raise past_bound("Every test input with a non-empty result goes", first)
        check = Check(
            stage=self._stage,
            runner=name,
            tolerance=checker.tolerance,
            trials=[trial for _, trial in self._compared],
            ties=self._excuses.ties,
            rounded=self._excuses.rounded,
            set_aside=self._set_aside,
            overflows=self._overflows,
            unequal_refused=self._unequal,
        )
        if checker.budget:
            judged = [trial for reference, trial in self._compared if reference.held_out]
            accuracy = self._accuracy(checker.budget, len(judged))
            changes = {"tolerance": None, "accuracy": accuracy, "trials": judged}
            return check.model_copy(update=changes)
        for tally in self._tallies.values() if checker.keeps_spread else ():
            if missed := shortfall(tally.result(), Accuracy(error=ERROR)):
                refusal = Refusal(Code.VALUE_MISMATCH, f"'{tally.name}' has {missed}.")
                raise Disagreement(refusal, first.feed, tally.name)
        log.info(
            "On %s, it agreed with the model on %d inputs, using at most %.2g of the tolerance.",
            name,
            len(check.trials),
            max((trial.tolerance_used for trial in check.trials), default=0),
        )
        return check

    def _accuracy(self, budget: Accuracy, judged: int) -> AccuracyResult:
        references, name = self._checker.references, self._runner.name
        if not judged:
            raise past_bound("Every input that judges the accuracy budget goes", references[0])
        outputs = [tally.result() for tally in self._tallies.values()]
        for output in outputs:
            if missed := shortfall(output, budget):
                cause = f"Over {judged} inputs on {name}, '{output.name}' has {missed}."
                feed = next(r.feed for r in references if r.held_out)
                hint = "If you accept that, set `accuracy`. Otherwise use fp16."
                raise Disagreement(Refusal(Code.ACCURACY_NOT_MET, cause, hint), feed, output.name)
        log.info("On %s, it met the accuracy budget over %d inputs.", name, judged)
        return AccuracyResult(budget=budget, outputs=outputs)

    def _meet(self, reference: Reference, drawn: int = 0) -> None:
        try:
            trial = self._trial(reference)
        except PastBound:
            if reference.is_sample:
                raise past_bound(f"Your {reference.label} goes", reference) from None
            self._overflows += 1
            return
        except Disagreement as fault:
            is_loud = fault.code == Code.RUN_FAILED and self._stage in ("build", "validate")
            if not (is_loud and reference.is_unequal):
                raise
            self._unequal += 1
            return
        if trial:
            self._compared.append((reference, trial))
            return
        self._set_aside += 1
        if reference.another and drawn < _MOST_DRAWN_AGAIN and (new := reference.another()):
            self._excuses.inputs += 1
            self._meet(new.typed_like(reference), drawn + 1)

    def _trial(self, reference: Reference) -> TrialResult | None:
        """None if an output had to be set aside. The others have been compared even then."""
        checker = self._checker
        mismatch = Mismatch(self._runner.name, reference, checker.references[0])
        results = self._results(reference, mismatch)
        names = dict(zip(reference.results, checker.outputs, strict=True))
        paired = self._paired(results, reference)
        found = {
            path: paired.get(name) or self._compare(name, path, results, reference)
            for path, name in names.items()
        }
        disputed = [path for path, comparison in found.items() if not comparison.agrees]
        rulings = referee.rule(
            {path: results[path] for path in disputed},
            {path: reference.results[path] for path in disputed},
            reference.scales,
            checker.tolerance,
            reference.latitude,
            is_guess=reference.is_guess,
        )
        is_compared = True
        for path, ruling in rulings.items():
            name, wanted, more = names[path], reference.results[path], ""
            if ruling.passes or ruling.is_void:
                if self._excuses.sets_aside(ruling, wanted.size):
                    # A guess on which a sum cancels is no tie, and is counted as rounding.
                    if reference.is_guess and ruling.is_smooth and ruling.passes:
                        self._excuses.count(name, ruling)
                    else:
                        is_compared = False
                    if self._excuses.count_set_aside(name):
                        continue
                    more = UNDECIDED
                elif self._excuses.count(name, ruling):
                    continue
                else:
                    more = " Each is near a tie, but there are too many for rounding to explain."
            used = found[path].tolerance_used
            raise mismatch.of_result(name, results[path], wanted, ruling, used, more)
        agreed = [each for each in found.values() if each.agrees] or [_NOT_MEASURED]
        trial = TrialResult(
            label=reference.label,
            shapes=reference.shapes,
            max_error=max(comparison.max_error for comparison in found.values()),
            tolerance_used=max(1.0 if disputed else 0, *(each.tolerance_used for each in agreed)),
        )
        return trial if is_compared else None

    def _results(self, reference: Reference, mismatch: Mismatch) -> Results:
        checker, call = self._checker, reference.call
        state = self._states.pop(call, {}) if call else {}
        state = {name: array for name, array in state.items() if name in reference.feed}
        try:
            results = checker.padding.trimmed(self._runner.run({**reference.feed, **state}))
        except (PastBound, GpuOutOfMemory, MemoryError):
            raise
        except Exception as error:
            raise mismatch.of_run(error) from error
        by_path = {}
        for name, (path, wanted) in zip(checker.outputs, reference.results.items(), strict=True):
            if not isinstance(got := results.get(name), np.ndarray) or got.dtype != wanted.dtype:
                raise mismatch.of_type(name, got, wanted)
            by_path[path] = got
        if call:
            self._states[call[0], call[1] + 1] = sequences.next_state(by_path)
        return by_path

    def _paired(self, results: Results, reference: Reference) -> dict[str, Comparison]:
        """Tallies a detector's outputs. Those that it leaves out are compared like any other."""
        checker, found = self._checker, {}
        got, wanted = (
            dict(zip(checker.outputs, x.values(), strict=True))
            for x in (results, reference.results)
        )
        for group in checker.detections if checker.budget else ():
            sums = self._tallies[group.boxes] if reference.held_out else None
            for name, rows in (matched(group, got, wanted, sums) or {}).items():
                if same_fillers(*rows):
                    if sums:
                        self._tallies[name].add(*rows)
                    found[name] = Comparison(np.zeros(0), largest_error(*rows))
        return found

    def _compare(
        self, name: str, path: tuple[str | int, ...], results: Results, reference: Reference
    ) -> Comparison:
        checker, got, wanted = self._checker, results[path], reference.results[path]
        if got.shape != wanted.shape:
            return Comparison(np.zeros(1))
        if checker.budget and not reference.held_out and np.isnan(wanted).any():
            return _NOT_MEASURED  # a quantized tensor has no NaN to pass on
        if checker.budget and self._is_for_the_budget(got, wanted):
            if reference.held_out:
                self._tallies[name].add(got, wanted)
                if wanted.dtype.kind != "f" and reference.latitude and not checker.judges_each:
                    self._tallies[name].add_labels(got, wanted, reference.latitude, path)
            return Comparison(np.zeros(0), largest_error(got, wanted))
        comparison = compare(got, wanted, checker.tolerance, reference.scales.get(path))
        is_plain = wanted.dtype.kind == "f" and not reference.is_guess
        if comparison.agrees and checker.keeps_spread and is_plain:
            self._tallies[name].add(got, wanted)
        return comparison

    def _is_for_the_budget(self, got: Array, wanted: Array) -> bool:
        return same_fillers(got, wanted) and (not self._checker.judges_each or is_near(got, wanted))
