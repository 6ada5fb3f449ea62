"""What a worker does when the broker wakes it.

It waits out an outage of the database, and keeps its work. It hands back what it cannot do for a
fault of its own disk, store or converter. Any other error lets the lease run out, for the sweeper.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

from app import logs
from app.jobs import attempts, cache
from app.storage.backend import Backend
from app.storage.blobs import Staged
from app.storage.leases import Lease, LeaseLost, Row, requeue
from app.storage.outages import OF_THE_DATABASE, OUTAGES, StoreUnavailable, outlast, reason
from app.storage.stores import Missing
from app.storage.tables import Job
from app.upkeep import sweeper
from app.uploads import inspections
from modelkiln import Converter, Report
from modelkiln.contracts import identity
from modelkiln.contracts.codes import Code
from modelkiln.contracts.events import Event, StageStarted
from modelkiln.contracts.refusal import Refusal
from modelkiln.contracts.report import Failure, Inspection
from modelkiln.contracts.spec import StoredSpec
from modelkiln.sandbox.disk import DiskFull, naming_the_disk
from modelkiln.sandbox.folders import work_folder
from modelkiln.sandbox.launcher import WarmParentError
from workers.health import Health
from workers.heartbeat import heartbeat
from workers.presence import Presence
from workers.recorder import recording
from workers.set_aside import SetAside

_BLOB_LOST = Refusal(
    Code.DAMAGED_FILE,
    "The service's store has lost the uploaded file, or changed it.",
    "Upload the file again. The operator can look for more such files with `modelkiln doctor`.",
)
_NO_SPACE = "The disk of its last worker was full, so it is tried again when there is more space."


class Tasks:
    def __init__(
        self, backend: Backend, converter: Converter, presence: Presence, stop: threading.Event
    ) -> None:
        """`stop` is set when the worker is shutting down. What it holds is then handed back."""
        self.backend, self.converter, self.presence, self.stop = backend, converter, presence, stop
        self.health = Health(backend, converter, presence.id, stop)
        self._set_aside = SetAside(backend)

    def convert(self, _job_id: str) -> None:
        """Runs the pool's jobs that it has the target for, in their fair order, to the last."""
        while self.health.wait_until_well() and (claim := self._claim()):
            lease = claim.lease
            logs.job(lease.id, f"started, attempt {lease.attempt}")
            try:
                with (
                    heartbeat(lease, self.stop, lambda row: row.cancel_requested) as halt,
                    self._handing_back(lease),
                    work_folder(self.backend.scratch.path) as folder,
                ):
                    if not self._answered_from_cache(claim):
                        self._end(lease, self._run(claim, folder, halt), folder, halt)
            except LeaseLost:
                logs.job(lease.id, f"attempt {lease.attempt} is no longer this worker's")

    def _claim(self) -> attempts.Claim | None:
        here = self.presence
        try:
            ours = identity.digest(here.machine.model_dump(), self.converter.identity())
        except WarmParentError as error:
            self.health.note(error)
            return None
        wanted = here.servable() & Job.id.not_in(self._set_aside.passed_over())
        return attempts.claim_next(self.backend, here.pool, here.id, wanted, ours)

    @contextmanager
    def _handing_back(self, lease: Lease[Row]) -> Iterator[None]:
        """For a fault of this worker's own in the block."""
        try:
            with naming_the_disk(self.backend.scratch.path):
                yield
        except DiskFull:
            self._set_aside.add(lease.id)
            self._hand_back(lease, _NO_SPACE)
        except StoreUnavailable as error:
            self.health.note(error)
            self._set_aside.add(lease.id)  # the store may refuse only this one's file
            self._hand_back(lease, f"Its last worker could not use the store: {reason(error)}")
        except WarmParentError as error:
            self.health.note(error)
            self._hand_back(lease, is_a_loss=True)

    def _hand_back(
        self, lease: Lease[Row], because: str | None = None, *, is_a_loss: bool = False
    ) -> None:
        def once() -> None:
            with lease.fenced() as (session, row):
                if is_a_loss and not self.stop.is_set():
                    sweeper.count_a_loss(session, row)
                elif isinstance(row, Job):
                    attempts.give_up(session, row, None)
                    row.delayed_by = because
                else:
                    requeue(row)
            if isinstance(row, Job):
                outcome = "handed back" if row.status == "queued" else row.status
                logs.job(row.id, f"{outcome}. {because}" if because else outcome)

        outlast(once, self.stop)

    def _answered_from_cache(self, claim: attempts.Claim) -> bool:
        with suppress(*OUTAGES):  # converting meets it again
            earlier = cache.earlier_result(self.backend, claim.job)
            if earlier and (report := attempts.finish_as(claim.lease, earlier)):
                logs.job(claim.job.id, f"{report.status}, as {report.cached_from} did")
                return True
        return False

    def _run(self, claim: attempts.Claim, folder: Path, halt: threading.Event) -> Report | None:
        """None if it was halted."""
        with ThreadPoolExecutor(1) as thread:
            try:
                return self._converted(
                    claim, thread.submit(self._fetch, claim.model, folder, halt), folder, halt
                )
            except Missing:
                return Report().failed(_BLOB_LOST.at("inspect"))
            except _Halted:
                return None

    def _converted(
        self, claim: attempts.Claim, fetched: Future[Path], folder: Path, halt: threading.Event
    ) -> Report:
        """A local model is hashed while its process starts. Its events wait for that."""
        job = claim.job
        with _halting():
            model = self.backend.blobs.unchecked(claim.model) or fetched.result()
            samples = self._fetch(job.samples, folder, halt) if job.samples else None
            recipes = outlast(lambda: cache.recipes_for(self.backend, job), halt)
        with recording(claim.lease, self.stop) as record:

            def once_checked(event: Event | None) -> None:
                if not (isinstance(event, StageStarted) and event.stage == "inspect"):
                    with _halting():
                        fetched.result()
                if event:
                    record(event)

            report = self.converter.convert(
                model,
                folder / "out",
                StoredSpec.model_validate(job.spec),
                samples=samples,
                on_event=once_checked,
                cancel=halt,
                sidecars=False,  # what lies beside a blob is other people's
                recipes=recipes,
                project=job.project,
            )
            once_checked(None)
        _raise_if_lost(report.failure)
        return report

    def _end(
        self, lease: Lease[Job], report: Report | None, folder: Path, halt: threading.Event
    ) -> None:
        cancelled = outlast(lease.peek, self.stop).cancel_requested
        if report and self._stands(report, cancelled=cancelled):
            files = _staged(report, folder / "out")
            with suppress(*OF_THE_DATABASE):  # halted while it was down
                self.health.outlast(lambda: attempts.finish(lease, report, files), halt)
                code = f": {report.failure.code}" if report.failure else ""
                logs.job(lease.id, report.status + code)
                return
        self._hand_back(lease)

    def _stands(self, report: Report, *, cancelled: bool) -> bool:
        if report.status == "cancelled":
            return cancelled
        # systemd sends its SIGTERM to the model's process too, which then looks like a crash.
        return report.status == "succeeded" or not self.stop.is_set()

    def inspect(self, upload_id: str) -> None:
        if not self.health.wait_until_well() or upload_id in self._set_aside.passed_over():
            return
        if not (claim := inspections.claim(self.backend, upload_id, self.presence.inspectable())):
            return
        lease, upload = claim
        with (
            suppress(LeaseLost),
            heartbeat(lease, self.stop) as halt,
            self._handing_back(lease),
            work_folder(self.backend.scratch.path) as folder,
        ):
            try:
                model = self._fetch(str(upload.sha256), folder, halt)
                found = self.converter.inspect(model, cancel=halt, sidecars=False, work_in=folder)
            except Missing:
                found = Inspection(failure=_BLOB_LOST.at("inspect"))
            _raise_if_lost(found.failure)

            def end() -> None:
                with lease.fenced() as (_, row):
                    if found.model or (found.failure and not self.stop.is_set()):
                        inspections.end(row, found)
                    else:
                        inspections.give_up(row, None)

            outlast(end, self.stop)

    def _fetch(self, sha256: str, folder: Path, halt: threading.Event) -> Path:
        """No work is lost yet, so the store is not waited for."""
        return outlast(
            lambda: self.backend.blobs.fetch(sha256, folder),
            halt,
            lambda error, _: isinstance(error, StoreUnavailable),
        )


class _Halted(Exception):
    """The job was halted while the database was down."""


@contextmanager
def _halting() -> Iterator[None]:
    try:
        yield
    except OF_THE_DATABASE as error:
        raise _Halted from error


def _raise_if_lost(failure: Failure | None) -> None:
    if failure and failure.code == Code.WORKER_LOST:
        raise WarmParentError(failure.cause)


def _staged(report: Report, out: Path) -> dict[str, Staged]:
    """The converter took the hashes, once the job's processes had ended."""
    return {a.name: Staged(out / a.name, a.sha256, a.bytes) for a in report.artifacts}
