"""The rows that cannot be read without the secret key."""

from __future__ import annotations

from sqlalchemy import delete, exists, or_, select, update
from sqlalchemy.orm import Session

from app.jobs import attempts
from app.storage import secret_keys
from app.storage.tables import Callback, Download, Fact, Hook, Job, Subscription

_TABLES = (Callback, Download, Subscription, Hook)  # a hook's deliveries go with it


def exist(session: Session) -> bool:
    rows = [select(table.id).exists() for table in _TABLES]
    return bool(session.scalar(select(or_(*rows, exists().where(Job.callback.is_not(None))))))


def forget(session: Session) -> None:
    """Jobs stay, without their callbacks. Those that wait for a download are cancelled."""
    for table in _TABLES:
        session.execute(delete(table))
    session.execute(update(Job).where(Job.callback.is_not(None)).values(callback=None))
    session.execute(delete(Fact).filter_by(name=secret_keys.FACT))
    waiting = select(Job).where(Job.status == "queued", ~attempts.HAS_ITS_MODEL)
    for job in session.scalars(waiting).all():
        job.cancel_requested = True
        attempts.give_up(session, job, None)
