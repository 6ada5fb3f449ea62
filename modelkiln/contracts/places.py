"""Places in a user's code."""

from __future__ import annotations

from pydantic import BaseModel, ConfigDict, Field


class Frozen(BaseModel):
    model_config = ConfigDict(frozen=True)


class Call(Frozen):
    """One line of a chain of calls."""

    file: str | None = None
    line: int | None = None
    source: str | None = None
    library: bool = Field(False, description="Whether it is inside torch or torchvision.")


class Location(Frozen):
    """A place in the user's own code; in an ONNX upload, a node."""

    file: str | None = None
    line: int | None = None
    module: str | None = Field(None, description="The path of the submodule, such as head.filter.")
    source: str | None = Field(None, description="The line's text. A trace does not keep it.")
    span: tuple[int, int] | None = Field(None, description="The slice of `source` that is meant.")
    archived: bool = Field(
        False, description="True if the original is lost, and this is the code in the archive."
    )
    node: str | None = Field(None, description="The name of the ONNX node.")
    calls: tuple[Call, ...] = Field(
        (), description="From the model's method, through this line, down to the library's."
    )

    def __str__(self) -> str:
        if self.file:
            return f"{self.file}:{self.line}"
        return self.module or (f"node {self.node}" if self.node else "")
