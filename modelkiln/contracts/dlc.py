"""What a report says of a Qualcomm DLC file."""

from __future__ import annotations

from typing import Literal

from pydantic import Field

from modelkiln.contracts.places import Frozen

Simulated = Literal["float32", "float16"]


class DlcTensor(Frozen):
    """An input or an output of `model.dlc`, as the program that loads the file sees it."""

    name: str = Field(description="Its name in the DLC file.")
    dtype: str = Field(description="The type of its elements in the DLC file.")
    shape: list[int] = Field(
        description="Its shape, with the axes in the model's own order. A scalar has the shape "
        "`[1]`."
    )
    onnx_name: str = Field(description="Its name in `model.onnx`, and in the rest of the report.")


class Dlc(Frozen):
    """What the Qualcomm file `model.dlc` holds, and how it was checked."""

    sdk: str = Field(description="The release of Qualcomm's AI Runtime (QNN) that wrote it.")
    inputs: list[DlcTensor] = Field(
        description="The file's inputs. One that the model never reads is left out."
    )
    outputs: list[DlcTensor] = Field(description="The file's outputs.")
    operators: dict[str, int] = Field(description="How many it has of each of QNN's operators.")
    simulated_in: Simulated = Field(
        description="The type in which Qualcomm's x86 back end computes the graph for `validate`. "
        "In `float32`, the default, the graph is repaired wherever that back end lacks a float32 "
        "kernel. It is `float16`, as an SM8550 computes, if such a kernel is lacking and float16 "
        "meets the spec's own `tolerance`. The graph then keeps QNN's own operators."
    )
    pieces: int = Field(
        description="The number of consecutive parts in which that back end runs the graph, since "
        "it cannot prepare some sequences of operators at once. The file is always whole."
    )
    executed: bool = Field(
        False,
        description="Whether the file itself was run. It never is: `validate` runs the graph that "
        "the file was written from, on the x86 back end.",
    )
