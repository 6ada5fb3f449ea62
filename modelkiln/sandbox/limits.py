"""How much time and memory one model may take."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

import psutil

_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
DEFAULT_SECONDS = 3600
DEFAULT_DIAGNOSIS_SECONDS = 10


def default_memory() -> int:
    """Four fifths of what the machine, or the container, has."""
    limits = [psutil.virtual_memory().total]
    for file in map(Path, _CGROUP_LIMITS):
        if file.exists() and (text := file.read_text().strip()).isdigit():
            limits.append(int(text))
    return min(limits) * 4 // 5


@dataclass(frozen=True)
class Limits:
    seconds: float = DEFAULT_SECONDS
    memory: int = field(default_factory=default_memory)
    """Resident bytes. Address space is no measure: the imports alone map 4 GB, and CUDA more."""
    diagnosis_seconds: float = DEFAULT_DIAGNOSIS_SECONDS
    """For each search after a failure: for its blockers, and for its reproducer. 0 is none."""
