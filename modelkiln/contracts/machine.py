"""What a converter can do on the machine that it runs on."""

from __future__ import annotations

from pydantic import Field

from modelkiln.contracts.codes import Code
from modelkiln.contracts.places import Frozen
from modelkiln.contracts.plugins import Library, Plugin


class Fault(Frozen):
    """Something that does not work here, as the failure that a job which needs it would get."""

    code: str
    cause: str
    hints: list[str] = []

    @property
    def is_of_a_missing_extra(self) -> bool:
        return self.code in (Code.TARGET_MISSING, Code.TENSORRT_MISSING)

    def __str__(self) -> str:
        return " ".join([self.cause, *self.hints[:1]])


class Machine(Frozen):
    """What a worker's machine has, as a job's own process sees it."""

    gpu: str | None = Field(None, description="The name of its GPU.")
    compute_capability: str | None = Field(None, description="The GPU's, such as `8.7`.")
    driver: str | None = Field(None, description="NVIDIA's version, or else the CUDA that it has.")
    no_gpu_because: Fault | None = Field(None, description="Why it has no usable GPU.")
    has_broken_driver: bool = Field(False, description="CUDA fails, and not for lack of a GPU.")
    runtime: str | None = Field(None, description="`tensorrt` or `tensorrt-rtx`.")
    tensorrt: str | None = Field(None, description="The runtime's version.")
    architecture: str = Field(description="The processor's, such as `x86_64`.")
    targets: list[str] = Field(description="Those that can be built here.")
    target_faults: dict[str, Fault] = Field({}, description="Why a target did not build.")
    not_runnable_because: dict[str, str] = Field(
        {}, description="For each target that builds here, but whose result cannot be run."
    )
    libraries: list[Library] = Field(
        [], description="The libraries of plugins and custom operators that are installed here."
    )
    plugins: list[Plugin] = Field([], description="All that TensorRT has here, its own included.")
    confined: bool = Field(description="Whether it can confine the models that it runs.")
    not_confined_because: str | None = Field(None, description="Why it cannot.")

    def faults(self) -> list[str]:
        """Gives the cause and the fix for each thing that is installed here and does not work."""
        found = [str(f) for f in self.target_faults.values() if not f.is_of_a_missing_extra]
        if found or not (self.gpu or self.has_broken_driver):
            return found
        return (
            [str(self.no_gpu_because)]
            if self.no_gpu_because
            else [*self.not_runnable_because.values()]
        )
