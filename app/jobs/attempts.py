"""The worker's side of a job: taking it, and the ways that an attempt ends."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import cast

from sqlalchemy import exists
from sqlalchemy.orm import Session

from app.backend import Backend
from app.blobs import Staged
from app.callbacks import recording
from app.jobs import history
from app.leases import Lease, requeue
from app.tables import ArtifactFile, Job, Upload, now
from modelkiln.contracts.report import Report, StageName
from modelkiln.diagnose.refusal import Refusal

HAS_ITS_MODEL = exists().where(Upload.id == Job.upload_id, Upload.sha256.is_not(None))


@dataclass(frozen=True)
class Claim:
    lease: Lease[Job]
    job: Job
    model: str
    """The SHA-256 of the model's blob."""


def claim(backend: Backend, job_id: str) -> Claim | None:
    """None if the message is a repeat, or early: the job is over, taken, or has no file yet."""
    with backend.database.writing() as session:
        job = session.get(Job, job_id, with_for_update=True)
        if job is None or job.status != "queued":
            return None
        if (model := session.get_one(Upload, job.upload_id).sha256) is None:
            return None
        lease = Lease.take(backend, job)
        job.started_at = now()
        history.add_status(session, job)
    return Claim(lease, job, model)


def finish(lease: Lease[Job], report: Report, artifacts: Mapping[str, Staged]) -> None:
    with lease.fenced() as (session, job):
        for name, staged in artifacts.items():
            sha256 = lease.backend.blobs.keep(session, staged)
            session.add(ArtifactFile(project=job.project, job_id=job.id, name=name, sha256=sha256))
        _end(session, job, report)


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
    recording.record(session, job, report)
