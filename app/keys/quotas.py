"""What one project may queue and store."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import timedelta

from sqlalchemy import func, select, union
from sqlalchemy.orm import Session

from app.settings import Settings
from app.storage.blobs import Staged
from app.storage.clock import now
from app.storage.tables import BLOB_USERS, Blob, Job, Project, Upload
from app.web.problems import ApiError

# Counting reads all of a project's rows, so a project far from its limit is counted seldom.
_COUNT_EVERY = timedelta(minutes=1)


def lock_project(session: Session, project: str) -> Project:
    """Serialises a project's submissions. This kind of lock lets its other rows be written."""
    return session.get_one(Project, project, with_for_update={"key_share": True})


def check(
    session: Session, settings: Settings, project: str, files: Sequence[Staged] = (), jobs: int = 1
) -> None:
    """Raises unless the jobs and their files fit. An empty queue takes any number of jobs."""
    queued = sum(
        session.execute(
            select(func.count()).select_from(table).filter_by(project=project, status="queued")
        ).scalar_one()
        for table in (Job, Upload)
    )
    if queued and queued + jobs > settings.max_queued:
        limit = f"{settings.max_queued:,} queued jobs and uploads (MODELKILN_MAX_QUEUED)"
        detail = f"The project '{project}' is at its limit of {limit}."
        raise ApiError(429, detail, headers={"Retry-After": "30"})
    check_storage(session, settings, project, files)


def check_storage(
    session: Session, settings: Settings, project: str, files: Sequence[Staged]
) -> None:
    """Raises unless the files fit. A session that writes must hold the project, and is charged."""
    row, limit = session.get_one(Project, project), int(settings.max_storage)
    counted_at = row.counted_at
    total = (row.stored_bytes or 0) + sum(file.size for file in files)
    if counted_at is None or counted_at < now() - _COUNT_EVERY or total > limit:
        total, counted_at = _stored(session, project, files), now()
    if total > limit:
        raise ApiError(
            413,
            f"The project '{project}' would store {total:,} bytes, past its limit of {limit:,} "
            "(MODELKILN_MAX_STORAGE). Delete jobs or uploads.",
        )
    if files and session.info.get("writes"):
        row.stored_bytes, row.counted_at = total, counted_at


def _stored(session: Session, project: str, files: Sequence[Staged]) -> int:
    """Each distinct file counts once, whether or not another project has it too."""
    its_own = union(*(select(column).filter_by(project=project) for column in BLOB_USERS))
    new = {file.sha256: file.size for file in files}
    others = select(func.sum(Blob.size)).where(Blob.sha256.in_(its_own), Blob.sha256.not_in(new))
    return int(session.scalar(others) or 0) + sum(new.values())
