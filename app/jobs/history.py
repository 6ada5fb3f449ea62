"""A job's events, logs and dumps. Writers hold the job's row, which keeps the numbers in order."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from typing import Any

from sqlalchemy import insert, literal, select
from sqlalchemy.orm import Session

from app.storage.tables import Dump, Job, JobEvent
from modelkiln.contracts.events import Dumped, Event, Logged, StageEnded, StageStarted
from modelkiln.contracts.report import Report

EVENTS_A_PAGE = 100


def add_status(session: Session, job: Job) -> None:
    _add(session, job, "status", {"status": job.status})


def add_event(session: Session, job: Job, event: Event) -> None:
    data = event.model_dump(mode="json", exclude={"type"}, exclude_none=True)
    if isinstance(event, StageStarted):
        job.stage = event.stage
        _add(session, job, "stage", data | {"status": "running"})
    elif isinstance(event, Dumped):
        session.merge(Dump(project=job.project, job_id=job.id, attempt=job.attempt, **data))
        del data["text"]
        _add(session, job, "dump", data)
    else:
        _add(session, job, "log" if isinstance(event, Logged) else "stage", data)


def _add(session: Session, job: Job, kind: str, data: dict[str, Any]) -> None:
    job.last_event += 1
    session.add(
        JobEvent(
            project=job.project,
            job_id=job.id,
            number=job.last_event,
            attempt=job.attempt,
            type=kind,
            stage=data.get("stage"),
            data=json.dumps(data | {"attempt": job.attempt}),
        )
    )


def copy(session: Session, earlier: Job, job: Job) -> None:
    """The stages, logs and dumps of the other's last attempt become this attempt's."""
    for event in list(events_so_far(session, earlier)):
        if event.type != "status":
            _add(session, job, event.type, json.loads(event.data))
    ours = [literal(value) for value in (job.id, job.attempt)]
    shared = [Dump.project, Dump.stage, Dump.name, Dump.round, Dump.text]
    theirs = select(*ours, *shared).where(
        Dump.job_id == earlier.id, Dump.attempt == earlier.attempt
    )
    session.execute(insert(Dump).from_select([Dump.job_id, Dump.attempt, *shared], theirs))
    job.stage = earlier.stage


def events_after(session: Session, job: Job, number: int) -> Sequence[JobEvent]:
    later = select(JobEvent).where(JobEvent.job_id == job.id, JobEvent.number > number)
    return session.scalars(later.order_by(JobEvent.number).limit(EVENTS_A_PAGE)).all()


def events_so_far(session: Session, job: Job) -> Iterator[JobEvent]:
    """Those of the latest attempt, up to `job.last_event`: a stream can go on from there."""
    events = select(JobEvent).filter_by(job_id=job.id, attempt=job.attempt)
    events = events.where(JobEvent.number <= job.last_event).order_by(JobEvent.number)
    yield from session.scalars(events.execution_options(yield_per=EVENTS_A_PAGE))


def log_of(session: Session, job: Job, stage: str, attempt: int) -> str:
    rows = _data(session, job, type="log", stage=stage, attempt=attempt)
    return "".join(data["text"] for data in rows)


def dumps_of(session: Session, job: Job, stage: str, attempt: int) -> Sequence[Dump]:
    dumps = select(Dump).filter_by(job_id=job.id, stage=stage, attempt=attempt)
    return session.scalars(dumps.order_by(Dump.round, Dump.name)).all()


def report_so_far(session: Session, job: Job) -> Report:
    """For a job that ends with no word from its worker."""
    report = Report()
    for data in _data(session, job, type="stage", attempt=job.attempt):
        if data["status"] != "running":
            ended = StageEnded.model_validate(data)
            names = {dump.name for dump in dumps_of(session, job, ended.stage, job.attempt)}
            changes = ended.model_dump(include={"status", "reason", "seconds"})
            report = report.with_stage(ended.stage, dumps=sorted(names), **changes)
    return report


def _data(session: Session, job: Job, **equal: object) -> list[dict[str, Any]]:
    rows = select(JobEvent.data).filter_by(job_id=job.id, **equal).order_by(JobEvent.number)
    return [json.loads(data) for data in session.scalars(rows)]
