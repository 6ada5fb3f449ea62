"""The caller's side of a job: submitting, listing, cancelling and deleting."""

from __future__ import annotations

import hashlib
import json
import re
from dataclasses import dataclass, replace
from datetime import UTC

from sqlalchemy import ColumnElement, Select, exists, select
from sqlalchemy.orm import Session, aliased, defer

from app import logs
from app.jobs import attempts, history
from app.jobs.schemas import UNFINISHED, JobFilter
from app.keys import audit, quotas
from app.keys.callers import Caller, owned, within_reach
from app.pools.offer import Offer
from app.storage.backend import Backend
from app.storage.blobs import Staged
from app.storage.clock import now
from app.storage.tables import DEFAULT_POOL, ArtifactFile, Blob, Job, Label, Upload
from app.uploads import service as uploads
from app.web import specs
from app.web.forms import Received
from app.web.problems import ApiError, invalid
from modelkiln.contracts.spec import Spec

_PART_OF_AN_ID = re.compile("[0-9a-fA-F]{6,24}")


@dataclass(frozen=True)
class StoredSamples:
    """Samples that are in the store already, as an earlier job's or a form's."""

    sha256: str
    filename: str | None

    @classmethod
    def of(cls, job: Job) -> StoredSamples | None:
        return cls(job.samples, job.samples_name) if job.samples else None


@dataclass(frozen=True)
class Submission:
    project: str
    model: Received | str
    """A file, or the id of an upload."""
    spec: Spec
    samples: Received | StoredSamples | None = None
    idempotency_key: str | None = None
    retry_of: str | None = None
    delivery_id: str | None = None
    caller: Caller | None = None

    @property
    def files(self) -> list[Staged]:
        return [f.staged for f in (self.model, self.samples) if isinstance(f, Received)]

    def digest(self) -> str:
        model = self.model.sha256 if isinstance(self.model, Received) else self.model
        files = [model, self.samples.sha256 if self.samples else None]
        parts = [*files, self.retry_of, self.spec.model_dump(mode="json", exclude_defaults=True)]
        if callback := specs.callback_in(self.spec):
            parts.append(callback)
        return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


def admit(backend: Backend, caller: Caller, idempotency_key: str | None) -> None:
    """Refuses a request before its files arrive. A repeat of an earlier one needs no capacity."""
    with backend.database.reading() as session:
        is_repeat = _with_key(session, caller.project, idempotency_key)
    if not is_repeat:
        uploads.admit(backend, caller, caller.project)


def submit(backend: Backend, submission: Submission) -> Job:
    caller, project = submission.caller, submission.project
    callback = specs.callback_in(submission.spec)
    if callback and (objection := backend.guard.policy.objection(callback["url"])):
        raise invalid("callback.url", objection)
    with backend.database.reading() as session:  # before gigabytes are sent to the store
        if earlier := _earlier(session, submission):
            return earlier
        offer = Offer(session)
        offer.require_served(submission.spec)
        offer.require_trust(caller, submission.spec.pool or DEFAULT_POOL)
        uploads.check_capacity(backend, session, caller, project, submission.files)
    with backend.blobs.keeping(*submission.files), backend.database.writing() as session:
        quotas.lock_project(session, project)
        if earlier := _earlier(session, submission):
            return earlier
        uploads.check_capacity(backend, session, caller, project, submission.files)
        upload, samples = _upload_for(session, submission), submission.samples
        if samples and session.get(Blob, samples.sha256, with_for_update={"read": True}) is None:
            raise ApiError(404, "There is no such job.")  # it was deleted just now
        job = add(session, submission, upload)
        audit.note(session, caller, "create", job)
    logs.job(job.id, f"queued for the pool {job.pool}")
    backend.doorbell.ring(job)
    return job


def _upload_for(session: Session, submission: Submission) -> Upload:
    if isinstance(submission.model, Received):
        return uploads.add(
            session, submission.project, submission.model, submission.caller, standalone=False
        )
    upload = session.get(Upload, submission.model, with_for_update=True)
    if upload is None or upload.project != submission.project:
        raise invalid("upload", "there is no upload with this id")
    if upload.sha256 is None:
        uploads.fetch_again(session, upload)
    return upload


def add(session: Session, submission: Submission, upload: Upload) -> Job:
    project, spec, samples = submission.project, submission.spec, submission.samples
    job = Job(
        project=project,
        status="queued",
        sent_at=now(),
        upload_id=upload.id,
        samples=samples.sha256 if samples else None,
        samples_name=samples.filename if samples else None,
        spec=spec.model_dump(mode="json", exclude_unset=True),
        callback=specs.callback_in(spec),
        name=spec.name or upload.filename,
        target=spec.target,
        pool=spec.pool or DEFAULT_POOL,
        by_operator=bool(submission.caller and submission.caller.is_operator),
        retry_of=submission.retry_of,
        delivery_id=submission.delivery_id,
        idempotency_key=submission.idempotency_key,
        request_digest=submission.digest(),
    )
    session.add(job)
    session.flush()
    for key, value in spec.labels.items():
        session.add(Label(project=project, job_id=job.id, key=key, value=value))
    history.add_status(session, job)
    return job


def _with_key(session: Session, project: str, key: str | None) -> Job | None:
    same_key = select(Job).filter_by(project=project, idempotency_key=key)
    return session.scalar(same_key) if key else None


def _earlier(session: Session, submission: Submission) -> Job | None:
    job = _with_key(session, submission.project, submission.idempotency_key)
    if job is not None and job.request_digest != submission.digest():
        raise invalid("Idempotency-Key", f"was used for job {job.id}, with another model or spec")
    return job


def retry(
    backend: Backend, caller: Caller, old: Job, spec: Spec | None, idempotency_key: str | None
) -> Job:
    spec = spec or specs.with_callback_of(old, old.spec)
    samples = StoredSamples.of(old)
    again = Submission(old.project, old.upload_id, spec, samples, idempotency_key, old.id)
    return submit(backend, replace(again, delivery_id=old.delivery_id, caller=caller))


def find(session: Session, job_id: str, caller: Caller | None = None) -> Job:
    return owned(session, Job, job_id, caller)


def get(backend: Backend, job_id: str, caller: Caller | None = None) -> Job:
    with backend.database.reading() as session:
        return find(session, job_id, caller)


def page(
    backend: Backend, wanted: JobFilter, caller: Caller | None = None
) -> tuple[list[Job], str | None]:
    ids = _matching(backend, wanted, caller)
    if wanted.cursor:
        ids = ids.where(ids.selected_columns[0] < wanted.cursor)
    ids = ids.order_by(ids.selected_columns[0].desc()).limit(wanted.limit + 1)
    query = select(Job).options(defer(Job.report)).where(Job.id.in_(ids.correlate(None)))
    with backend.database.reading() as session:
        jobs = list(session.scalars(query.order_by(Job.id.desc())))
    more = len(jobs) > wanted.limit
    return jobs[: wanted.limit], jobs[wanted.limit - 1].id if more else None


def cursor_before(backend: Backend, wanted: JobFilter, caller: Caller) -> str | None:
    """The cursor of the page of newer jobs. None if that is the first page."""
    ids = _matching(backend, wanted, caller)
    newer = ids.where(ids.selected_columns[0] >= wanted.cursor).order_by(ids.selected_columns[0])
    with backend.database.reading() as session:
        return session.scalar(newer.offset(wanted.limit).limit(1))


def _matching(backend: Backend, wanted: JobFilter, caller: Caller | None) -> Select[str]:
    """Only the ids, so that a search reads an index and not rows that each hold a report."""
    query = select(Job.id).where(within_reach(Job, caller))
    equal = {
        "project": wanted.project,
        "pool": wanted.pool,
        "target": wanted.target,
        "failure_code": wanted.failure_code,
        "upload_id": wanted.upload,
    }
    query = query.filter_by(**{column: value for column, value in equal.items() if value})
    if wanted.status:
        query = query.where(Job.status.in_(wanted.status))
    if wanted.name:
        query = query.where(backend.database.contains(Job.name, wanted.name))
    if wanted.search:
        query = query.where(_found_by(backend, wanted.search))
    if wanted.created_after:
        query = query.where(Job.created_at > wanted.created_after.astimezone(UTC))
    if wanted.created_before:
        query = query.where(Job.created_at < wanted.created_before.astimezone(UTC))
    for key, has_value, value in (label.partition("=") for label in wanted.label):
        labelled = exists().where(Label.job_id == Job.id, Label.key == key)
        query = query.where(labelled.where(Label.value == value) if has_value else labelled)
    if exact := next((label for label in wanted.label if "=" in label), None):
        # That label's index is in the order of the ids, so the other jobs are never read.
        first, (key, _, value) = aliased(Label), exact.partition("=")
        query = query.with_only_columns(first.job_id).where(first.job_id == Job.id)
        query = query.where(first.key == key, first.value == value)
    return query


def _found_by(backend: Backend, text: str) -> ColumnElement[bool]:
    other, contains = aliased(Job), backend.database.contains
    files = select(Upload.id).where(contains(Upload.filename, text))
    found = contains(Job.name, text) | Job.id.in_(
        select(other.id).where(other.upload_id.in_(files))
    )
    return found | contains(Job.id, text) if _PART_OF_AN_ID.fullmatch(text) else found


def cancel(backend: Backend, job_id: str, caller: Caller | None = None) -> Job:
    with backend.database.writing(urgent=True) as session:
        job = find(session, job_id, caller)
        if job.status not in (*UNFINISHED, "cancelled"):
            raise ApiError(409, f"The job has already {job.status}.")
        if not job.cancel_requested:
            audit.note(session, caller, "cancel", job)
        job.cancel_requested = True
        if job.status == "queued":
            attempts.give_up(session, job, None)
    return job


def delete(backend: Backend, job_id: str, caller: Caller | None = None) -> None:
    """Deletes the job and what only it uses. A worker that has it loses its lease, and stops."""
    with backend.database.writing(urgent=True) as session:
        job = find(session, job_id, caller)
        audit.note(session, caller, "delete", job)
        upload = uploads.find(session, job.upload_id)
        artifacts = session.scalars(select(ArtifactFile.sha256).filter_by(job_id=job.id))
        blobs = {job.samples, upload.sha256, *artifacts}
        session.delete(job)
        session.flush()
        if not upload.standalone and not uploads.has_jobs(session, upload):
            session.delete(upload)
        if job.samples:
            uploads.forget_samples(session, job.project, job.samples)
    backend.blobs.remove_unused(blobs)


def artifact(backend: Backend, job: Job, name: str) -> ArtifactFile:
    with backend.database.reading() as session:
        files = {f.name: f for f in session.scalars(select(ArtifactFile).filter_by(job_id=job.id))}
    if name not in files:
        has = ", ".join(files) or "none"
        raise ApiError(404, f"The job ({job.status}) has no such artifact. It has: {has}.")
    return files[name]
