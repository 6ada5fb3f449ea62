"""A history as the API shows it."""

from __future__ import annotations

from datetime import datetime
from typing import Annotated, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator

from app.histories.changes import Kind
from app.keys.schemas import ProjectName
from app.storage.tables import Status
from app.web.paging import LIMIT, Next, Paged
from modelkiln.contracts.fields import Text, field_error, printable

Label = Annotated[str, Field(max_length=1280), AfterValidator(printable)]


class HistoryFilter(Paged):
    name: Text | None = Field(None, description="The whole name that the jobs share.")
    label: Label | None = Field(
        None, description="The label that the jobs share, as `KEY=VALUE`, in place of `name`."
    )
    project: ProjectName | None = Field(
        None, description="The jobs' project. Default: the key's own."
    )
    limit: int = Field(100, ge=1, le=500, description=LIMIT)

    @model_validator(mode="after")
    def _check_one(self) -> Self:
        if (self.name is None) == (self.label is None):
            raise field_error("name", "give either a name or a label")
        if self.label is not None and "=" not in self.label:
            raise field_error("label", "must be KEY=VALUE")
        return self


class Checkpoint(BaseModel):
    """One job of a history. A figure that its report does not have is null."""

    id: str
    name: str
    status: Status = Field(description="The job's status.")
    target: str
    precision: str
    failure_code: str | None
    created_at: datetime
    error: float | None = Field(description="The largest absolute difference from the model.")
    bytes: int | None = Field(description="The size of the target's file, with any external data.")
    kept_layers: int | None = Field(description="How many layers were kept in float32.")
    latency_ms: float | None = Field(
        description="The median latency on a GPU, at the usual shapes."
    )


class Change(BaseModel):
    """A job that failed after one that succeeded, or the reverse.

    A job is compared with the last earlier one that has the same target and precision. If none of
    the 50 jobs before it has those, a failure is compared with the most recent of them. Jobs that
    were cancelled or have not ended do not count.
    """

    model_config = ConfigDict(from_attributes=True)

    kind: Kind = Field(description="It `broke` if the job failed, and `recovered` if it succeeded.")
    job: str = Field(description="The job's id.")
    target: str
    precision: str
    previous: str = Field(description="The id of the job that it was compared with.")


class HistoryPage(BaseModel):
    """One page of a model's history."""

    items: list[Checkpoint] = Field(description="The jobs, newest first.")
    next: Next
    changes: list[Change] = Field(
        description="The changes among the last 10,000 jobs, newest first."
    )
