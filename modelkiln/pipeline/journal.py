"""The record of a job, which only grows, and from which its report is made."""

from __future__ import annotations

import logging
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from modelkiln.contracts.events import Draft, Dumped, Message, StageEnded, StageStarted
from modelkiln.contracts.limits import in_force
from modelkiln.contracts.refusal import Refusal, as_refusal
from modelkiln.contracts.report import (
    Attempt,
    Failure,
    Finding,
    Report,
    Stage,
    StageName,
    StageStatus,
)
from modelkiln.pipeline.candidate import Candidate
from modelkiln.sandbox.output import cut_dump

log = logging.getLogger(__name__)


class StageFailed(Exception):
    """Ends a stage. `refusal` has what the report's `failure` leaves out, for the search."""

    def __init__(self, refusal: Refusal, stage: StageName) -> None:
        super().__init__(refusal.cause)
        self.refusal, self.failure = refusal, refusal.at(stage)


class Journal:
    """Runs the stages' clocks, tells the caller of each step, and keeps what was tried."""

    def __init__(self, emit: Callable[[Message], None], facts: Report) -> None:
        self._emit, self._facts = emit, facts
        self.started = time.monotonic()
        self._runs: list[StageEnded] = []
        self._dumps: dict[tuple[StageName, str], None] = {}
        self._attempts: dict[int, Attempt] = {}
        self._losses: dict[int, str] = {}
        self._subject: Candidate | None = None
        self._failure: Failure | None = None
        self._running = StageStarted(stage="inspect", round=1)
        self._skipped: str | None = None

    @property
    def report(self) -> Report:
        """What was found of the model, then the candidate that it is about, and every attempt."""
        report = self._subject.described_in(self._facts) if self._subject else self._facts
        attempts = [
            attempt.model_copy(update={"lost": self._losses.get(number)})
            for number, attempt in self._attempts.items()
        ]
        changes = {
            "stages": [*map(self._summary, report.stages)],
            "attempts": [*report.attempts, *attempts],
            "failure": self._failure or report.failure,
        }
        return report.model_copy(update=changes)

    def _summary(self, stage: Stage) -> Stage:
        """Time and dumps are those of all rounds. The status is from the subject's own."""
        runs = [run for run in self._runs if run.stage == stage.name]
        changes: dict[str, object] = {
            "seconds": round(stage.seconds + sum(run.seconds for run in runs), 3),
            "dumps": stage.dumps + [name for of, name in self._dumps if of == stage.name],
        }
        if self._subject and stage.name != "inspect":
            runs = [run for run in runs if run.round in self._subject.rounds]
        if runs:
            changes |= {"status": runs[-1].status, "reason": runs[-1].reason}
        return stage.model_copy(update=changes)

    def record(self, **facts: object) -> None:
        """Notes fields of the report that hold whichever candidate wins."""
        self._facts = self._facts.model_copy(update=facts)

    def warn(self, findings: Iterable[Finding]) -> None:
        for finding in findings:
            log.warning("warning: %s", finding.summary)
            self.record(warnings=[*self._facts.warnings, finding])

    def tried(self, candidate: Candidate) -> None:
        self._attempts[candidate.round] = candidate.as_attempt()

    def lost(self, candidate: Candidate, why: str) -> None:
        self._losses[candidate.round] = why

    def report_on(self, candidate: Candidate, failure: Failure | None = None) -> None:
        """Makes it the report's subject. A `failure` is reported if the process then crashes."""
        known = self._subject.warnings if self._subject else []
        for finding in candidate.warnings:
            if finding not in known:
                log.warning("warning: %s", finding.summary)
        self._subject, self._failure = candidate.without_graphs(), failure

    def save(self) -> None:
        """Sends the report as it is now, which stands if this process dies."""
        self._emit(Draft(report=self.report))

    @contextmanager
    def stage(self, name: StageName, number: int = 1) -> Iterator[None]:
        """Runs a stage in the round with that number. Any error inside becomes StageFailed."""
        self._running, self._skipped = StageStarted(stage=name, round=number), None
        self.save()
        self._emit(self._running)
        start = time.monotonic()
        try:
            yield
        except Exception as error:
            failed = StageFailed(as_refusal(error), name)
            if not isinstance(error, Refusal):
                log.error("%s", traceback.format_exc().rstrip())
            elif failed.failure.detail:
                log.error("%s", failed.failure.detail)
            log.error("%s: %s", failed.failure.code, failed.failure.cause)
            self._end("failed", start, None)
            raise failed from None
        self._end("skipped" if self._skipped else "succeeded", start, self._skipped)

    def _end(self, status: StageStatus, start: float, reason: str | None) -> None:
        at, seconds = self._running, round(time.monotonic() - start, 3)
        self._runs.append(
            StageEnded(
                stage=at.stage, round=at.round, status=status, seconds=seconds, reason=reason
            )
        )
        self._emit(self._runs[-1])

    def skip(self, reason: str) -> None:
        """Marks the running stage as one that did not do its work."""
        log.info("Skipped: %s", reason)
        self._skipped = reason

    def dump(self, name: str, text: str) -> None:
        self.send(self.dumped(name, text))

    def dumped(self, name: str, text: str) -> Dumped:
        """Makes a dump of the running stage, and does not send it."""
        text = cut_dump(text, in_force().dump_characters)
        text = text.replace("\0", "").encode(errors="replace").decode()
        at = self._running
        return Dumped(stage=at.stage, round=at.round, name=name, text=text)

    def send(self, dump: Dumped) -> None:
        self._dumps[dump.stage, dump.name] = None
        self._emit(dump)
        self.save()
