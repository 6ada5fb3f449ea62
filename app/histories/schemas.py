"""A history as the API shows it."""

from __future__ import annotations

from datetime import datetime
from typing import Annotated, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator

from app.histories.changes import Kind
from app.keys.schemas import ProjectName
from app.storage.tables import Status
from app.web.paging import Paged
from modelkiln.contracts.fields import Text, field_error, printable

Label = Annotated[str, Field(max_length=1280), AfterValidator(printable)]


class HistoryFilter(Paged):
    name: Text | None = Field(None, description="The jobs' whole name.")
    label: Label | None = Field(None, description="KEY=VALUE, in place of `name`.")
    project: ProjectName | None = Field(None, description="Default: the caller's.")
    limit: int = Field(100, ge=1, le=500)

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
    status: Status
    target: str
    precision: str
    failure_code: str | None
    created_at: datetime
    error: float | None = Field(description="The largest absolute difference from the model.")
    bytes: int | None = Field(description="The size of the target's file.")
    kept_layers: int | None = Field(description="How many layers were not lowered.")
    latency_ms: float | None = Field(description="The median on a GPU, at the usual shapes.")


class Change(BaseModel):
    """A job that failed after one that succeeded, or the reverse."""

    model_config = ConfigDict(from_attributes=True)

    kind: Kind
    job: str
    target: str
    precision: str
    previous: str = Field(description="The job that it was compared with.")


class HistoryPage(BaseModel):
    items: list[Checkpoint]
    next: str | None = Field(description="Pass it as `cursor` for the next page.")
    changes: list[Change] = Field(description="Among the last 10,000 jobs, newest first.")
