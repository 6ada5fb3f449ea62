"""Removes what is old or unused. The API runs it, so that one place sets how long jobs stay."""

from __future__ import annotations

import logging
import threading
from contextlib import suppress
from datetime import datetime, timedelta

from sqlalchemy import ColumnElement, delete, exists, select

from app.callbacks.service import CALLBACKS_KEPT_FOR
from app.jobs import service as jobs
from app.metrics import tallies
from app.pools import service as pools
from app.storage.backend import Backend
from app.storage.clock import now
from app.storage.outages import OUTAGES, reason
from app.storage.tables import AuditEntry, BlobHold, Callback, Delivery, Job, Upload
from app.uploads import service as uploads
from app.web.problems import ApiError

log = logging.getLogger(__name__)

_AUDIT_KEPT_FOR = timedelta(days=400)
_ABANDONED_AFTER = timedelta(days=1)
_EVERY_SECONDS = 600
_JOBS_AT_ONCE = 500


def tidy_until(stop: threading.Event, backend: Backend) -> None:
    while not stop.is_set():
        try:
            tidy(backend)
        except OUTAGES as error:
            log.warning("Old files stay for now: %s", reason(error))
        except Exception:
            log.exception("Tidying failed; it will run again.")
        stop.wait(_EVERY_SECONDS)


def tidy(backend: Backend) -> None:
    """Safe while jobs arrive, and in several processes at once."""
    if days := backend.settings.retention_days:
        _remove_before(backend, now() - timedelta(days=days))
    _remove_uploads(backend, ~Upload.standalone, Upload.created_at < now() - _ABANDONED_AFTER)
    with backend.database.writing(urgent=True) as session:
        old = Callback.begun_at < now() - CALLBACKS_KEPT_FOR
        session.execute(delete(Callback).where(Callback.due_at.is_(None), old))
        session.execute(delete(AuditEntry).where(AuditEntry.at < now() - _AUDIT_KEPT_FOR))
        session.execute(delete(BlobHold).where(BlobHold.until < now()))
        pools.forget_old_workers(session)
        tallies.fold(session)
    backend.blobs.remove_unused()


def _remove_before(backend: Backend, time: datetime) -> None:
    while True:
        with backend.database.reading() as session:
            old = session.scalars(select(Job.id).where(Job.ended_at < time).limit(_JOBS_AT_ONCE))
            ids = old.all()
        if not ids:
            break
        for job_id in ids:
            with suppress(ApiError):  # another process was first
                jobs.delete(backend, job_id)
        log.info("Deleted %d jobs that had ended before %s.", len(ids), f"{time:%Y-%m-%d %H:%M}")
    _remove_uploads(backend, Upload.created_at < time)
    with backend.database.writing(urgent=True) as session:
        no_job = ~exists().where(Job.delivery_id == Delivery.id)
        ended = (Delivery.due_at.is_(None), Delivery.begun_at < time)
        session.execute(delete(Delivery).where(*ended, no_job))


def _remove_uploads(backend: Backend, *old: ColumnElement[bool]) -> None:
    unused = select(Upload.id).where(*old, ~exists().where(Job.upload_id == Upload.id))
    with backend.database.reading() as session:
        ids = session.scalars(unused).all()
    for upload_id in ids:
        with suppress(ApiError):  # it has just got a job, or gone
            uploads.delete(backend, upload_id)
