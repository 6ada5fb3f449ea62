"""Subscriptions and callbacks as the API shows them. No secret is a field of a reply."""

from __future__ import annotations

from datetime import datetime
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from app.histories.changes import Kind
from app.keys.schemas import ProjectName
from app.outgoing.urls import ShownUrl
from app.storage.background_tasks import Try
from app.storage.tables import Status
from app.web.paging import Next, Paged
from app.web.specs import Receiver
from modelkiln.contracts.fields import Text
from modelkiln.contracts.report import Engine, Failure

Ending = Literal["succeeded", "failed", "cancelled"]


class NewSubscription(Receiver):
    """A subscription to create."""

    project: ProjectName | None = Field(
        None,
        description="The project to follow. Default: the key's own. Only the operator's key can "
        "name another.",
    )
    statuses: list[Ending] = Field(
        ["succeeded", "failed", "cancelled"],
        min_length=1,
        max_length=3,
        description="The outcomes to send a callback for.",
    )


class Subscription(BaseModel):
    """A URL that is called whenever a job of one project ends."""

    model_config = ConfigDict(from_attributes=True)

    id: str
    project: str
    url: ShownUrl
    statuses: list[Ending] = Field(description="The outcomes that it is called for.")
    active: bool = Field(description="False once the receiver has answered 410.")
    old_secret_until: datetime | None = Field(
        description="When the previous secret stops signing, after a rotation."
    )
    created_at: datetime


class SubscriptionList(BaseModel):
    """A list of subscriptions."""

    items: list[Subscription] = Field(description="The subscriptions, newest first.")


class Callback(BaseModel):
    """The message to one receiver that one job has ended.

    A reply of 2xx delivers it. A 410 ends it and its subscription. After any other reply, a failed
    connection or 15 seconds without an answer, it is sent again for a day, with pauses that grow
    from 5 seconds to 2 hours. It ends at once if the receiver's address is not allowed or its
    certificate is not trusted.
    """

    model_config = ConfigDict(from_attributes=True)

    id: str = Field(description="Its id, which is sent as the `webhook-id` header.")
    project: str
    job_id: str
    subscription_id: str | None = Field(
        description="The id of its subscription, unless the job's spec asked for it."
    )
    delivery_id: str | None = Field(
        description="The id of a hook's delivery, if this callback writes tags back to MLflow."
    )
    url: ShownUrl
    status: Status = Field(description="It has `succeeded` once the receiver has accepted it.")
    event: dict[str, Any] = Field(description="The `CallbackBody`, before its links are added.")
    tries: list[Try] = Field(description="The attempts so far.")
    due_at: datetime | None = Field(description="When it is tried next.")
    created_at: datetime


class CallbackPage(BaseModel):
    """One page of callbacks."""

    items: list[Callback] = Field(description="The callbacks, newest first.")
    next: Next


class CallbackFilter(Paged):
    project: Text | None = Field(None, description="Only callbacks of this project.")
    job: Text | None = Field(None, description="Only callbacks about the job with this id.")
    subscription: Text | None = Field(
        None, description="Only callbacks of the subscription with this id."
    )
    status: Status | None = Field(None, description="Only callbacks with this status.")


class CallbackArtifact(BaseModel):
    """One of the job's files, as a callback lists it."""

    name: str
    bytes: int
    sha256: str
    url: str = Field(description="Where to download it.")


class CallbackChange(BaseModel):
    """A history in which this job is the first to fail or to recover.

    A job that ends after a later one of the same target and precision reports no change, so the
    last change that you were sent is the history's present state.
    """

    kind: Kind = Field(description="It `broke` if the job failed, and `recovered` if it succeeded.")
    previous: str = Field(description="The id of the job that it was compared with.")
    history: dict[str, str] = Field(description="The history's `project`, and `name` or `label`.")
    page: str = Field(description="The history's page in the dashboard.")


class CallbackData(BaseModel):
    """The job that a callback is about.

    Its links start with `MODELKILN_PUBLIC_URL`, and need a key.
    """

    id: str
    project: str
    name: str
    labels: dict[str, str]
    status: Ending = Field(description="How the job ended.")
    failure: Failure | None = Field(description="The report's failure, if the job failed.")
    engine: Engine | None = Field(description="The report's engine, if one was built.")
    artifacts: list[CallbackArtifact] = Field(description="The job's files.")
    changes: list[CallbackChange] = Field(description="The histories that broke or recovered.")
    url: str = Field(description="The job's URL in the API.")
    page: str = Field(description="The job's page in the dashboard.")


class CallbackBody(BaseModel):
    """What the service posts to a receiver, signed as Standard Webhooks defines.

    After a crash a callback can arrive twice, with the same `webhook-id` header.
    """

    type: Literal["job.succeeded", "job.failed", "job.cancelled"] = Field(
        description="How the job ended."
    )
    timestamp: datetime = Field(description="When the job ended.")
    data: CallbackData = Field(description="The job and its results.")
