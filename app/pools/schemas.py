"""Workers and pools as the API shows them."""

from __future__ import annotations

from datetime import datetime

from pydantic import BaseModel, Field

from modelkiln.contracts.machine import Machine


class Worker(Machine):
    """One worker process, and the machine that it runs on."""

    id: str
    pool: str
    host: str
    version: str = Field(description="Its version of modelkiln.")
    live: bool = Field(
        description="False if it has stopped, has `trouble`, or has been silent for a whole lease."
    )
    trouble: str | None = Field(
        None, description="Why it takes no work although it is running, such as a full disk."
    )
    operator_only: bool = Field(
        False,
        description="True if it cannot confine models, and so runs only the jobs of the "
        "operator's key.",
    )
    slots: int = Field(description="How many jobs it runs at a time.")
    running: int = Field(description="How many jobs it is running now.")
    started_at: datetime
    seen_at: datetime = Field(description="When it last reported to the database.")


class Pool(BaseModel):
    """A queue, and the workers that serve it. The counts span all projects."""

    name: str
    workers: int = Field(description="How many of its workers are live.")
    targets: list[str] = Field([], description="The targets that its live workers have.")
    slots: int = Field(description="How many jobs its live workers can run at a time.")
    running: int = Field(description="How many of its jobs are running.")
    queued: int = Field(description="How many of its jobs are queued.")
    oldest_queued_at: datetime | None = Field(
        description="When its oldest queued job was submitted."
    )
    mixed: bool = Field(
        description="True if its workers differ in GPU or TensorRT, so that their engines differ "
        "too."
    )


class Fleet(BaseModel):
    """All the workers and their pools."""

    items: list[Worker] = Field(description="The workers, including those that stopped recently.")
    pools: list[Pool] = Field(
        description="The known pools. A pool is known until 90 days after its last worker has "
        "gone, and `default` always is."
    )
