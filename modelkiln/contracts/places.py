"""Places in a user's code."""

from __future__ import annotations

from pydantic import BaseModel, ConfigDict, Field


class Frozen(BaseModel):
    model_config = ConfigDict(frozen=True)


class Call(Frozen):
    """One line in a chain of calls."""

    file: str | None = Field(None, description="The path of the source file.")
    line: int | None = Field(None, description="The number of the line.")
    source: str | None = Field(None, description="The text of the line, if the upload kept it.")
    library: bool = Field(
        False, description="Whether the line is inside torch, torchvision or torchaudio."
    )


class Location(Frozen):
    """A place in your model: the innermost line of your own code, or a node of an ONNX upload.

    Lines inside torch and torchvision are passed over. What is not known is null.
    """

    file: str | None = Field(
        None, description="The path of the source file, as it was when the model was saved."
    )
    line: int | None = Field(None, description="The number of the line in that file.")
    module: str | None = Field(
        None, description="The path of the submodule, such as `head.filter`."
    )
    source: str | None = Field(None, description="The text of the line. A trace does not keep it.")
    span: tuple[int, int] | None = Field(
        None, description="The start and the end of the slice of `source` that is meant."
    )
    archived: bool = Field(
        False,
        description="True if the upload has no original source, so that the line is from the code "
        "that torch wrote into the TorchScript archive.",
    )
    node: str | None = Field(
        None, description="The name of the ONNX node. An ONNX upload may have nothing else."
    )
    calls: tuple[Call, ...] = Field(
        (),
        description="The chain of calls from the model's method, through this line, down into the "
        "library. A trace's last call is the line that torch wrote into the archive.",
    )

    def __str__(self) -> str:
        if self.file:
            return f"{self.file}:{self.line}"
        return self.module or (f"node {self.node}" if self.node else "")
