"""What a worker does with a message. Any other error lets the lease run out, for the sweeper."""

from __future__ import annotations

import logging
import tempfile
import threading
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from app.backend import Backend
from app.blobs import Staged
from app.jobs import attempts, history
from app.leases import Lease, LeaseLost
from app.tables import Job
from app.uploads import inspections
from modelkiln import Converter, Report, Spec
from modelkiln.contracts.events import Event, StageEnded
from workers.heartbeat import heartbeat

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Tasks:
    backend: Backend
    converter: Converter
    stop: threading.Event
    """Set when the worker is shutting down. What it holds is handed back."""

    def convert(self, job_id: str) -> None:
        if self.stop.is_set() or (claim := attempts.claim(self.backend, job_id)) is None:
            return
        lease, job, blobs = claim.lease, claim.job, self.backend.blobs
        _say(job_id, f"started, attempt {lease.attempt}")
        with (
            suppress(LeaseLost),
            tempfile.TemporaryDirectory(dir=self.backend.scratch.path) as out,
            heartbeat(lease, lambda row: row.cancel_requested or self.stop.is_set()) as halt,
        ):
            report = self.converter.convert(
                blobs.path(claim.model),
                out,
                Spec.model_validate(job.spec),
                samples=blobs.path(job.samples) if job.samples else None,
                on_event=partial(_record, lease),
                cancel=halt,
                sidecars=False,  # what lies beside a blob is other people's
            )
            if report.status == "cancelled" and not lease.peek().cancel_requested:
                with lease.fenced() as (session, row):
                    attempts.give_up(session, row, None)
                _say(job_id, "handed back")
                return
            attempts.finish(lease, report, _staged(report, Path(out)))
            _say(job_id, report.status + (f": {report.failure.code}" if report.failure else ""))

    def inspect(self, upload_id: str) -> None:
        if self.stop.is_set() or (claim := inspections.claim(self.backend, upload_id)) is None:
            return
        lease, upload = claim
        with suppress(LeaseLost), heartbeat(lease, lambda _: self.stop.is_set()) as halt:
            model = self.backend.blobs.path(str(upload.sha256))
            found = self.converter.inspect(model, cancel=halt, sidecars=False)
            with lease.fenced() as (_, row):
                if found.model or found.failure:
                    inspections.end(row, found)
                else:
                    inspections.give_up(row, None)


def _record(lease: Lease[Job], event: Event) -> None:
    with lease.fenced() as (session, job):
        history.add_event(session, job, event)
    if isinstance(event, StageEnded):
        _say(lease.id, f"{event.stage} {event.status} ({event.seconds:.1f} s)")


def _staged(report: Report, out: Path) -> dict[str, Staged]:
    files = {artifact.name: Staged.from_file(out / artifact.name) for artifact in report.artifacts}
    for artifact in report.artifacts:
        if files[artifact.name].sha256 != artifact.sha256:
            raise OSError(f"{artifact.name} changed after it was checked")
    return files


def _say(job_id: str, message: str) -> None:
    log.info("job %s: %s", job_id, message, extra={"fields": {"job": job_id}})
