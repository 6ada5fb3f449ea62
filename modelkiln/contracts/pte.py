"""What a report says of an ExecuTorch program."""

from __future__ import annotations

from pydantic import Field

from modelkiln.contracts.places import Frozen, Location


class NotDelegated(Frozen):
    """An operator that runs on ExecuTorch's own kernels, and not on XNNPACK."""

    op: str = Field(description="The name of the operator.")
    count: int = Field(description="How many times the program uses it.")
    locations: list[Location] = Field(
        [], description="The first few places in your model that it comes from."
    )


class Pte(Frozen):
    """What the ExecuTorch program `model.pte` holds, and what loads it."""

    runtime_version: str = Field(
        description="The release of ExecuTorch that wrote the file. Load it with the same one."
    )
    backend: str = Field(
        "xnnpack",
        description="The backend that the app must link, which runs the delegated operators.",
    )
    operators: int = Field(
        description="How many of its operators work on tensors, delegated or not."
    )
    delegated: int = Field(description="How many of those XNNPACK runs.")
    partitions: int = Field(
        description="How many separate pieces of the graph XNNPACK is called for."
    )
    not_delegated: list[NotDelegated] = Field(
        description="The other operators, the most frequent first."
    )
    kernels: list[str] = Field(
        description="The kernels that a selective build of the runtime must include."
    )
    planned_bytes: int = Field(
        description="The memory that the runtime sets aside for tensors at the maximum shapes, "
        "not counting XNNPACK's own."
    )
