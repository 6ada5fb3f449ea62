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
from app.web.paging import Next, Paged
from app.web.signatures import Secret
from app.web.specs import ShownSpec
from modelkiln.contracts.fields import Text

MOST_REFUSALS = 1000
DeliveryStatus = Literal["queued", "running", "accepted", "ignored", "rejected", "failed"]


class NewHook(HookSettings):
    """A hook to create."""

    kind: KindName = Field(
        description="The sender: `standard` for your own script, `mlflow` for MLflow's model "
        "registry, or `huggingface` for the Hugging Face Hub."
    )
    project: ProjectName | None = Field(
        None,
        description="The project of its jobs. Default: the key's own. Only the operator's key can "
        "name another.",
    )
    secret: Secret = Field(
        description="The secret that the sender proves itself with, of 16 characters or more. For "
        "`standard`, it is `whsec_` and then at least 16 bytes in base64. You choose it, and no "
        "reply shows it."
    )


class Bucket(BaseModel):
    """Where a hook reads `s3://` URLs. Its credentials are not shown."""

    endpoint: str | None = None
    region: str


class Refusals(BaseModel):
    """The deliveries that got a 401 since the secret last changed. They are not stored."""

    count: int = Field(description=f"How many there were, up to {MOST_REFUSALS:,}.")
    last_cause: str = Field(description="Why the last one was refused.")
    last_at: datetime = Field(description="When the last one came.")


class Hook(BaseModel):
    """A hook.

    It shows its `HookSettings`, except for the secret ones that `hidden` names.
    """

    id: str
    project: str
    kind: KindName = Field(description="The kind of sender.")
    url: str = Field(description="The URL to give to the sender.")
    name: str
    spec: ShownSpec = Field(description="The default spec of its jobs, without any callback.")
    endpoint: str | None = None
    username: str | None = None
    s3: Bucket | None = Field(None, description="Where it reads `s3://` URLs.")
    pattern: str | None = None
    ranges: dict[str, list[int]] | None = None
    path: str | None = None
    refs: list[str] | None = None
    hidden: list[str] = Field(
        description="The names of the secret settings that it has, such as `token`."
    )
    refused: Refusals | None = Field(description="The deliveries that got a 401, if any did.")
    old_secret_until: datetime | None = Field(
        description="When the previous secret stops being valid, after a rotation."
    )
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
    """A list of hooks."""

    items: list[Hook] = Field(description="The hooks, newest first.")


class Receipt(BaseModel):
    """The reply to the sender of a delivery."""

    id: str = Field(description="The delivery's id.")
    status: DeliveryStatus = Field(description="The delivery's status.")
    reason: str | None = Field(description="Why it is waiting, was ignored or failed.")
    repeated: bool = Field(
        description="True if the delivery had come before, so that nothing new was done. A "
        "delivery that had `failed` is handled again."
    )
    jobs: list[str] = Field(
        description="The ids of its jobs. The list is empty while the delivery is queued."
    )


class Download(BaseModel):
    """The download of one model.

    A download that cannot connect, is cut short, stalls, or gets 408, 425, 429 or 5xx is tried 5
    times over about 3 minutes. After that, or at once after any other error, its job fails with
    `not-downloaded`. A wrong hash fails the job with `damaged-file`.
    """

    model_config = ConfigDict(from_attributes=True)

    upload_id: str = Field(description="The id of the upload that receives the file.")
    url: ShownUrl
    status: Status = Field(description="The download's status.")
    tries: list[Try] = Field(description="The attempts so far.")
    due_at: datetime | None = Field(description="When it is tried next.")


class DeliverySummary(BaseModel):
    """One call of a hook. Its body is not shown, since it may hold a signed URL."""

    model_config = ConfigDict(from_attributes=True)

    id: str
    project: str
    hook_id: str
    status: DeliveryStatus = Field(
        description="It is `queued` until a worker has asked the sender's server which files "
        "there are, or while its project is at a limit, and `accepted` once it has jobs. It is "
        "`ignored` if the hook's settings or the event's type leave it out, `rejected` if it is "
        "malformed, and `failed` if a model could not be found or downloaded."
    )
    subject: str | None = Field(description="The model that it is about.")
    reason: str | None = Field(
        description="Why it is waiting, was ignored, was rejected or failed."
    )
    tries: list[Try] = Field(
        description="A worker's attempts to ask the sender's server which files there are."
    )
    due_at: datetime | None = Field(description="When it is tried next.")
    created_at: datetime


class Delivery(DeliverySummary):
    """A delivery, with the jobs and downloads that it made."""

    jobs: list[str] = Field([], description="The ids of its jobs.")
    downloads: list[Download] = Field([], description="The downloads of its models.")


class DeliveryPage(BaseModel):
    """One page of deliveries."""

    items: list[DeliverySummary] = Field(description="The deliveries, newest first.")
    next: Next


class DeliveryFilter(Paged):
    project: Text | None = Field(None, description="Only deliveries of this project.")
    hook: Text | None = Field(None, description="Only deliveries to the hook with this id.")
    status: DeliveryStatus | None = Field(None, description="Only deliveries with this status.")
