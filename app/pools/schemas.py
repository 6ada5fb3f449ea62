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
    version: str = Field(description="Of modelkiln.")
    live: bool = Field(
        description="False if it has stopped, has trouble, or is silent for a lease."
    )
    trouble: str | None = Field(None, description="Why it takes no work, though it is running.")
    operator_only: bool = Field(False, description="It cannot confine, so it takes no other key's.")
    slots: int = Field(description="How many jobs it runs at a time.")
    running: int
    started_at: datetime
    seen_at: datetime


class Pool(BaseModel):
    """A queue, and the workers that serve it. The counts span all projects."""

    name: str
    workers: int = Field(description="Those that are live.")
    targets: list[str] = Field([], description="Those that its live workers have.")
    slots: int
    running: int
    queued: int
    oldest_queued_at: datetime | None
    mixed: bool = Field(description="Its workers differ in GPU or TensorRT, as will its engines.")


class Fleet(BaseModel):
    items: list[Worker]
    pools: list[Pool]
