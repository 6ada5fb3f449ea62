"""Finds the work whose worker or whose message was lost, or that no worker can do."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable, Sequence
from datetime import timedelta

from sqlalchemy import ColumnElement, exists, or_, select
from sqlalchemy.orm import Session

from app import logs
from app.jobs import attempts
from app.pools.offer import Offer
from app.storage import background_tasks
from app.storage.backend import Backend
from app.storage.background_tasks import Try
from app.storage.clock import now
from app.storage.leases import Row, requeue
from app.storage.outages import OF_THE_DATABASE, reason
from app.storage.tables import BackgroundTask, Callback, Delivery, Download, Job, Upload, Work
from app.uploads import inspections
from modelkiln.contracts.codes import Code
from modelkiln.contracts.refusal import Refusal

log = logging.getLogger(__name__)

MAX_LOSSES = 3
_SWEEP_SECONDS = 1
_SEND_AGAIN_AFTER = timedelta(seconds=5)
_MOST_SENT_AT_ONCE = 32
_BACKGROUND_TASKS: tuple[type[BackgroundTask], ...] = (Callback, Delivery, Download)
_WORKER_LOST = Refusal(
    Code.WORKER_LOST,
    f"The worker died or stopped answering {MAX_LOSSES} times while it had this model.",
    "See the worker's own log, and the kernel's for a lack of memory. Then retry the job.",
)


def recover_lost_workers(backend: Backend) -> None:
    with backend.database.writing() as session:
        for row in (*_lost(session, Job), *_lost(session, Upload)):
            count_a_loss(session, row)
    with backend.database.writing() as session:
        for task in (row for table in _BACKGROUND_TASKS for row in _lost(session, table)):
            task.losses += 1
            error = "The worker died before it recorded a reply."
            background_tasks.note(task, Try.since(now(), error=error))
            requeue(task)


def count_a_loss(session: Session, row: Work) -> None:
    """Queues a job or an upload again, unless it may be what kills its workers."""
    row.losses += 1
    kind, final = type(row).__name__.lower(), _WORKER_LOST if row.losses >= MAX_LOSSES else None
    told = (kind, row.id, row.losses, MAX_LOSSES)
    log.warning("%s %s: lost its worker (%d of %d)", *told, extra=logs.about(kind, row.id))
    if isinstance(row, Job):
        attempts.give_up(session, row, final)
    elif isinstance(row, Upload):
        inspections.give_up(row, final)


def end_unserved(backend: Backend, pool: str) -> None:
    """Fails the jobs that were accepted before it was known that the pool lacks their target."""
    with backend.database.reading() as session:
        offer = Offer(session)
        if pool not in offer.settled:
            return
        lacking = Job.target.not_in(offer.lately[pool])
        unserved = select(Job).where(Job.status == "queued", Job.pool == pool, lacking)
        if session.scalar(unserved.limit(1)) is None:
            return
    with backend.database.writing() as session:
        first = unserved.limit(_MOST_SENT_AT_ONCE).with_for_update(skip_locked=True)
        for job in session.scalars(first).all():
            cause = f"No worker of the pool '{pool}' has the target {job.target}."
            hints = offer.alternatives(pool, job.target), offer.cure(pool, job.target)
            attempts.give_up(session, job, Refusal(Code.TARGET_MISSING, cause, *hints))
            logs.job(job.id, f"failed: {Code.TARGET_MISSING}")


def _lost(session: Session, table: type[Row]) -> Sequence[Row]:
    lost = select(table).where(_expired(table)).with_for_update(skip_locked=True)
    return session.scalars(lost).all()


def _expired(table: type[Row]) -> ColumnElement[bool]:
    return (table.status == "running") & (table.lease_ends_at < now())


def send_again(backend: Backend, table: type[Row], *conditions: ColumnElement[bool]) -> None:
    """Resends the messages of overdue work. Call it when idle: a busy worker's are not lost."""
    unanswered = or_(table.sent_at.is_(None), table.sent_at < now() - _SEND_AGAIN_AFTER)
    waiting = select(table).where(table.status == "queued", unanswered, *conditions)
    waiting = waiting.order_by(table.id).limit(_MOST_SENT_AT_ONCE)
    with backend.database.reading() as session:
        if session.scalar(waiting) is None:
            return
    with backend.database.writing() as session:
        rows = session.scalars(waiting.with_for_update(skip_locked=True)).all()
        for row in rows:
            row.sent_at = now()
    for row in rows:
        backend.doorbell.ring(row)


def sweep_until(stop: threading.Event, backend: Backend, *more: Callable[[], None]) -> None:
    """Sweeps every second. After an outage of the database, workers get time to renew leases."""
    grace = backend.lease.total_seconds() / 2
    answering_since = last_sweep = time.monotonic()
    down = suspected = False
    while not stop.is_set():
        try:
            backend.mind_the_disk()
            backend.database.set_clock()
            expired = _any_expired(backend)
            if down or expired:
                backend.database.check()  # one that is full still answers, but renews no lease
            if down or time.monotonic() - last_sweep > _SWEEP_SECONDS + grace:  # or it hung
                answering_since = time.monotonic()
            last_sweep = time.monotonic()
            if expired and suspected and last_sweep - answering_since > grace:
                recover_lost_workers(backend)
            suspected = expired
            backend.scratch.remove_abandoned()
            for step in more:
                step()
            if down:
                log.info("The database is back.")
            down = False
        except OF_THE_DATABASE as error:
            if not down:
                log.warning("The database is down or full: %s", reason(error))
            down = True
        except Exception:
            log.exception("The sweep failed; it will run again.")
        stop.wait(_SWEEP_SECONDS)


def _any_expired(backend: Backend) -> bool:
    tables: list[type[Work]] = [Job, Upload, *_BACKGROUND_TASKS]
    found = [exists().where(_expired(table)) for table in tables]
    with backend.database.reading() as session:  # most sweeps find nothing, and take no lock
        return bool(session.scalar(select(or_(*found))))
