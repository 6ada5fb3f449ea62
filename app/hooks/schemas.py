"""Hooks and deliveries as the API shows them. No secret is a field of a reply."""

from __future__ import annotations

from datetime import datetime
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from app.keys.schemas import ProjectName
from app.outgoing.urls import ShownUrl
from app.senders.configuration import HookSettings, KindName
from app.storage import tables
from app.storage.background_tasks import Try
from app.storage.tables import Status
from app.web.paging import Paged
from app.web.signatures import Secret
from app.web.specs import ShownSpec
from modelkiln.contracts.fields import Text

MOST_REFUSALS = 1000
DeliveryStatus = Literal["queued", "running", "accepted", "ignored", "rejected", "failed"]


class NewHook(HookSettings):
    """An address at which another system announces models."""

    kind: KindName
    project: ProjectName | None = Field(None, description="Of its jobs. Default: the caller's.")
    secret: Secret = Field(description="What the sender proves itself with.")


class Bucket(BaseModel):
    """Where `s3://` URLs are read."""

    endpoint: str | None = None
    region: str


class Refusals(BaseModel):
    """The deliveries that got a 401 since the secret last changed. They are not stored."""

    count: int = Field(description=f"It stops at {MOST_REFUSALS:,}.")
    last_cause: str
    last_at: datetime


class Hook(BaseModel):
    id: str
    project: str
    kind: KindName
    url: str = Field(description="Give it to the sender.")
    name: str
    spec: ShownSpec
    endpoint: str | None = None
    username: str | None = None
    s3: Bucket | None = None
    pattern: str | None = None
    ranges: dict[str, list[int]] | None = None
    path: str | None = None
    refs: list[str] | None = None
    hidden: list[str] = Field(description="The settings that it has, and that no reply shows.")
    refused: Refusals | None
    old_secret_until: datetime | None
    created_at: datetime

    @classmethod
    def of(cls, row: tables.Hook, base_url: str) -> Hook:
        held = {
            "token": row.settings.get("token"),
            "s3.secret_access_key": row.settings.get("s3", {}).get("secret_access_key"),
            "spec.callback": row.settings["spec"].get("callback"),
        }
        own = {
            name: getattr(row, name)
            for name in ("id", "project", "kind", "old_secret_until", "created_at")
        }
        refused = {"count": row.refusals, "last_cause": row.refusal, "last_at": row.refused_at}
        own["refused"] = refused if row.refusals else None
        own["url"] = f"{base_url}/v1/hooks/{row.id}/deliveries"
        own["hidden"] = [name for name, value in held.items() if value]
        return cls.model_validate(row.settings | own)


class HookList(BaseModel):
    items: list[Hook]


class Receipt(BaseModel):
    """What the sender of a delivery is told."""

    id: str
    status: DeliveryStatus
    reason: str | None
    repeated: bool = Field(description="True if it had come before, and nothing new was done.")
    jobs: list[str] = Field(description="Of its last handling. Empty while that is queued.")


class Download(BaseModel):
    """The fetching of one model."""

    model_config = ConfigDict(from_attributes=True)

    upload_id: str
    url: ShownUrl
    status: Status
    tries: list[Try]
    due_at: datetime | None


class DeliverySummary(BaseModel):
    """One call of a hook. Its body is not shown, since it may hold a signed URL."""

    model_config = ConfigDict(from_attributes=True)

    id: str
    project: str
    hook_id: str
    status: DeliveryStatus
    subject: str | None = Field(description="The model that it is about.")
    reason: str | None = Field(description="Why it waits, was ignored, was rejected or failed.")
    tries: list[Try] = Field(description="A worker's look-ups at the sender's server.")
    due_at: datetime | None
    created_at: datetime


class Delivery(DeliverySummary):
    """A delivery, and what came of it."""

    jobs: list[str] = []
    downloads: list[Download] = []


class DeliveryPage(BaseModel):
    items: list[DeliverySummary]
    next: str | None = Field(description="Pass it as `cursor` for the next page.")


class DeliveryFilter(Paged):
    project: Text | None = None
    hook: Text | None = None
    status: DeliveryStatus | None = None
