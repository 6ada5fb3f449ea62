"""A job as the API shows it."""

from __future__ import annotations

from datetime import datetime

from pydantic import BaseModel, ConfigDict, Field

from app.storage.clock import Time
from app.storage.tables import Status
from app.web.specs import ShownSpec
from modelkiln.contracts.fields import Text
from modelkiln.contracts.report import Report, StageName

UNFINISHED = ("queued", "running")


class JobSummary(BaseModel):
    """A job without its report."""

    model_config = ConfigDict(from_attributes=True)

    id: str
    project: str
    name: str = Field(description="The spec's name, or else the file's.")
    status: Status
    stage: StageName | None = Field(description="The stage that is running, or that ran last.")
    target: str
    pool: str
    worker: str | None = Field(description="The id of the one that has it, or had it last.")
    waiting: str | None = Field(None, description="While it is queued: why.")
    failure_code: str | None
    upload_id: str
    samples_name: str | None = Field(description="The name of the file of samples.")
    spec: ShownSpec
    attempt: int = Field(description="How many times a worker has taken it.")
    cancel_requested: bool
    retry_of: str | None
    delivery_id: str | None = Field(description="The hook's delivery that it came of.")
    created_at: datetime
    started_at: datetime | None
    ended_at: datetime | None


class Job(JobSummary):
    """One conversion."""

    report: Report | None = Field(description="There once the job has ended.")


class JobPage(BaseModel):
    items: list[JobSummary]
    next: str | None = Field(description="Pass it as `cursor` for the next page.")


class JobFilter(BaseModel):
    model_config = ConfigDict(extra="forbid")

    status: list[Status] = Field([], max_length=64, description="Any of these.")
    project: Text | None = None
    pool: Text | None = None
    target: Text | None = None
    name: Text | None = Field(None, description="Part of the name, in either case.")
    search: Text | None = Field(None, description="Part of the name, the file's name or the id.")
    label: list[Text] = Field([], max_length=64, description="KEY or KEY=VALUE; all must match.")
    failure_code: Text | None = None
    upload: Text | None = None
    created_after: Time | None = None
    created_before: Time | None = None
    cursor: Text | None = Field(None, pattern="^[0-9a-f]{24}$")
    limit: int = Field(50, ge=1, le=500)


class DumpEntry(BaseModel):
    """One dump that can be fetched."""

    name: str
    round: int
