"""What a report says of an ExecuTorch program."""

from __future__ import annotations

from pydantic import Field

from modelkiln.contracts.places import Frozen, Location


class NotDelegated(Frozen):
    """An operator that runs on ExecuTorch's own kernels, and not on XNNPACK."""

    op: str
    count: int
    locations: list[Location] = Field([], description="The first few places that it comes from.")


class Pte(Frozen):
    """The file for ExecuTorch."""

    runtime_version: str = Field(description="The release of ExecuTorch that loads the file.")
    backend: str = "xnnpack"
    operators: int = Field(description="Those that work on tensors, delegated or not.")
    delegated: int = Field(description="How many of them XNNPACK runs.")
    partitions: int = Field(description="The separate pieces that XNNPACK is called for.")
    not_delegated: list[NotDelegated] = Field(description="The most frequent first.")
    kernels: list[str] = Field(description="What a selective build of the runtime must have.")
    planned_bytes: int = Field(description="The memory set aside for tensors, outside XNNPACK.")
