"""The audit log. An entry is written in the transaction of the change that it records."""

from __future__ import annotations

from sqlalchemy.orm import Session

from app.keys.callers import Caller
from app.storage.tables import AuditEntry, Key, Signer, Work


def note(session: Session, caller: Caller | None, verb: str, row: Key | Signer | Work) -> None:
    """With no caller it is the service's own doing, which its log records."""
    if caller:
        session.flush()  # a new row gets its id
        add(session, caller, f"{type(row).__name__.lower()}.{verb}", row.project, row.id)


def add(session: Session, caller: Caller, action: str, project: str, subject: str | None) -> None:
    by = {"actor": caller.actor, "address": caller.address}
    session.add(AuditEntry(project=project, action=action, subject=subject, **by))
