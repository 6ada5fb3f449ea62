"""The worker's side of a download: streams a model into the store, for the jobs that wait."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack

from sqlalchemy import select
from sqlalchemy.orm import Session

from app import logs
from app.hooks.fetcher import Fetcher
from app.jobs import attempts
from app.keys import quotas
from app.outgoing import urls
from app.outgoing.failures import RequestFailed
from app.senders.events import event_of
from app.storage import background_tasks
from app.storage.backend import Backend
from app.storage.background_tasks import Try
from app.storage.blobs import Staged
from app.storage.clock import now
from app.storage.leases import Lease, requeue
from app.storage.tables import BackgroundTask, Delivery, Download, Job, Upload
from app.uploads import inspections
from app.web.problems import ApiError
from modelkiln.contracts.codes import Code
from modelkiln.contracts.refusal import Refusal

MAX_TRIES = 5
_MAX_LOSSES = 3
_LONGEST_WAIT = 600
_SEND_AGAIN = "Once that is fixed, send the hook's delivery again."


class _Unwanted(Exception):
    """No job waits for the file any more."""


def download(
    lease: Lease[Download], outlast: Callable[[Callable[[], None], threading.Event], None]
) -> None:
    """`outlast` waits for the store. The file is kept meanwhile, since its URL may expire."""
    start = now()
    with ExitStack() as cleanup:
        try:
            staged, attempt = _fetch(lease, cleanup), Try.since(start, 200)

            def keep() -> None:
                _wanted(lease)
                _keep(lease, staged, attempt)

            outlast(keep, threading.Event())
        except _Unwanted:
            with lease.fenced() as (session, row):
                if _waiting(session, row):  # a retry has come since
                    requeue(row)
                else:
                    background_tasks.end(row, "cancelled")
        except (RequestFailed, Refusal) as failure:
            _fail(lease, failure, Try.since(start, error=failure.cause))
        except OSError as error:
            cause = f"The service could not store the file: {error.strerror}."
            cleanup.close()  # its space may be needed to say so
            _wait(lease, Try.since(start, error=cause))


def _fetch(lease: Lease[Download], cleanup: ExitStack) -> Staged:
    backend, row = lease.backend, _wanted(lease)
    if row.delivery_id is None:
        raise RequestFailed("The hook that announced it has been deleted.")
    if row.losses >= _MAX_LOSSES:
        raise RequestFailed(f"The worker died {_MAX_LOSSES} times during the download.")
    if backend.settings.is_own_store(row.url):
        raise RequestFailed("The URL names the service's own store, which no hook may read.")
    with backend.database.reading() as session:
        event = event_of(session, row.delivery_id)
    return Fetcher(backend, event, cleanup, lambda: _wanted(lease)).model(row.url, row.sha256)


def _wanted(lease: Lease[Download]) -> Download:
    row = lease.peek()
    with lease.backend.database.reading() as session:
        if not _waiting(session, row):
            raise _Unwanted
    return row


def _waiting(session: Session, row: Download) -> Sequence[Job]:
    jobs = select(Job).filter_by(upload_id=row.upload_id, status="queued").order_by(Job.id)
    return session.scalars(jobs.with_for_update() if session.info.get("writes") else jobs).all()


def _keep(lease: Lease[Download], staged: Staged, attempt: Try) -> None:
    with lease.backend.blobs.keeping(staged), lease.fenced() as (session, row):
        quotas.lock_project(session, row.project)
        try:
            quotas.check_storage(session, lease.backend.settings, row.project, [staged])
        except ApiError as error:
            raise Refusal(Code.TOO_LARGE, error.detail, _SEND_AGAIN) from None
        jobs = _waiting(session, row)
        upload = session.get_one(Upload, row.upload_id, with_for_update=True)
        upload.sha256, upload.size = staged.sha256, staged.size
        background_tasks.note(row, attempt)
        background_tasks.end(row, "succeeded")
        row.url = urls.shown(row.url)  # its signature is of no more use
        _tell_the_delivery(session, row, None)
        for job in jobs:
            job.sent_at, job.delayed_by = now(), None
    for job in jobs:
        logs.job(job.id, f"downloaded {staged.size} bytes ({attempt.seconds:.1f} s)")
        lease.backend.doorbell.ring(job)


def _wait(lease: Lease[Download], attempt: Try) -> None:
    with lease.fenced() as (session, row):
        background_tasks.note(row, attempt)
        # The sender is asked for the whole file each time, so the pauses grow with the wait.
        waited = (now() - row.begun_at).total_seconds()
        background_tasks.wait(
            row, min(max(lease.backend.settings.retry_seconds, waited / 4), _LONGEST_WAIT)
        )
        for job in _waiting(session, row):
            job.delayed_by = attempt.error
            logs.job(job.id, f"the download waits: {attempt.error}")


def _fail(lease: Lease[Download], failure: RequestFailed | Refusal, attempt: Try) -> None:
    with lease.fenced() as (session, row):
        background_tasks.note(row, attempt)
        jobs = _waiting(session, row)
        if final := put_off_or_refuse(lease.backend, row, failure):
            background_tasks.end(row, "failed")
            _tell_the_delivery(session, row, final.cause)
            inspections.give_up(session.get_one(Upload, row.upload_id), final)
            for job in jobs:
                attempts.give_up(session, job, final)
    for job in jobs:
        logs.job(job.id, f"the download {'failed' if final else 'waits'}: {failure}")


def _tell_the_delivery(session: Session, row: Download, cause: str | None) -> None:
    """A delivery has failed for as long as a download of its latest handling has."""
    own = select(Delivery).where(
        Delivery.id == row.delivery_id, Delivery.begun_at <= row.created_at
    )
    # Who has its lock is deleting it or starting it over, and may be waiting for one of ours.
    if (delivery := session.scalar(own.with_for_update(skip_locked=True, key_share=True))) is None:
        return
    failed = select(Download.id).filter_by(delivery_id=delivery.id, status="failed")
    if cause:
        delivery.status, delivery.reason = "failed", cause
    elif not session.scalar(failed.where(Download.created_at >= delivery.begun_at).limit(1)):
        delivery.status, delivery.reason = "accepted", None


def put_off_or_refuse(
    backend: Backend, row: BackgroundTask, failure: RequestFailed | Refusal
) -> Refusal | None:
    """Schedules another try, or returns the refusal if there is to be none."""
    if isinstance(failure, Refusal):
        return failure
    tries = row.failures + 1
    if failure.transient and tries < MAX_TRIES:
        background_tasks.put_off(row, backend.settings.retry_seconds, failure.retry_after)
        return None
    times = f" in {tries} tries" if tries > 1 else ""
    cause = f"The model could not be downloaded{times}. {failure.cause}"
    return Refusal(Code.NOT_DOWNLOADED, cause, *failure.hints, _SEND_AGAIN)
