"""Who is asking, and which rows are theirs."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from typing import Literal, TypeVar, get_args

from sqlalchemy import ColumnElement, select, true
from sqlalchemy.orm import Session

from app.storage.backend import Backend
from app.storage.tables import DEFAULT_PROJECT, AuditEntry, InProject, Project, Work
from app.web.paging import Paged
from app.web.problems import ApiError, invalid

Role = Literal["read", "submit", "admin"]
ROLES: tuple[Role, ...] = get_args(Role)
"""Each may do all that those before it may."""

_Row = TypeVar("_Row", bound=InProject)
_Listed = TypeVar("_Listed", bound=Work | AuditEntry)


class NoSuchRow(ApiError):
    def __init__(self, kind: str, row_id: str) -> None:
        super().__init__(404, f"There is no such {kind}.")
        self.kind, self.row_id = kind, row_id


def digest_of(secret: str) -> str:
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


@dataclass(frozen=True)
class Caller:
    project: str
    """Where what it submits goes."""
    key_digest: str
    role: Role
    actor: str
    """Its name in the audit log."""
    is_operator: bool = False
    """The operator spans all projects, and is held to none of their limits."""
    address: str | None = None

    def may(self, role: Role) -> bool:
        return ROLES.index(self.role) >= ROLES.index(role)

    def require(self, role: Role) -> None:
        if not self.may(role):
            raise ApiError(403, f"This needs the role '{role}', and the key has '{self.role}'.")


def operator(admin_key: str) -> Caller:
    return Caller(DEFAULT_PROJECT, digest_of(admin_key), "admin", "operator", is_operator=True)


def within_reach(table: type[InProject], caller: Caller | None) -> ColumnElement[bool]:
    """The rows that the caller may know of. With no caller, all of them."""
    return true() if caller is None or caller.is_operator else table.project == caller.project


def owned(session: Session, table: type[_Row], row_id: str, caller: Caller | None) -> _Row:
    """A session that writes gets the row's lock too."""
    query = select(table).filter_by(id=row_id).where(within_reach(table, caller))
    row = session.scalar(query.with_for_update() if session.info.get("writes") else query)
    if row is None:
        raise NoSuchRow(table.__name__.lower(), row_id)
    return row


def project_for(session: Session, caller: Caller, named: str | None) -> str:
    """Gives the project that a request names, which only the operator may choose freely."""
    project = named or caller.project
    if project != caller.project and not caller.is_operator:
        raise ApiError(403, f"This key reaches only its own project, '{caller.project}'.")
    if session.get(Project, project) is None:
        raise invalid("project", "there is no such project; making its first key creates one")
    return project


def newest_first(
    backend: Backend,
    table: type[_Listed],
    caller: Caller,
    wanted: Paged,
    *conditions: ColumnElement[bool],
    **equal: object,
) -> tuple[list[_Listed], str | None]:
    """One page of the caller's rows, and the cursor of the next. A None in `equal` keeps all."""
    query = select(table).where(within_reach(table, caller), *conditions).order_by(table.id.desc())
    query = query.filter_by(**{column: value for column, value in equal.items() if value})
    if wanted.cursor:
        query = query.where(table.id < wanted.cursor)
    with backend.database.reading() as session:
        rows = list(session.scalars(query.limit(wanted.limit + 1)))
    return rows[: wanted.limit], rows[wanted.limit - 1].id if len(rows) > wanted.limit else None
