"""Keeps the report as the stages go, and tells the caller of each step."""

from __future__ import annotations

import logging
import shutil
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from modelkiln.contracts.events import Draft, Dumped, Message, StageEnded, StageStarted
from modelkiln.contracts.limits import Limits, in_force
from modelkiln.contracts.refusal import Refusal, as_refusal
from modelkiln.contracts.report import (
    Artifact,
    Failure,
    Finding,
    Report,
    StageName,
    StageStatus,
)
from modelkiln.sandbox.output import cut_dump

log = logging.getLogger(__name__)

MAX_DUMP_CHARACTERS = Limits.dump_characters


class StageFailed(Exception):
    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.cause)
        self.failure = failure


class Journal:
    def __init__(self, emit: Callable[[Message], None]) -> None:
        self._emit = emit
        self.report = Report()
        self.round = 1
        self.running: StageName = "inspect"
        self._skipped: str | None = None

    @contextmanager
    def stage(self, name: StageName) -> Iterator[None]:
        """Turns any error inside into StageFailed."""
        self.running, self._skipped = name, None
        self.save()
        self._emit(StageStarted(stage=name, round=self.round))
        start = time.monotonic()
        try:
            yield
        except Exception as error:
            failure = as_refusal(error).at(name)
            if not isinstance(error, Refusal):
                log.error("%s", traceback.format_exc().rstrip())
            elif failure.detail:
                log.error("%s", failure.detail)
            log.error("%s: %s", failure.code, failure.cause)
            self._end("failed", start, None)
            raise StageFailed(failure) from None
        self._end("skipped" if self._skipped else "succeeded", start, self._skipped)

    def skip(self, reason: str) -> None:
        """Marks the running stage as one that did not do its work."""
        log.info("Skipped: %s", reason)
        self._skipped = reason

    def _end(self, status: StageStatus, start: float, reason: str | None) -> None:
        name, seconds = self.running, round(time.monotonic() - start, 3)
        total = round(self.report.stage(name).seconds + seconds, 3)
        self.report = self.report.with_stage(name, status=status, reason=reason, seconds=total)
        self._emit(
            StageEnded(stage=name, round=self.round, status=status, seconds=seconds, reason=reason)
        )

    def dump(self, name: str, text: str) -> None:
        text = cut_dump(text, in_force().dump_characters)
        text = text.replace("\0", "").encode(errors="replace").decode()
        names = list(dict.fromkeys([*self.report.stage(self.running).dumps, name]))
        self.report = self.report.with_stage(self.running, dumps=names)
        self._emit(Dumped(stage=self.running, round=self.round, name=name, text=text))
        self.save()

    def save(self) -> None:
        """The report as it is now stands if this process dies."""
        self._emit(Draft(report=self.report))

    def record(self, **fields: object) -> None:
        self.report = self.report.model_copy(update=fields)
        if fields.get("archive"):  # loading it comes next, and may kill this process
            self.save()

    def append(self, field: str, *items: object) -> None:
        self.record(**{field: [*getattr(self.report, field), *items]})

    def warn(self, findings: Iterable[Finding]) -> None:
        for finding in findings:
            log.warning("warning: %s", finding.summary)
            self.append("warnings", finding)

    def publish(self, files: Iterable[Path], folder: Path) -> None:
        """Moves files that passed their checks to where the caller takes and hashes them."""
        for file in files:
            size = file.stat().st_size
            shutil.move(file, folder / file.name)  # before Linux 5.19, Landlock makes this a copy
            self.append("artifacts", Artifact(name=file.name, bytes=size, sha256=""))
