"""The catalogue as the API shows it."""

from __future__ import annotations

from pydantic import BaseModel, ConfigDict, Field

from modelkiln.contracts.catalogue import Kind


class CodeSummary(BaseModel):
    """A code of a failure or a warning."""

    model_config = ConfigDict(from_attributes=True)

    code: str = Field(description="The code, as reports give it.")
    kind: Kind = Field(description="Whether it fails a job or only warns.")
    summary: str = Field(description="What it means, in one line.")


class CodePage(CodeSummary):
    """A code, with its page."""

    markdown: str = Field(description="What the code means and what to do, with examples.")
