"""How fast an engine ran, and in how much memory."""

from __future__ import annotations

from pydantic import Field

from modelkiln.contracts.places import Frozen


class Timing(Frozen):
    """The engine's speed at one set of input shapes.

    Each run is timed by the host's clock, from its launch to the end of the wait for it, with the
    inputs already on the GPU. After a warm-up of 0.2 s, the engine runs for 1 s or 1,000 times,
    whichever comes first, and at least 10 times.
    """

    label: str = Field(
        description="Which of the profile's shapes it is: `smallest`, `usual` or `largest`."
    )
    shapes: dict[str, list[int]] = Field(description="The shape of each input.")
    runs: int = Field(description="How many runs were timed.")
    p50_ms: float = Field(description="The median time of a run, in milliseconds.")
    p90_ms: float = Field(description="The 90th percentile of that time.")
    p99_ms: float = Field(description="The 99th percentile. With few runs, it is the slowest one.")
    runs_per_second: float = Field(
        description="The rate of those runs, one after another on one stream. Multiply it by the "
        "batch size for items a second."
    )
    cuda_graph: bool = Field(
        False,
        description="True if each run was one launch of a CUDA graph, whose replay gave the "
        "engine's own results bit for bit. Otherwise each run was an ordinary enqueue.",
    )
    why_no_graph: str | None = Field(
        None,
        description="Why no CUDA graph was used, such as an output whose shape depends on the "
        "data.",
    )


class ProfileMeasurements(Frozen):
    """The measurements of one optimization profile."""

    scratch_bytes: int = Field(
        description="The memory that TensorRT asks for to hold this profile's activations."
    )
    timings: list[Timing] = Field(
        description="One for each of its minimum, usual and maximum shapes that differ."
    )


class Measurements(Frozen):
    """The speed and the memory of an engine that agreed with the model."""

    gpu: str = Field(description="The name of the GPU that ran it.")
    gpu_bytes: int = Field(
        description="The most by which the GPU's free memory fell, which covers weights, "
        "activations, inputs and outputs. Other programs on that GPU disturb it."
    )
    profiles: list[ProfileMeasurements] = Field(
        description="One for each of the engine's optimization profiles, in order."
    )
