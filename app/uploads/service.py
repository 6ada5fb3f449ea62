"""Storing, finding and deleting uploads."""

from __future__ import annotations

from collections.abc import Sequence

import anyio
from sqlalchemy import exists, select
from sqlalchemy.orm import Session

from app.keys import audit, quotas
from app.keys.callers import Caller, owned
from app.pools.offer import Offer
from app.storage import background_tasks
from app.storage.backend import Backend
from app.storage.blobs import Staged
from app.storage.clock import now
from app.storage.tables import Download, Job, Upload
from app.web.forms import Received
from app.web.problems import ApiError, disk_full, invalid

_NOT_INSPECTED = "stored"


def add(
    session: Session, project: str, model: Received, caller: Caller | None, *, standalone: bool
) -> Upload:
    """Adds the row. One that came with a job is inspected only on request: the job does that."""
    upload = Upload(
        project=project,
        filename=model.filename,
        sha256=model.staged.sha256,
        size=model.staged.size,
        standalone=standalone,
        by_operator=bool(caller and caller.is_operator),
        status="queued" if standalone else _NOT_INSPECTED,
        sent_at=now(),
    )
    session.add(upload)
    session.flush()
    return upload


def expect(session: Session, project: str, filename: str) -> Upload:
    """Adds an upload whose file a download will bring."""
    upload = Upload(project=project, filename=filename, standalone=False, status=_NOT_INSPECTED)
    session.add(upload)
    session.flush()
    return upload


def fetch_again(session: Session, upload: Upload) -> None:
    """Restarts the download of an upload with no file, or its new job would wait for ever."""
    download = session.scalar(select(Download).filter_by(upload_id=upload.id).with_for_update())
    if download is None:
        raise invalid("upload", "has no file; send the hook's delivery again instead")
    if download.due_at is None:
        background_tasks.start_over(download)
        upload.status, upload.inspection = _NOT_INSPECTED, None


def admit(backend: Backend, caller: Caller | None, project: str, *files: Staged) -> None:
    """Refuses a model that could not be kept or run. Call it before gigabytes are moved."""
    with backend.database.reading() as session:
        Offer(session).require_trust(caller)
        check_capacity(backend, session, caller, project, files)


def check_capacity(
    backend: Backend, session: Session, caller: Caller | None, project: str, files: Sequence[Staged]
) -> None:
    if not backend.has_space():
        raise disk_full()
    if not (caller and caller.is_operator):
        quotas.check(session, backend.settings, project, files)


def create(
    backend: Backend,
    project: str,
    model: Received,
    caller: Caller | None = None,
    standalone: bool = True,
) -> Upload:
    """Stores a model. One that is not `standalone` goes with its last job, or if it gets none."""
    admit(backend, caller, project, model.staged)
    with backend.blobs.keeping(model.staged), backend.database.writing() as session:
        quotas.lock_project(session, project)
        check_capacity(backend, session, caller, project, [model.staged])
        upload = add(session, project, model, caller, standalone=standalone)
        audit.note(session, caller, "create", upload)
    if standalone:
        backend.doorbell.ring(upload)
    return upload


def find(session: Session, upload_id: str, caller: Caller | None = None) -> Upload:
    return owned(session, Upload, upload_id, caller)


def inspected(backend: Backend, upload_id: str, caller: Caller | None = None) -> Upload:
    """The upload, with its inspection done or under way."""
    with backend.database.reading() as session:
        if (upload := find(session, upload_id, caller)).status != _NOT_INSPECTED:
            return upload
    with backend.database.writing() as session:
        if (upload := find(session, upload_id)).status == _NOT_INSPECTED:
            upload.status, upload.sent_at = "queued", now()
    backend.doorbell.ring(upload)
    return upload


async def wait_for_inspection(
    backend: Backend, upload_id: str, caller: Caller, seconds: float
) -> Upload:
    """Gives the upload once it is inspected or the time is up. No thread is held meanwhile."""
    start = anyio.current_time()
    while True:
        upload = await anyio.to_thread.run_sync(inspected, backend, upload_id, caller)
        if upload.inspection or (waited := anyio.current_time() - start) >= seconds:
            return upload
        # Often at first, when a short task may end, and seldom later.
        await anyio.sleep(min(0.02 + waited / 50, 0.5))


def has_jobs(session: Session, upload: Upload) -> bool:
    return bool(session.scalar(select(exists().where(Job.upload_id == upload.id))))


def forget_samples(session: Session, project: str, sha256: str) -> None:
    """The dashboard's form keeps chosen samples as an upload, which must not outlast their job."""
    kept = select(Upload).filter_by(project=project, sha256=sha256, standalone=False)
    for upload in session.scalars(kept.with_for_update(skip_locked=True)).all():
        if not has_jobs(session, upload):
            session.delete(upload)


def delete(backend: Backend, upload_id: str, caller: Caller | None = None) -> None:
    with backend.database.writing(urgent=True) as session:
        upload = find(session, upload_id, caller)
        if has_jobs(session, upload):
            raise ApiError(409, "Jobs still use this upload. Delete them first.")
        audit.note(session, caller, "delete", upload)
        session.delete(upload)
    backend.blobs.remove_unused({upload.sha256})
