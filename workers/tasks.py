"""What a worker does when the bell rings.

It waits out an outage of the database or the store, and keeps its work. Any other error lets the
lease run out, for the sweeper.
"""

from __future__ import annotations

import logging
import tempfile
import threading
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from app import logs
from app.backend import Backend
from app.blobs import Staged
from app.jobs import attempts, cache
from app.leases import Lease, LeaseLost
from app.outages import OUTAGES, outlast
from app.stores import Missing
from app.tables import Job
from app.uploads import inspections
from modelkiln import Converter, Report, identity
from modelkiln.contracts.report import Inspection
from modelkiln.contracts.spec import StoredSpec
from modelkiln.diagnose.codes import Code
from modelkiln.diagnose.refusal import Refusal
from workers.heartbeat import heartbeat
from workers.presence import Presence
from workers.recorder import recording

log = logging.getLogger(__name__)

_BLOB_LOST = Refusal(
    Code.DAMAGED_FILE,
    "The service's store has lost the uploaded file, or changed it.",
    "Upload the file again. The operator can look for more such files with `modelkiln doctor`.",
)


@dataclass(frozen=True)
class Tasks:
    backend: Backend
    converter: Converter
    presence: Presence
    stop: threading.Event
    """Set when the worker is shutting down. What it holds is handed back."""

    def convert(self, _job_id: str) -> None:
        """Runs the pool's jobs that it has the target for, in their fair order, to the last."""
        while self._is_able() and (claim := self._claim()):
            lease = claim.lease
            logs.job(lease.id, f"started, attempt {lease.attempt}")
            try:
                with (
                    self._folder() as folder,
                    heartbeat(lease, self.stop, lambda row: row.cancel_requested) as halt,
                ):
                    if not self._answered_from_cache(claim):
                        report = self._run(claim, Path(folder), halt)
                        self._end(lease, report, Path(folder), halt)
            except LeaseLost:
                logs.job(lease.id, f"attempt {lease.attempt} is no longer this worker's")

    def _claim(self) -> attempts.Claim | None:
        here = self.presence
        ours = identity.digest(here.machine.model_dump(), self.converter.identity())
        return attempts.claim_next(self.backend, here.pool, here.id, here.targets, ours)

    def _answered_from_cache(self, claim: attempts.Claim) -> bool:
        with suppress(*OUTAGES):  # converting waits one out
            earlier = cache.earlier_result(self.backend, claim.job)
            if earlier and (report := attempts.finish_as(claim.lease, earlier)):
                logs.job(claim.job.id, f"{report.status}, as {report.cached_from} did")
                return True
        return False

    def _is_able(self) -> bool:
        """With a full disk, a worker would take every job in the queue and fail it."""
        if not self.backend.scratch.has_room():
            log.warning("This worker's disk is full, so it takes no work until there is room.")
            while not (self.stop.wait(1) or self.backend.scratch.has_room()):
                pass
        return not self.stop.is_set()

    def _run(self, claim: attempts.Claim, folder: Path, halt: threading.Event) -> Report | None:
        """None if it was halted."""
        job = claim.job
        try:
            model = self._fetch(claim.model, folder, halt)
            samples = self._fetch(job.samples, folder, halt) if job.samples else None
            recipes = outlast(lambda: cache.recipes_for(self.backend, job), halt)
        except Missing:
            return Report().failed(_BLOB_LOST.at("inspect"))
        except OUTAGES:
            return None
        with recording(claim.lease, self.stop) as record:
            return self.converter.convert(
                model,
                folder / "out",
                StoredSpec.model_validate(job.spec),
                samples=samples,
                on_event=record,
                cancel=halt,
                sidecars=False,  # what lies beside a blob is other people's
                recipes=recipes,
            )

    def _end(
        self, lease: Lease[Job], report: Report | None, folder: Path, halt: threading.Event
    ) -> None:
        def give_up() -> None:
            with lease.fenced() as (session, job):
                attempts.give_up(session, job, None)
            logs.job(job.id, "handed back" if job.status == "queued" else job.status)

        cancelled = outlast(lease.peek, self.stop).cancel_requested
        if report and self._stands(report, cancelled=cancelled):
            files = _staged(report, folder / "out")
            with suppress(*OUTAGES):  # halted while a server was down
                outlast(lambda: attempts.finish(lease, report, files), halt)
                code = f": {report.failure.code}" if report.failure else ""
                logs.job(lease.id, report.status + code)
                return
        outlast(give_up, self.stop)

    def _stands(self, report: Report, *, cancelled: bool) -> bool:
        if report.status == "cancelled":
            return cancelled
        # systemd sends its SIGTERM to the model's process too, which then looks like a crash.
        return report.status == "succeeded" or not self.stop.is_set()

    def inspect(self, upload_id: str) -> None:
        if not self._is_able() or (claim := inspections.claim(self.backend, upload_id)) is None:
            return
        lease, upload = claim
        with suppress(LeaseLost), self._folder() as folder, heartbeat(lease, self.stop) as halt:
            try:
                model = self._fetch(str(upload.sha256), Path(folder), halt)
                found = self.converter.inspect(model, cancel=halt, sidecars=False)
            except Missing:
                found = Inspection(failure=_BLOB_LOST.at("inspect"))

            def end() -> None:
                with lease.fenced() as (_, row):
                    if found.model or (found.failure and not self.stop.is_set()):
                        inspections.end(row, found)
                    else:
                        inspections.give_up(row, None)

            outlast(end, self.stop)

    def _folder(self) -> tempfile.TemporaryDirectory[str]:
        return tempfile.TemporaryDirectory(dir=self.backend.scratch.path)

    def _fetch(self, sha256: str, folder: Path, halt: threading.Event) -> Path:
        return outlast(lambda: self.backend.blobs.fetch(sha256, folder), halt)


def _staged(report: Report, out: Path) -> dict[str, Staged]:
    """The converter took the hashes, once the job's processes had ended."""
    return {a.name: Staged(out / a.name, a.sha256, a.bytes) for a in report.artifacts}
