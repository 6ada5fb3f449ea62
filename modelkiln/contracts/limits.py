"""How much one model may take."""

from __future__ import annotations

from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from modelkiln.contracts.codes import Code
from modelkiln.contracts.inputs import MAX_ELEMENTS
from modelkiln.contracts.refusal import Refusal

_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def default_memory() -> int:
    """Four fifths of what the machine, or the container, has."""
    limits = [psutil.virtual_memory().total]
    for file in map(Path, _CGROUP_LIMITS):
        if file.exists() and (text := file.read_text().strip()).isdigit():
            limits.append(int(text))
    return min(limits) * 4 // 5


@dataclass(frozen=True)
class Limits:
    seconds: float = 3600
    memory: int = field(default_factory=default_memory)
    """Resident bytes. Address space is no measure: the imports alone map 4 GB, and CUDA more."""
    diagnosis_seconds: float = 10
    """For each search after a failure: for its blockers, and for its reproducer. 0 is none."""
    processes: int = 4096
    """Processes and threads together. Each library starts a thread for every core."""
    file_bytes: int = 64 * 1024**3
    unpacked_bytes: int = 32 * 1024**3
    members: int = 50_000
    """Files in an archive, parts of a model's file, and samples."""
    input_elements: int = MAX_ELEMENTS
    log_characters: int = 4 * 1024**2
    """For each stage."""
    dump_characters: int = 8 * 1024**2

    @property
    def diagnosis_gpu_seconds(self) -> float:
        """What diagnosis may spend besides, on waiting for the GPU and on starting builders."""
        return 30 * self.diagnosis_seconds


IN_FORCE: ContextVar[Limits] = ContextVar("limits")
"""A child sets it from its request."""


def in_force() -> Limits:
    return IN_FORCE.get(None) or Limits()


def too_large(cause: str, setting: str, *hints: str) -> Refusal:
    return Refusal(Code.TOO_LARGE, cause, *hints, f"The limit is the setting MODELKILN_{setting}.")


def file_too_large(most_bytes: int) -> Refusal:
    return too_large(f"The job wrote a file past the limit of {most_bytes:,} bytes.", "MAX_FILE")
