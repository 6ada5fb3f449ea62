"""Lists whose cursor is an id."""

from __future__ import annotations

from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

CURSOR = "The `next` of the previous page."
LIMIT = "The most items in a page, up to 500."
Next = Annotated[
    str | None, Field(description="Pass it as `cursor` for the next page. It is null on the last.")
]


class Paged(BaseModel):
    model_config = ConfigDict(extra="forbid")

    cursor: str | None = Field(None, pattern="^[0-9a-f]{24}$", description=CURSOR)
    limit: int = Field(50, ge=1, le=500, description=LIMIT)
