"""A job as the API shows it."""

from __future__ import annotations

from datetime import datetime
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from app.storage.clock import Time
from app.storage.tables import Status
from app.web.paging import CURSOR, LIMIT, Next
from app.web.specs import ShownSpec
from modelkiln.contracts.fields import Text
from modelkiln.contracts.report import Report, StageName, StageStatus

UNFINISHED = ("queued", "running")


class JobSummary(BaseModel):
    """A job without its report."""

    model_config = ConfigDict(from_attributes=True)

    id: str
    project: str
    name: str = Field(description="The spec's name, or else the file's.")
    status: Status = Field(
        description="The job's status. If its worker has no GPU, a job can succeed with an engine "
        "that was built but not run. The report's `engine.executed` is then false."
    )
    stage: StageName | None = Field(description="The stage that is running, or that ran last.")
    target: str = Field(description="What the job builds.")
    pool: str = Field(description="The pool of workers that runs it.")
    worker: str | None = Field(description="The id of the worker that has the job, or had it last.")
    waiting: str | None = Field(None, description="While the job is queued, why it is waiting.")
    failure_code: str | None = Field(description="The code of the failure, if the job failed.")
    upload_id: str = Field(description="The id of the upload that holds its model.")
    samples_name: str | None = Field(description="The name of the file of samples.")
    spec: ShownSpec = Field(description="Its spec, without any callback.")
    attempt: int = Field(description="How many times a worker has taken it.")
    cancel_requested: bool = Field(description="Whether someone has asked to cancel it.")
    retry_of: str | None = Field(description="The id of the job that this one retries.")
    delivery_id: str | None = Field(description="The id of the hook's delivery that created it.")
    created_at: datetime
    started_at: datetime | None
    ended_at: datetime | None


class Job(JobSummary):
    """A job, which converts one model."""

    report: Report | None = Field(description="The report, once the job has ended.")


class JobPage(BaseModel):
    """One page of jobs."""

    items: list[JobSummary] = Field(description="The jobs, newest first.")
    next: Next


class JobFilter(BaseModel):
    model_config = ConfigDict(extra="forbid")

    status: list[Status] = Field(
        [], max_length=64, description="Only jobs with this status. Repeat it for several."
    )
    project: Text | None = Field(None, description="Only jobs of this project.")
    pool: Text | None = Field(None, description="Only jobs of this pool.")
    target: Text | None = Field(None, description="Only jobs with this target.")
    name: Text | None = Field(
        None, description="Only jobs whose name contains this, ignoring case."
    )
    search: Text | None = Field(
        None,
        description="Only jobs whose name, file name or id contains this. Part of an id needs 6 "
        "characters.",
    )
    label: list[Text] = Field(
        [],
        max_length=64,
        description="Only jobs with the label `KEY` or `KEY=VALUE`. Repeat it to require several.",
    )
    failure_code: Text | None = Field(None, description="Only jobs that failed with this code.")
    upload: Text | None = Field(None, description="Only jobs of the upload with this id.")
    created_after: Time | None = Field(
        None, description="Only jobs created after this time. Include a time zone."
    )
    created_before: Time | None = Field(
        None, description="Only jobs created before this time. Include a time zone."
    )
    cursor: Text | None = Field(None, pattern="^[0-9a-f]{24}$", description=CURSOR)
    limit: int = Field(50, ge=1, le=500, description=LIMIT)


class DumpEntry(BaseModel):
    """One dump that can be fetched."""

    name: str = Field(description="The name to fetch it by.")
    round: int = Field(description="The round of the job in which it was made.")


class EventData(BaseModel):
    """The JSON in the `data` line of a job's event.

    A `status` event is sent when the job's status changes, and a `stage` event when a stage starts
    or ends. A `log` event carries what a stage printed, and a `dump` event announces an IR dump.
    """

    attempt: int = Field(description="In every event, how many times a worker has taken the job.")
    status: Literal[Status, StageStatus] | None = Field(
        None,
        description="In a `status` event, the job's status. In a `stage` event, `running` at the "
        "start, and the stage's outcome at the end.",
    )
    stage: StageName | None = Field(None, description="In all but a `status` event, the stage.")
    round: int | None = Field(None, description="In all but a `status` event, the job's round.")
    seconds: float | None = Field(None, description="At the end of a stage, how long it took.")
    reason: str | None = Field(None, description="At the end of a skipped stage, why.")
    text: str | None = Field(None, description="In a `log` event, one or more whole lines.")
    name: str | None = Field(None, description="In a `dump` event, the dump's name.")
