"""What a converter can do on the machine that it runs on."""

from __future__ import annotations

from pydantic import Field

from modelkiln.contracts.places import Frozen
from modelkiln.contracts.plugins import Library, Plugin


class Machine(Frozen):
    """As a job's own process sees it."""

    gpu: str | None = None
    compute_capability: str | None = Field(None, examples=["8.7"])
    driver: str | None = Field(None, description="NVIDIA's version, or else the CUDA that it has.")
    runtime: str | None = Field(None, examples=["tensorrt", "tensorrt-rtx"])
    tensorrt: str | None = Field(None, description="The runtime's version.")
    architecture: str
    targets: list[str] = Field(description="Those that can be built here.")
    libraries: list[Library] = Field([], description="The operator's plugins and custom operators.")
    plugins: list[Plugin] = Field([], description="All that TensorRT has here, its own included.")
    confined: bool
    not_confined_because: str | None = None
