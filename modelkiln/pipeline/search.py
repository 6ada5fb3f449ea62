"""Decides which candidate to try next, and which failure to report when none is left.

| Refused by           | Answered by                                                  |
| -------------------- | ------------------------------------------------------------ |
| `export` or `verify` | the graph as exported, the next route, or dropping a repair  |
| `build`              | undoing a fusion, keeping layers in float32, or a repair     |
| `validate`           | the cures that `cure_search.py` chooses                      |
"""

from __future__ import annotations

import gc
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from modelkiln.contracts.codes import Code
from modelkiln.contracts.complaint import Complaint
from modelkiln.contracts.refusal import Refusal
from modelkiln.contracts.report import Blocker, Failure
from modelkiln.pipeline import cures, steps
from modelkiln.pipeline.build import FormRefusal
from modelkiln.pipeline.candidate import Candidate
from modelkiln.pipeline.cure_search import CureSearch
from modelkiln.pipeline.job import Job
from modelkiln.pipeline.journal import Journal, StageFailed
from modelkiln.pipeline.verification import ModelFault
from modelkiln.precision.lowered import NothingLowered
from modelkiln.repairs.report_entries import UNVERIFIABLE
from modelkiln.targets.base import TargetRefusal
from modelkiln.targets.repair_trials import MAX_BUILDS
from modelkiln.verify import evidence

_FEW_WEIGHTS = 2**24
Proposal = tuple[Candidate, steps.Step]
"""A candidate, and the step that is to make the next one from it."""


class Exhausted(Exception):
    """Nothing answers this failure, so the job ends with it."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.cause)
        self.failure = failure


@dataclass(frozen=True)
class _Rejected:
    """A published candidate for which a replacement is sought."""

    candidate: Candidate
    failure: Failure | None = None
    """None if it was kept from the builder."""
    complaints: Sequence[Complaint] = ()
    blockers: Sequence[Blocker] = ()


class Search:
    def __init__(self, job: Job, journal: Journal) -> None:
        self.round = 0
        """The round of the latest proposal."""
        self.cures = CureSearch(job, journal)
        self._job, self._journal = job, journal
        self._routes = [r for r in job.routes if not job.recipe or r.name == job.recipe.route]
        self._attempts = self._builds = 0
        self._blamed: tuple[Candidate, Failure] | None = None
        """Before any graph has passed: the failure to report if none does."""
        self._rejected: _Rejected | None = None
        self._has_published = False

    def start(self) -> Proposal:
        """Proposes the next route. A recipe leaves one route, and its choices."""
        self.round, recipe = self._attempts + 1, self._job.recipe
        candidate = self._entered(
            Candidate(self._routes.pop(0), unfused=recipe.unfused if recipe else {})
        )
        if not self._blamed:
            self._journal.record(followed_recipe=self._job.recipe is not None)
            self._journal.report_on(candidate)
        return candidate, steps.follow_recipe if self._job.recipe else steps.optimize

    def enter(self, candidate: Candidate) -> Candidate:
        """Counts a step's result as an attempt of this round, if it has a new graph or cures."""
        is_new = candidate.graph is not None or candidate.cures
        return self._entered(candidate) if is_new else candidate

    def _entered(self, candidate: Candidate) -> Candidate:
        if self.round not in candidate.rounds:
            candidate = replace(candidate, rounds=(*candidate.rounds, self.round))
            self._attempts += 1
        self._journal.tried(candidate)
        return candidate

    def before_build(self, candidate: Candidate) -> Proposal | None:
        """Proposes what a verified candidate needs before it is built. Raises Exhausted."""
        if candidate.cures:
            return None
        if proposal := self._before_first_build(candidate):
            return proposal
        if (recipe := self._job.recipe) and recipe.cures:
            self._journal.lost(candidate, "An earlier checkpoint's engine needed cures.")
            return self._next_round(candidate, partial(cures.remembered, cures=recipe.cures))
        self.cures.stand_by(candidate)
        return None

    def _before_first_build(self, candidate: Candidate) -> Proposal | None:
        """Settles what it replaces, and proposes lowering it or a preemptive repair."""
        rejected, job = self._rejected, self._job
        if rejected and rejected.candidate.round == candidate.round:  # no step changed it
            if rejected.failure:
                raise self._given_up(replace(rejected, candidate=candidate), rejected.failure)
            self._journal.report_on(candidate)
        elif rejected:
            why = rejected.failure and _why(rejected.failure)
            self._journal.lost(rejected.candidate, why or "It is repaired before it is built.")
        self._rejected = None
        if not job.is_in_its_precision(candidate):
            if not self._has_published:
                self._journal.report_on(candidate)
            return candidate, steps.lower
        if self._has_published:
            return None
        self._has_published = True
        if (
            job.model.parameters > _FEW_WEIGHTS
        ):  # else freeing them costs more time than it is worth
            job.inspected.source.release()  # no other route will be tried
            gc.collect()  # a graph is full of cycles, which would hold its weights in the build
        if candidate.baseline and candidate.baseline.is_dangerous and self._can_repair(candidate):
            self._rejected = _Rejected(candidate)
            return self._next_round(candidate, partial(steps.repair, complaints=()))
        return None

    def answer(self, candidate: Candidate, refused: StageFailed) -> Proposal | None:
        """Proposes what may get past a refusal of this candidate. Raises Exhausted.

        None means that the search for cures is over, and has only to conclude.
        """
        failure, refusal, rejected = refused.failure, refused.refusal, self._rejected
        if self.cures.answers(candidate, refusal):
            self.cures.lost(candidate, refused)
            return self._next_cure()
        if candidate.cures:  # a recipe's, and the converter starts again without that
            raise Exhausted(failure)
        if failure.stage == "build":
            return self._after_build(candidate, failure, refusal)
        if isinstance(refusal, NothingLowered):
            candidate = replace(candidate, lowered=refusal.lowered, artifacts=())
        elif rejected and candidate.graph is not None and not candidate.lowered:  # a repair failed
            if failure.code not in (Code.OUT_OF_MEMORY, Code.GPU_OUT_OF_MEMORY):
                self._journal.lost(candidate, _why(failure))
                drop = partial(steps.drop_repair, failed=candidate, complaints=rejected.complaints)
                return self._next_round(rejected.candidate, drop)
            candidate = rejected.candidate
        elif candidate.baseline is None and not isinstance(refusal, ModelFault):
            return self._after_route(candidate, failure)
        self._journal.report_on(candidate)
        raise Exhausted(failure)

    def improve(self, candidate: Candidate) -> Proposal | None:
        """Proposes fewer cures than those with which this candidate's engine is right, if any."""
        self.cures.passed(candidate)
        return self._next_cure()

    def _next_cure(self) -> Proposal | None:
        step = self.cures.next_step()
        return step and self._next_round(self.cures.base, step)

    def _after_route(self, candidate: Candidate, failure: Failure) -> Proposal:
        """The first route knows the user's code best, and does so before constants are folded."""
        self._journal.lost(candidate, _why(failure))
        first, earlier = self._blamed = self._blamed or (candidate.without_graphs(), failure)
        if candidate.route is first.route and failure.code == earlier.code:
            self._blamed = candidate.without_graphs(), failure
            evidence.keep_candidate(self._job.request.folder)
        self._journal.report_on(*self._blamed)
        if candidate.exported is not None and not self._job.recipe:
            return self._next_round(candidate, steps.as_exported)
        # Another route would freeze a model's state, and pass.
        if self._routes and earlier.code != Code.STATEFUL_MODEL:
            return self.start()
        raise Exhausted(self._blamed[1])

    def _after_build(self, candidate: Candidate, failure: Failure, refusal: Refusal) -> Proposal:
        self._builds += 1
        self._journal.report_on(candidate, failure)
        rejected = _Rejected(candidate, failure)
        if isinstance(refusal, TargetRefusal):
            rejected = _Rejected(candidate, failure, refusal.complaints, refusal.blockers)
        self._rejected = rejected
        if self._builds < MAX_BUILDS and isinstance(refusal, FormRefusal):
            return self._next_round(candidate, steps.fall_back)
        if self._builds < MAX_BUILDS and rejected.complaints and self._can_repair(candidate):
            repair = partial(steps.repair, complaints=rejected.complaints)
            return self._next_round(candidate, repair)
        raise self._given_up(rejected, failure)

    def _next_round(self, candidate: Candidate, step: steps.Step) -> Proposal:
        self.round = self._attempts + 1
        return candidate, step

    def _can_repair(self, candidate: Candidate) -> bool:
        """A repair must be verified, and needs a target to ask."""
        try:
            return bool(self._job.rules and _is_checked(candidate) and self._job.target)
        except Refusal:  # `build` reports that it is not installed
            return False

    def _given_up(self, rejected: _Rejected, failure: Failure) -> Exhausted:
        """Ends the job at `build`, with what the repairs declined and the target's blockers."""
        candidate = rejected.candidate
        hints = (
            [each.as_hint() for each in candidate.repairer.declined] if candidate.repairer else []
        )
        if rejected.complaints and self._job.rules and not _is_checked(candidate):
            hints = [UNVERIFIABLE]
        failure = failure.model_copy(update={"hints": [*dict.fromkeys(hints), *failure.hints]})
        if rejected.blockers:
            first, *others = rejected.blockers
            blockers = [first.model_copy(update={"hints": failure.hints}), *others]
            self._journal.record(blockers=blockers, blockers_complete=True)
        self._journal.report_on(candidate)
        return Exhausted(failure)


def _is_checked(candidate: Candidate) -> bool:
    return candidate.baseline is not None and candidate.baseline.checker is not None


def _why(failure: Failure) -> str:
    return f"{failure.code}: {failure.cause}"
