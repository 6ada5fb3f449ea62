"""What a report says of a Qualcomm DLC file."""

from __future__ import annotations

from typing import Literal

from pydantic import Field

from modelkiln.contracts.places import Frozen

Simulated = Literal["float32", "float16"]


class DlcTensor(Frozen):
    """An input or an output, as the program that loads the file sees it."""

    name: str
    dtype: str
    shape: list[int] = Field(description="In the model's own order of axes. A number has [1].")
    onnx_name: str = Field(description="Its name in model.onnx, and in the rest of the report.")


class Dlc(Frozen):
    """What model.dlc holds, and what wrote it."""

    sdk: str = Field(description="The release of Qualcomm's AI Runtime (QNN) that wrote it.")
    inputs: list[DlcTensor] = Field(description="One that the model does not read is left out.")
    outputs: list[DlcTensor]
    operators: dict[str, int] = Field(description="How many it has of each of QNN's.")
    simulated_in: Simulated = Field(description="How the x86 back end computes its graph.")
    pieces: int = Field(description="In how many consecutive parts that back end runs the graph.")
    executed: bool = Field(
        False, description="Whether the file itself ran. `validate` runs its graph, on x86."
    )
