"""Reads a history."""

from __future__ import annotations

from typing import cast

from sqlalchemy import select
from sqlalchemy.orm import Session

from app.histories import changes, figures, schemas
from app.histories.changes import History
from app.keys.callers import Caller, project_for
from app.storage.backend import Backend
from app.storage.tables import Job, Label, Status
from modelkiln.contracts.report import Report
from modelkiln.contracts.targets import TARGET_FACTS

_MOST_OUTCOMES = 10_000


def page(backend: Backend, caller: Caller, wanted: schemas.HistoryFilter) -> schemas.HistoryPage:
    with backend.database.reading() as session:
        history = _named(session, project_for(session, caller, wanted.project), wanted)
        query = history.newest_first(Job, before=wanted.cursor).limit(wanted.limit + 1)
        jobs = session.scalars(query).all()
        found = changes.among(changes.outcomes(session, history, _MOST_OUTCOMES))
    return schemas.HistoryPage(
        items=[_checkpoint(job) for job in jobs[: wanted.limit]],
        next=jobs[wanted.limit - 1].id if len(jobs) > wanted.limit else None,
        changes=[schemas.Change.model_validate(change) for change in found],
    )


def shared_by(session: Session, job: Job) -> list[History]:
    """Gives those of the job's histories that have another job too."""
    histories = History.all_of(job)
    return [h for h in histories if session.scalar(h.newest_first(Job.id).offset(1).limit(1))]


def _named(session: Session, project: str, wanted: schemas.HistoryFilter) -> History:
    if wanted.label is None:
        return History(project, wanted.name)
    parts = wanted.label.split("=")  # the key may hold that sign as well as the value
    pairs = [("=".join(parts[:at]), "=".join(parts[at:])) for at in range(1, len(parts))]
    used = select(Label.key).filter_by(project=project).limit(1)
    found = (pair for pair in pairs if session.scalar(used.filter_by(key=pair[0], value=pair[1])))
    return History(project, label=next(found, pairs[0]))


def _checkpoint(job: Job) -> schemas.Checkpoint:
    report = Report.model_validate(job.report or {})
    return schemas.Checkpoint(
        id=job.id,
        name=job.name,
        status=cast(Status, job.status),
        target=job.target,
        precision=job.precision,
        failure_code=job.failure_code,
        created_at=job.created_at,
        error=figures.error(report),
        bytes=figures.size(report, TARGET_FACTS[job.target].artifact),
        kept_layers=report.lowering.kept_layers if report.lowering else None,
        latency_ms=figures.latency_ms(report),
    )
