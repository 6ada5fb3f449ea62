"""How fast an engine ran, and in how much memory."""

from __future__ import annotations

from pydantic import Field

from modelkiln.contracts.places import Frozen


class Timing(Frozen):
    """Runs one after another, each waited for, on inputs that are on the GPU already."""

    label: str = Field(description="Which of the profile's shapes: smallest, usual or largest.")
    shapes: dict[str, list[int]]
    runs: int
    p50_ms: float
    p90_ms: float
    p99_ms: float
    runs_per_second: float
    cuda_graph: bool = Field(
        False, description="Whether each run was one launch of a CUDA graph, or else an enqueue."
    )
    why_no_graph: str | None = Field(None, description="Why the run could not be captured.")


class ProfileMeasurements(Frozen):
    """One optimization profile."""

    scratch_bytes: int = Field(description="What TensorRT asks for to hold its activations.")
    timings: list[Timing]


class Measurements(Frozen):
    """From a run of the engine that agreed with the model."""

    gpu: str
    gpu_bytes: int = Field(
        description="The most by which the GPU's free memory fell: weights, activations, inputs "
        "and outputs. Other programs on that GPU disturb it."
    )
    profiles: list[ProfileMeasurements]
