"""Lists whose cursor is an id."""

from __future__ import annotations

from typing import TypeVar

from pydantic import BaseModel, ConfigDict, Field
from sqlalchemy import ColumnElement, select
from sqlalchemy.orm import Session

from app.storage.tables import AuditEntry, Work

_Row = TypeVar("_Row", bound=Work | AuditEntry)


class Paged(BaseModel):
    model_config = ConfigDict(extra="forbid")

    cursor: str | None = Field(None, pattern="^[0-9a-f]{24}$")
    limit: int = Field(50, ge=1, le=500)


def newest_first(
    session: Session, table: type[_Row], wanted: Paged, reach: ColumnElement[bool], **equal: object
) -> tuple[list[_Row], str | None]:
    """One page, and the cursor of the next. A None in `equal` keeps all."""
    query = select(table).where(reach).filter_by(**{k: v for k, v in equal.items() if v})
    if wanted.cursor:
        query = query.where(table.id < wanted.cursor)
    rows = list(session.scalars(query.order_by(table.id.desc()).limit(wanted.limit + 1)))
    return rows[: wanted.limit], rows[wanted.limit - 1].id if len(rows) > wanted.limit else None
