"""Keys and the audit log as the API shows them."""

from __future__ import annotations

from datetime import datetime
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

from app.keys.callers import Role
from app.storage.clock import Time
from app.web.paging import Paged
from modelkiln.contracts.fields import Closed, Name, Text, matching

ProjectName = Annotated[
    str,
    *matching(
        "[A-Za-z0-9][A-Za-z0-9._-]{0,63}",
        "must be up to 64 letters, digits, dots, dashes and underscores, "
        "and start with a letter or a digit",
    ),
]


class NewKey(Closed):
    project: ProjectName | None = Field(None, description="Default: the caller's.")
    role: Role
    name: Name | None = Field(None, description="What it is for.")
    expires_at: Time | None = Field(None, description="Default: never.")


class Key(BaseModel):
    """A key without its secret."""

    model_config = ConfigDict(from_attributes=True)

    id: str
    project: str
    role: Role
    name: str | None
    created_at: datetime
    expires_at: datetime | None
    revoked_at: datetime | None
    used_at: datetime | None = Field(description="Its last use, to within 10 minutes.")


class IssuedKey(Key):
    key: str = Field(description="Shown this once.")


class KeyList(BaseModel):
    items: list[Key]


class AuditEntry(BaseModel):
    """One change, and who made it."""

    model_config = ConfigDict(from_attributes=True)

    id: str
    project: str
    at: datetime
    actor: str = Field(description="A key's id, `operator`, or `command line`.")
    address: str | None
    action: str = Field(description="Such as `job.delete`.")
    subject: str | None = Field(description="The id of what was changed.")
    subject_name: str | None = Field(description="What that was called.")


class AuditPage(BaseModel):
    items: list[AuditEntry]
    next: str | None = Field(description="Pass it as `cursor` for the next page.")


class AuditFilter(Paged):
    project: ProjectName | None = None
    actor: Name | None = None
    action: Name | None = None
    subject: Name | None = None
    name: Text | None = Field(None, description="Part of the subject's name, in either case.")
