"""How TensorRT is to build an engine."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

from pydantic import Field, StrictInt

from modelkiln.contracts.fields import Closed, Switch
from modelkiln.contracts.inputs import Input


class EngineOptions(Closed):
    """The builder's options. One that the installed TensorRT lacks fails the job."""

    profiles: list[list[Input]] = Field(default_factory=list, max_length=32)
    workspace_megabytes: StrictInt | None = Field(None, ge=1)
    optimization_level: StrictInt | None = Field(None, ge=0, le=5)
    tf32: Switch = False
    version_compatible: Switch = False
    hardware_compatibility: Literal["ampere_plus", "same_compute_capability"] | None = None
    dla_core: StrictInt | None = Field(None, ge=0)
    gpu_fallback: Switch = False
    refit: Switch = False
    timing_cache: Switch | None = Field(None, description="Default: wherever one can be kept.")


def check_against(
    options: EngineOptions,
    target: str,
    precision: str,
    inputs: Sequence[Input] | None,
    bundles: Sequence[str],
) -> None:
    """Raises a field error for options that the rest of the spec rules out."""
