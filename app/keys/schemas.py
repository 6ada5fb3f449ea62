"""Keys and the audit log as the API shows them."""

from __future__ import annotations

from datetime import datetime
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

from app.keys.callers import Role
from app.storage.clock import Time
from app.web.paging import Next, Paged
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
    """A key to make."""

    project: ProjectName | None = Field(
        None, description="The project that the key belongs to. Default: the caller's."
    )
    role: Role = Field(
        description="`read` sees the project's jobs and webhooks. `submit` also uploads, and "
        "submits, cancels, retries and deletes jobs. `admin` also manages webhooks and keys, and "
        "reads the audit log."
    )
    name: Name | None = Field(None, description="A note on what the key is for.")
    expires_at: Time | None = Field(
        None, description="When the key expires, with a time zone. Default: never."
    )


class Key(BaseModel):
    """A key without its secret."""

    model_config = ConfigDict(from_attributes=True)

    id: str
    project: str
    role: Role = Field(description="What the key may do.")
    name: str | None
    created_at: datetime
    expires_at: datetime | None
    revoked_at: datetime | None
    used_at: datetime | None = Field(description="When it was last used, to within 10 minutes.")


class IssuedKey(Key):
    """A key that has just been made, with its secret."""

    key: str = Field(
        description="The key itself. Only its hash is stored, so it is shown this once."
    )


class KeyList(BaseModel):
    """A list of keys."""

    items: list[Key] = Field(description="The keys, newest first.")


class AuditEntry(BaseModel):
    """One change, and who made it."""

    model_config = ConfigDict(from_attributes=True)

    id: str
    project: str
    at: datetime = Field(description="When the change was made.")
    actor: str = Field(description="Who made it: a key's id, `operator` or `command line`.")
    address: str | None = Field(description="The IP address that the request came from.")
    action: str = Field(description="What was done, such as `job.delete`.")
    subject: str | None = Field(description="The id of what was changed.")
    subject_name: str | None = Field(description="The name that the subject had at the time.")


class AuditPage(BaseModel):
    """One page of the audit log."""

    items: list[AuditEntry] = Field(description="The entries, newest first.")
    next: Next


class AuditFilter(Paged):
    project: ProjectName | None = Field(None, description="Only entries of this project.")
    actor: Name | None = Field(None, description="Only entries of this actor, such as a key's id.")
    action: Name | None = Field(
        None, description="Only entries of this action, such as `job.delete`."
    )
    subject: Name | None = Field(None, description="Only entries about the thing with this id.")
    name: Text | None = Field(
        None, description="Only entries whose subject's name contains this, ignoring case."
    )
