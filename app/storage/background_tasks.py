"""Claims the tasks that wait on another server when they are due, and schedules their retries."""

from __future__ import annotations

import random
from collections.abc import Collection
from datetime import datetime, timedelta
from typing import TypeVar

from pydantic import BaseModel, Field
from sqlalchemy import select

from app.storage.backend import Backend
from app.storage.clock import now
from app.storage.leases import Lease, requeue
from app.storage.tables import BackgroundTask

Kind = TypeVar("Kind", bound=BackgroundTask)

_GROWTH = 3
_JITTER = 0.2
_LONGEST_PAUSE = 2 * 3600
_TRIES_KEPT = 50


class Try(BaseModel):
    """One attempt to reach another server. The last 50 are kept."""

    at: datetime = Field(description="When it began.")
    seconds: float = Field(description="How long it took.")
    status: int | None = Field(None, description="The reply's HTTP status.")
    reply: str | None = Field(
        None, description="For a callback, the first 1,000 characters of the reply's body."
    )
    error: str | None = Field(None, description="Why it failed, if there was no usable reply.")

    @classmethod
    def since(
        cls,
        start: datetime,
        status: int | None = None,
        reply: str | None = None,
        error: str | None = None,
    ) -> Try:
        seconds = round((now() - start).total_seconds(), 3)
        return cls(at=start, seconds=seconds, status=status, reply=reply, error=error)


def claim(backend: Backend, table: type[Kind], full: Collection[str] = ()) -> Lease[Kind] | None:
    """Leases the task that has been due for longest, outside the lanes that are `full`."""
    due = select(table).where(table.status == "queued", table.due_at <= now())
    due = due.where(table.lane.not_in(full)).order_by(table.due_at, table.id).limit(1)
    with backend.database.reading() as session:  # most looks find nothing, and take no lock
        if session.scalar(due.with_only_columns(table.id)) is None:
            return None
    with backend.database.writing() as session:
        row = session.scalar(due.with_for_update(skip_locked=True))
        return None if row is None else Lease.take(backend, row)


def note(row: BackgroundTask, attempt: Try) -> None:
    row.tries = [*row.tries, attempt.model_dump(mode="json")][-_TRIES_KEPT:]


def put_off(row: BackgroundTask, first_pause: float, at_least: float = 0) -> None:
    pause = min(first_pause * _GROWTH ** min(row.failures, 20), _LONGEST_PAUSE)
    pause = max(pause * random.uniform(1 - _JITTER, 1 + _JITTER), min(at_least, _LONGEST_PAUSE))
    wait(row, pause)
    row.failures += 1


def wait(row: BackgroundTask, seconds: float) -> None:
    """Queues the task again without using up a try, since the cause is on our side."""
    requeue(row)
    row.due_at = now() + timedelta(seconds=seconds)


def end(row: BackgroundTask, status: str) -> None:
    row.status, row.lease_ends_at, row.due_at = status, None, None


def start_over(row: BackgroundTask) -> None:
    requeue(row)
    row.failures, row.losses, row.due_at, row.begun_at = 0, 0, now(), now()
