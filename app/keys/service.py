"""Making, listing and revoking keys, and reading the audit log."""

from __future__ import annotations

import secrets
from datetime import UTC

from sqlalchemy import delete, select

from app.keys import audit, schemas
from app.keys.callers import Caller, digest_of, newest_first, owned, within_reach
from app.storage.backend import Backend
from app.storage.clock import now
from app.storage.database import upsert
from app.storage.tables import AuditEntry, Key, Project, SignIn
from app.web.problems import ApiError, invalid


def new_secret() -> str:
    return f"mk_{secrets.token_urlsafe(32)}"


def is_valid(key: Key | schemas.Key) -> bool:
    return key.revoked_at is None and (key.expires_at is None or key.expires_at > now())


def create(
    backend: Backend, caller: Caller, wanted: schemas.NewKey, secret: str | None = None
) -> schemas.IssuedKey:
    project, secret = wanted.project or caller.project, secret or new_secret()
    if project != caller.project and not caller.is_operator:
        raise ApiError(403, f"This key makes keys only for its own project, '{caller.project}'.")
    if wanted.expires_at and wanted.expires_at <= now():
        raise invalid("expires_at", "is in the past")
    key = Key(
        project=project,
        digest=digest_of(secret),
        role=wanted.role,
        name=wanted.name,
        expires_at=wanted.expires_at and wanted.expires_at.astimezone(UTC),
    )
    with backend.database.writing() as session:
        if session.get(Project, project) is None:
            upsert(session, Project, name=project)
            audit.add(session, caller, "project.create", project)
        session.add(key)
        audit.note(session, caller, "create", key)
    return schemas.IssuedKey(**schemas.Key.model_validate(key).model_dump(), key=secret)


def keys(backend: Backend, caller: Caller, project: str | None = None) -> list[schemas.Key]:
    query = select(Key).where(within_reach(Key, caller)).order_by(Key.id.desc())
    with backend.database.reading() as session:
        rows = session.scalars(query.filter_by(project=project) if project else query)
        return [schemas.Key.model_validate(row) for row in rows]


def with_secret(backend: Backend, secret: str) -> schemas.Key | None:
    with backend.database.reading() as session:
        row = session.scalar(select(Key).filter_by(digest=digest_of(secret)))
    return schemas.Key.model_validate(row) if row else None


def projects(backend: Backend, caller: Caller) -> list[str]:
    if not caller.is_operator:
        return [caller.project]
    with backend.database.reading() as session:
        return list(session.scalars(select(Project.name).order_by(Project.name)))


def revoke(backend: Backend, caller: Caller, key_id: str) -> None:
    with backend.database.writing(urgent=True) as session:
        key = owned(session, Key, key_id, caller)
        if key.revoked_at is None:
            key.revoked_at = now()
            session.execute(delete(SignIn).filter_by(key_digest=key.digest))
            audit.note(session, caller, "revoke", key)


def audit_page(backend: Backend, caller: Caller, wanted: schemas.AuditFilter) -> schemas.AuditPage:
    equal = wanted.model_dump(include={"project", "actor", "action", "subject"})
    named = [backend.database.contains(AuditEntry.subject_name, wanted.name)] if wanted.name else []
    rows, cursor = newest_first(backend, AuditEntry, caller, wanted, *named, **equal)
    items = [schemas.AuditEntry.model_validate(row) for row in rows]
    return schemas.AuditPage(items=items, next=cursor)


def deletion_of(backend: Backend, caller: Caller, subject: str) -> AuditEntry | None:
    entries = select(AuditEntry).filter_by(subject=subject).where(within_reach(AuditEntry, caller))
    with backend.database.reading() as session:
        return session.scalar(entries.where(AuditEntry.action.endswith(".delete")))
