"""Turns a delivery into jobs, each waiting for a download."""

from __future__ import annotations

import logging
from collections.abc import Sequence

from sqlalchemy import select, update
from sqlalchemy.orm import Session

from app.hooks import downloads
from app.jobs import attempts, service
from app.keys import quotas
from app.outgoing.failures import RequestFailed
from app.pools.offer import Offer
from app.senders.base import Event, Ignored, Model
from app.senders.events import event_of
from app.storage import background_tasks
from app.storage.backend import Backend
from app.storage.background_tasks import Try
from app.storage.clock import now
from app.storage.leases import Lease
from app.storage.tables import Delivery, Download, Job
from app.uploads import inspections
from app.uploads import service as uploads
from app.web import specs
from app.web.problems import ApiError
from modelkiln.contracts.codes import Code
from modelkiln.contracts.parsing import SpecError
from modelkiln.contracts.refusal import Refusal

log = logging.getLogger(__name__)

_LOOKUP_PAUSES = 12


def plan(lease: Lease[Delivery]) -> None:
    """The worker's side: asks the sender's server which files there are."""
    backend, start = lease.backend, now()
    try:
        with backend.database.reading() as session:
            event = event_of(session, lease.peek().id)
        event.check_wanted()
        with lease.fenced() as (session, delivery):  # before the sender's server is asked
            if not _has_capacity(backend, session, delivery, 1):
                return
        found = _look_up(lease, event)
    except (Ignored, SpecError) as error:
        with lease.fenced() as (_, delivery):
            close(delivery, "ignored" if isinstance(error, Ignored) else "rejected", str(error))
        say(delivery)
        return
    with lease.fenced() as (session, delivery):
        error_text = None if isinstance(found, list) else found.cause
        background_tasks.note(delivery, Try.since(start, error=error_text))
        if isinstance(found, list):
            try:
                accept(backend, session, delivery, found)
            except SpecError as error:
                close(delivery, "rejected", str(error))
        elif refusal := downloads.put_off_or_refuse(backend, delivery, found):
            _add_failed_job(session, delivery, event, refusal)
    say(delivery)


def _look_up(lease: Lease[Delivery], event: Event) -> list[Model] | RequestFailed | Refusal:
    try:
        return event.models(lease.backend.guard)
    except (RequestFailed, Refusal) as failure:
        return failure
    except SpecError as error:
        return Refusal(
            Code.SPEC_MISMATCH,
            f"The hook's spec and what the sender says of the model make no valid spec: {error}",
            "Change the hook, and send the delivery again.",
        )


def accept(backend: Backend, session: Session, delivery: Delivery, models: Sequence[Model]) -> None:
    """Makes all of the delivery's jobs, or leaves it queued until its project has the capacity."""
    offer = Offer(session)
    for model in models:
        if fault := offer.fault_in(model.spec, "spec."):
            raise SpecError([fault])
    if not _has_capacity(backend, session, delivery, len(models)):
        return
    close(delivery, "accepted", None)
    for model in models:
        job = _add_job(session, delivery, model.filename, model.spec)
        download = Download(
            project=delivery.project,
            lane=delivery.hook_id,
            delivery_id=delivery.id,
            upload_id=job.upload_id,
            url=model.url,
            sha256=model.sha256,
        )
        session.add(download)


def joins_the_waiting(session: Session, delivery: Delivery) -> bool:
    """Puts a new delivery behind its project's earlier ones that wait for capacity, if any do."""
    earlier = select(Delivery).filter_by(project=delivery.project)
    earlier = earlier.where(
        Delivery.status.in_(("queued", "running")), Delivery.reason.is_not(None)
    )
    if last := session.scalar(earlier.order_by(Delivery.due_at.desc()).limit(1)):
        delivery.due_at, delivery.reason = last.due_at, last.reason
    return last is not None


def _has_capacity(backend: Backend, session: Session, delivery: Delivery, jobs: int) -> bool:
    """Whether the jobs fit. If not, all the project's deliveries wait, to keep their order."""
    quotas.lock_project(session, delivery.project)
    try:
        quotas.check(session, backend.settings, delivery.project, jobs=jobs)
    except ApiError as error:
        # Each try for several jobs has asked the sender's server which they are.
        pause = backend.settings.retry_seconds * (_LOOKUP_PAUSES if jobs > 1 else 1)
        background_tasks.wait(delivery, pause)
        delivery.reason = f"It waits until its project has capacity. {error.detail}"
        others = select(Delivery.id).filter_by(project=delivery.project, status="queued")
        others = others.where(Delivery.due_at < delivery.due_at).with_for_update(skip_locked=True)
        waiting = update(Delivery).where(Delivery.id.in_(others))
        session.execute(waiting.values(due_at=delivery.due_at, reason=delivery.reason))
        return False
    return True


def _add_job(session: Session, delivery: Delivery, filename: str, spec: specs.JobSpec) -> Job:
    upload = uploads.expect(session, delivery.project, filename)
    submission = service.Submission(delivery.project, upload.id, spec, delivery_id=delivery.id)
    return service.add(session, submission, upload)


def _add_failed_job(session: Session, delivery: Delivery, event: Event, refusal: Refusal) -> None:
    """Adds a job that has failed, so that whoever waits for a callback or a tag hears of it."""
    try:
        spec = event.spec(name=event.name)
    except SpecError:
        spec = event.settings.spec
    job = _add_job(session, delivery, event.name, spec)
    inspections.give_up(uploads.find(session, job.upload_id), refusal)
    attempts.give_up(session, job, refusal)
    close(delivery, "failed", refusal.cause)


def close(delivery: Delivery, status: str, reason: str | None) -> None:
    background_tasks.end(delivery, status)
    delivery.reason = reason


def start_over(delivery: Delivery) -> None:
    background_tasks.start_over(delivery)
    delivery.reason = None


def say(delivery: Delivery) -> None:
    reason = f". {delivery.reason!r}" if delivery.reason else ""
    log.info("hook %s: delivery %s is %s%s", delivery.hook_id, delivery.id, delivery.status, reason)
