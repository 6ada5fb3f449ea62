"""The worker's side of a job: taking it, and the ways that an attempt ends."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import cast

from sqlalchemy import ColumnElement, exists, func, select
from sqlalchemy.orm import Session

from app.callbacks import outbox
from app.jobs import cache, history
from app.keys import quotas
from app.metrics import tallies
from app.storage.backend import Backend
from app.storage.blobs import Staged
from app.storage.clock import now
from app.storage.leases import Lease, requeue
from app.storage.tables import ArtifactFile, Job, Upload
from modelkiln.contracts.refusal import Refusal
from modelkiln.contracts.report import Report, StageName

HAS_ITS_MODEL = exists().where(Upload.id == Job.upload_id, Upload.sha256.is_not(None))


@dataclass(frozen=True)
class Claim:
    lease: Lease[Job]
    job: Job
    model: str
    """The SHA-256 of the model's blob."""


def claim_next(
    backend: Backend, pool: str, worker: str, fitting: ColumnElement[bool], identity: str
) -> Claim | None:
    """Takes the oldest job of the first project in the fair order, whatever the message named.

    A job is passed over for as long as one just like it runs on a worker of the same `identity`.
    """
    with backend.database.reading() as session:
        projects = _in_fair_order(session, pool, fitting)
    ready = select(Job).where(Job.status == "queued", HAS_ITS_MODEL, ~cache.WAITS_FOR_ITS_TWIN)
    oldest = ready.where(fitting).order_by(Job.id).limit(1).with_for_update(skip_locked=True)
    for project in projects:
        with backend.database.writing() as session:
            quotas.lock_project(session, project)  # or two workers could each take one of a pair
            while job := session.scalar(oldest.where(Job.project == project)):
                model = str(session.get_one(Upload, job.upload_id).sha256)
                cache.label(job, model, identity)
                if not cache.has_running_twin(session, job):
                    lease = Lease.take(backend, job)
                    job.started_at, job.worker, job.delayed_by = now(), worker, None
                    history.add_status(session, job)
                    return Claim(lease, job, model)
    return None


def _in_fair_order(session: Session, pool: str, fitting: ColumnElement[bool]) -> list[str]:
    """First the projects with the fewest running jobs, then those that were served longest ago.

    So one project's burst delays another's single job only until a slot is free.
    """
    here = select(Job.project).where(Job.pool == pool)
    waiting = select(Job.project, func.min(Job.id)).where(fitting, Job.status == "queued")
    oldest = dict(session.execute(waiting.group_by(Job.project)).all())
    if len(oldest) < 2:
        return list(oldest)
    running = Counter(session.scalars(here.where(Job.status == "running")))

    def rank(project: str) -> tuple[int, float, str]:
        served = session.scalar(select(func.max(Job.started_at)).where(Job.project == project))
        return running[project], served.timestamp() if served else 0, oldest[project]

    return sorted(oldest, key=rank)


def finish(lease: Lease[Job], report: Report, artifacts: Mapping[str, Staged]) -> None:
    lease.peek()  # no file is sent for a job that is lost
    with lease.backend.blobs.keeping(*artifacts.values()), lease.fenced() as (session, job):
        for name, staged in artifacts.items():
            session.add(
                ArtifactFile(project=job.project, job_id=job.id, name=name, sha256=staged.sha256)
            )
        _end(session, job, report)


def finish_as(lease: Lease[Job], earlier: Job) -> Report | None:
    """Gives the job the other's files, logs and report. None if that one has just been deleted."""
    with lease.fenced() as (session, job):
        # While it is locked it cannot be deleted, so its files stay.
        if session.get(Job, earlier.id, with_for_update={"read": True}) is None:
            return None
        report = Report.model_validate(earlier.report)
        report = report.model_copy(update={"cached_from": report.cached_from or earlier.id})
        for file in report.artifacts:
            session.add(
                ArtifactFile(project=job.project, job_id=job.id, name=file.name, sha256=file.sha256)
            )
        history.copy(session, earlier, job)
        _end(session, job, report)
    return report


def give_up(session: Session, job: Job, final: Refusal | None) -> None:
    """Ends an attempt that has no result: for good with `final`, else for another to be made."""
    stage = cast("StageName | None", job.stage)
    if job.cancel_requested:
        so_far = history.report_so_far(session, job) if stage else Report()
        _end(session, job, so_far.cancelled(during=stage))
    elif final:
        _end(session, job, history.report_so_far(session, job).failed(final.at(stage or "inspect")))
    else:
        requeue(job)
        job.stage = None
        history.add_status(session, job)


def _end(session: Session, job: Job, report: Report) -> None:
    job.status, job.report = report.status, report.model_dump(mode="json")
    job.failure_code = report.failure.code if report.failure else None
    job.ended_at, job.lease_ends_at = now(), None
    history.add_status(session, job)
    outbox.record(session, job, report)
    tallies.count(session, job, report)
