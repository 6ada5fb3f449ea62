"""A job's share of the cores, which changes as other jobs of its converter come and go."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass
class Share:
    cores: int = 0
    """What one job alone may use. With 0, the libraries decide."""
    jobs: int = 0
    """As the caller last said. 0 outside a job's process."""

    @property
    def threads(self) -> int:
        return self.cores and max(1, self.cores // self.jobs)


SHARE = Share()
