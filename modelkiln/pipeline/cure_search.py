"""Tries cures on an engine whose results are wrong, within a bound on engines and on time.

All the while, the report is about the first engine and its failure, so a job that is killed still
tells of that. An engine on trial has a folder of its own, and is published only if it wins.

No cure is tried if the spec has `"repairs": "none"`, or if the engine does not load. A level that
the spec sets is never lowered. At either bound, or if memory runs out or an engine has broken CUDA,
the search stops and publishes the best engine that was right. With none, the job fails with the
disagreement, and keeps model.onnx with no cure in it.
"""

from __future__ import annotations

import logging
import shutil
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from time import monotonic

from modelkiln.contracts.codes import Code
from modelkiln.contracts.events import Dumped
from modelkiln.contracts.measurements import Measurements, Timing
from modelkiln.contracts.recipe import Cure
from modelkiln.contracts.refusal import Refusal, gist
from modelkiln.contracts.report import Engine, Failure, Latency, Repair
from modelkiln.diagnose import wrong_engine
from modelkiln.graph import stripping
from modelkiln.pipeline import build, cures
from modelkiln.pipeline.candidate import Candidate, Results
from modelkiln.pipeline.job import Job
from modelkiln.pipeline.journal import Journal, StageFailed
from modelkiln.pipeline.publisher import publish
from modelkiln.pipeline.steps import Step
from modelkiln.pipeline.validation import with_bundles
from modelkiln.validate.cure_plan import MOST_ENGINES, CurePlan, Key, Trial, Verdict, key_of
from modelkiln.validate.sites import sites_of
from modelkiln.validate.validation import Fault, Pursuit, WrongResults, search_seconds

log = logging.getLogger(__name__)

# Shares of the job's time limit, by which each must have ended.
_CURES_BY, _REPRODUCER_BY = 0.8, 0.95
_TIMES_LONGEST = 1.5
"""An engine is begun only if there is time for so many times the longest so far."""
_FOLDER = "cures"
_LEVELS = (2, 1, 0)
"""Those below TensorRT's default."""
_OF_THE_MACHINE = (Code.OUT_OF_MEMORY, Code.GPU_OUT_OF_MEMORY, Code.GPU_UNAVAILABLE)
_WITHOUT = {
    "wrong": "Without that, its results were wrong{}.",
    "marginal": "Without that, its error came too near the tolerance.",
    "unchecked": "No engine was checked without that, so it may not be needed.",
}
_NONE_ALLOWED = (
    'The spec has "repairs": "none". With "safe", the job looks for a build that is right.'
)
_LEVEL_IS_SET = "The spec sets `engine.optimization_level`, so no lower level was tried."
_FOR_NVIDIA = (
    "model.onnx passed `verify`, so the fault is in the engine that was built from it. {}Try "
    "another release of TensorRT, and report the fault to NVIDIA{}."
)
_OWN_PLUGINS = "Rule out your own plugins first. "


class CureSearch:
    def __init__(self, job: Job, journal: Journal) -> None:
        self._job, self._journal = job, journal
        self._plan: CurePlan | None = None
        self._trials: list[Trial] = []
        self._ran: list[Cure] = []
        """The cures of the engines that ran and were wrong."""
        self._faults: dict[Key, tuple[Failure, Fault]] = {}
        """Of the last engine, and of the one with the plan's held cures."""
        self._dumps: list[Dumped] = []
        """Of the engine on trial. Only the winner's are sent."""
        self._best: tuple[Candidate, list[Dumped]] | None = None
        self._most_used = 1.0
        """Of the tolerance: half of what the first right engine left is to stay."""
        self._began = self._longest = 0.0
        self._stopped: str | None = None

    @property
    def has_begun(self) -> bool:
        return self._plan is not None

    @property
    def pursuit(self) -> Pursuit:
        """What `validate` is to find out about the engine that is being built, if it is wrong."""
        if self._job.recipe:  # the converter starts again without it, and searches then
            return Pursuit(until=0)
        if not self._trials:
            return Pursuit(self._by(_CURES_BY), times=self._job.spec.repairs != "none")
        suspect = self._trials[-1].suspect
        return Pursuit(self._by(_CURES_BY) if suspect else 0, suspect, times=True)

    def answers(self, candidate: Candidate, refusal: Refusal) -> bool:
        is_engine = candidate.built is not None and candidate.built.engine is not None
        is_wrong = is_engine and isinstance(refusal, WrongResults)
        return self.has_begun or (is_wrong and not self._job.recipe)

    def stand_by(self, candidate: Candidate) -> None:
        """Notes the published candidate that is about to be built. Cures are applied to that."""
        self.base, self._began = candidate, monotonic()

    def lost(self, candidate: Candidate, refused: StageFailed) -> None:
        failure, verdict = refused.failure, Verdict("unchecked")
        if candidate.built:
            candidate.built.file.unlink(missing_ok=True)
        if candidate.is_on_trial or not self.has_begun:  # else the step made no candidate
            self._journal.lost(candidate, f"{failure.code}: {failure.cause}")
        if isinstance(refused.refusal, WrongResults):
            fault = refused.refusal.fault
            self._ran += candidate.cures
            self._faults[key_of(candidate.cures)] = failure, fault
            layer = fault.layer.node if fault.layer else None
            verdict = Verdict("wrong", fault.is_searched, layer, fault.timing)
        elif failure.code in _OF_THE_MACHINE:
            self._stopped = f"The search then had to stop. {failure.cause}"
        if self._plan:
            self._plan.record(self._trials[-1].cures, verdict)
        else:
            self._first = candidate
            self._journal.report_on(candidate, failure)
            self._journal.save()
            self._plan = self._new_plan(verdict)

    def passed(self, candidate: Candidate) -> None:
        """Fewer cures are chosen on the inputs that check them, so they must leave a margin."""
        assert self._plan is not None
        checks = (check for check in candidate.results.checks if check.stage == "validate")
        used = max((trial.tolerance_used for check in checks for trial in check.trials), default=0)
        is_marginal = self._best is not None and used > self._most_used
        verdict = Verdict("marginal" if is_marginal else "right", timing=_usual_timing(candidate))
        self._plan.record(self._trials[-1].cures, verdict)
        if is_marginal:
            self._journal.lost(candidate, f"It passed, but used {used:.0%} of the tolerance.")
            return
        if self._best:
            self._journal.lost(self._best[0], "It was right, but so was one with fewer cures.")
        else:
            self._most_used = (used + 1) / 2
        self._best = candidate, self._dumps

    def next_step(self) -> Step | None:
        """Gives the step that makes the next candidate from `base`, if there is to be one."""
        assert self._plan is not None
        trial = None if self._job.spec.repairs == "none" else self._plan.next_trial()
        self._faults = {(key := key_of(self._plan.held)): self._faults[key]}
        self._journal.report_on(self._first, self._faults[key][0])
        self._sweep()
        now = monotonic()
        self._began, self._longest = now, max(self._longest, now - self._began)
        if trial is None or self._stopped:
            return None
        if len(self._trials) == MOST_ENGINES:
            self._stopped = f"The search stopped at its limit of {MOST_ENGINES} engines."
        elif now + _TIMES_LONGEST * self._longest > self._by(_CURES_BY):
            self._stopped = "The job had no time for more. MODELKILN_JOB_SECONDS sets its limit."
        if self._stopped:
            return None
        self._trials.append(trial)
        self._dumps = []
        return self._on_trial

    def conclude(self) -> Candidate:
        """Publishes the best engine that was right. With none, it raises StageFailed."""
        if self._best is None:
            raise self._given_up()
        candidate, dumps = self._best
        entries = {cure: self._entry(cure, candidate) for cure in candidate.cures}
        candidate = replace(candidate, cures=entries, is_on_trial=False)
        with self._journal.stage("validate", candidate.round), ExitStack() as gpu_lock:
            log.info("The engine is right with %s.", "; ".join(map(str, candidate.cures)))
            for dump in dumps:
                self._journal.send(dump)
            if "triton" in self._job.spec.bundles:  # which loads the engine
                build.take_gpu(self._job, gpu_lock)
            return with_bundles(
                self._job, publish(self._job, candidate, self._journal), self._journal
            )

    @property
    def _engine(self) -> Engine:
        assert self._first.built is not None
        assert self._first.built.engine is not None
        return self._first.built.engine

    def _by(self, share: float) -> float:
        return self._journal.started + share * self._job.request.limits.seconds

    def _new_plan(self, first: Verdict) -> CurePlan:
        spec, order, lowered = self._job.spec, self.base.order, self.base.lowered
        assert order is not None
        sites = sites_of(stripping.load(order.onnx), lowered.layers_by_node if lowered else {})
        levels = _LEVELS if spec.engine.optimization_level is None else ()
        return CurePlan(sites, first, levels, is_quantized=spec.is_quantizing)

    def _on_trial(self, job: Job, base: Candidate) -> Candidate:
        def hold(name: str, text: str) -> None:
            self._dumps.append(self._journal.dumped(name, text))

        assert base.order is not None
        # It ran at its range's ends, where it is run again, so it need not be built for each.
        base = replace(base, order=replace(base.order, depends_on_sizes=False), is_on_trial=True)
        folder = job.scratch / _FOLDER / str(len(self._trials))
        return cures.cured(job, base, self._trials[-1].cures, folder, hold)

    def _sweep(self) -> None:
        """Removes the files of each engine but the best, and the graph of each but the held."""
        orders = [fault.probe.order for _, fault in self._faults.values()]
        orders += [self._best[0].order] if self._best and self._best[0].order else []
        for folder in {*self._job.scratch.glob(f"{_FOLDER}/*")} - {o.folder for o in orders}:
            shutil.rmtree(folder)

    def _entry(self, cure: Cure, winner: Candidate) -> Repair:
        """Adds what the engine without that one cure showed."""
        assert self._plan is not None
        entry, without = winner.cures[cure], self._plan.without(cure, winner.cures)
        without = without or Verdict("unchecked")
        first = f", first at '{cure.seen_at}'" if cure.seen_at else ""
        entry = cures.explained(entry, _WITHOUT[without.outcome].format(first))
        before, after = without.timing, _usual_timing(winner)
        if not (before and after and before.cuda_graph == after.cuda_graph):
            return entry
        latency = Latency(shapes=after.shapes, without_ms=before.p50_ms, with_ms=after.p50_ms)
        return entry.model_copy(update={"latency": latency})

    def _given_up(self) -> StageFailed:
        """Ends the job with the fault that no cure has moved, and with a reproducer of it."""
        [(failure, fault)], journal = self._faults.values(), self._journal
        failure = failure.model_copy(update={"hints": [*self._what_was_tried(), *failure.hints]})
        journal.report_on(self._first, failure)
        try:
            with journal.stage("validate", self._first.round):
                if found := self._reproducer(fault):
                    publish(self._job, self._first.gaining(found), journal)
                    failure = failure.model_copy(update={"reproducer": found.files[0].name})
                raise Refusal(Code(failure.code), failure.cause)
        except StageFailed as stopped:
            has_own = any(plugin.library for plugin in self._engine.plugins)
            attached = f", with {failure.reproducer}" if failure.reproducer else ""
            advice = _FOR_NVIDIA.format(_OWN_PLUGINS * has_own, attached)
            stopped.failure = failure.model_copy(update={"hints": [advice, *failure.hints]})
            return stopped

    def _what_was_tried(self) -> Iterator[str]:
        if self._job.spec.repairs == "none":
            yield _NONE_ALLOWED
            return
        tried = "; ".join(dict.fromkeys(map(str, self._ran)))
        said = f"No cure made the engine right. These were tried: {tried}."
        yield " ".join(
            filter(None, (said if tried else "No engine with a cure was run.", self._stopped))
        )
        if self._job.spec.engine.optimization_level:
            yield _LEVEL_IS_SET

    def _reproducer(self, fault: Fault) -> Results | None:
        job, seconds = self._job, search_seconds()
        if not seconds:
            return None
        try:
            with ExitStack() as gpu_lock:
                build.take_gpu(job, gpu_lock)
                deadline = min(monotonic() + seconds, self._by(_REPRODUCER_BY))
                found = wrong_engine.smallest(fault, deadline, self._longest)
            if found is None:
                log.info("No graph was seen to differ by itself, so there is no reproducer.")
                return None
            report = self._journal.report
            file, about = wrong_engine.pack(found, self._engine, report, job.request.folder)
        except Exception as error:
            log.info("No reproducer could be made: %s", gist(error))
            return None
        return Results([file], fields={"reproducer": about})


def _usual_timing(candidate: Candidate) -> Timing | None:
    measured = candidate.results.fields.get("measurements")
    timings = measured.profiles[0].timings if isinstance(measured, Measurements) else []
    return next((timing for timing in timings if timing.label == "usual"), None)
