"""The audit log. An entry is written in the transaction of the change that it records."""

from __future__ import annotations

from sqlalchemy.orm import Session

from app.keys.callers import Caller
from app.outgoing import urls
from app.storage.tables import (
    AuditEntry,
    Callback,
    Delivery,
    Hook,
    Job,
    Key,
    Subscription,
    Upload,
)

Subject = Key | Job | Upload | Hook | Subscription | Delivery | Callback


def note(session: Session, caller: Caller | None, verb: str, row: Subject) -> None:
    """With no caller it is the service's own doing, which its log records."""
    if caller:
        session.flush()  # a new row gets its id
        action = f"{type(row).__name__.lower()}.{verb}"
        add(session, caller, action, row.project, row.id, _name_of(row))


def add(
    session: Session,
    caller: Caller,
    action: str,
    project: str,
    subject: str | None = None,
    name: str | None = None,
) -> None:
    by = {"actor": caller.actor, "address": caller.address}
    session.add(
        AuditEntry(project=project, action=action, subject=subject, subject_name=name, **by)
    )


def _name_of(row: Subject) -> str | None:
    match row:
        case Key() | Job():
            return row.name
        case Upload():
            return row.filename
        case Hook():
            return str(row.settings["name"] or row.kind)
        case Delivery():
            return row.subject
        case _:  # the rest of a receiver's URL may be a secret
            return urls.origin(urls.parse(row.url))
