"""Subscriptions and callbacks as the API shows them. No secret is a field of a reply."""

from __future__ import annotations

from datetime import datetime
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from app.keys.schemas import ProjectName
from app.outgoing.urls import ShownUrl
from app.storage.background_tasks import Try
from app.storage.tables import Status
from app.web.paging import Paged
from app.web.specs import Receiver
from modelkiln.contracts.fields import Text

Ending = Literal["succeeded", "failed", "cancelled"]


class NewSubscription(Receiver):
    """A receiver for every job of one project."""

    project: ProjectName | None = Field(None, description="Default: the caller's.")
    statuses: list[Ending] = Field(["succeeded", "failed", "cancelled"], min_length=1, max_length=3)


class Subscription(BaseModel):
    model_config = ConfigDict(from_attributes=True)

    id: str
    project: str
    url: ShownUrl
    statuses: list[Ending]
    active: bool = Field(description="False once the receiver has answered 410.")
    old_secret_until: datetime | None
    created_at: datetime


class SubscriptionList(BaseModel):
    items: list[Subscription]


class Callback(BaseModel):
    """Word of one job's end to one receiver. Its id is the `webhook-id`."""

    model_config = ConfigDict(from_attributes=True)

    id: str
    project: str
    job_id: str
    subscription_id: str | None
    delivery_id: str | None = Field(description="Set if it writes tags back to MLflow.")
    url: ShownUrl
    status: Status
    event: dict[str, Any] = Field(description="The body, before its links are added.")
    tries: list[Try]
    due_at: datetime | None = Field(description="When it is tried next.")
    created_at: datetime


class CallbackPage(BaseModel):
    items: list[Callback]
    next: str | None = Field(description="Pass it as `cursor` for the next page.")


class CallbackFilter(Paged):
    project: Text | None = None
    job: Text | None = None
    subscription: Text | None = None
    status: Status | None = None
