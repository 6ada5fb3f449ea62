"""Lists whose cursor is an id."""

from __future__ import annotations

from pydantic import BaseModel, ConfigDict, Field


class Paged(BaseModel):
    model_config = ConfigDict(extra="forbid")

    cursor: str | None = Field(None, pattern="^[0-9a-f]{24}$")
    limit: int = Field(50, ge=1, le=500)
