"""Work that this worker's disk or store failed. It is passed over, so that the rest goes on."""

from __future__ import annotations

import threading
import time
from dataclasses import dataclass

from app.storage.backend import Backend
from app.storage.reserve import LEAST_FREE
from modelkiln.sandbox.disk import free_bytes

_LONGEST_PAUSE = 3600
_MORE_SPACE = 1.1


@dataclass(frozen=True)
class _Failure:
    free: int
    pause: float
    due_at: float


class SetAside:
    """It is tried again once there is more space, and after growing pauses, as under a quota."""

    def __init__(self, backend: Backend) -> None:
        self._backend, self._lock = backend, threading.Lock()
        self._failures: dict[str, _Failure] = {}

    def add(self, work_id: str) -> None:
        """Call it once the work's files are removed."""
        with self._lock:
            last = self._failures.get(work_id)
            pause = 2 * last.pause if last else self._backend.lease.total_seconds()
            pause = min(pause, _LONGEST_PAUSE)
            self._failures[work_id] = _Failure(self._free(), pause, time.monotonic() + pause)

    def passed_over(self) -> list[str]:
        free, at = self._free(), time.monotonic()
        with self._lock:
            self._failures = {
                work_id: failure
                for work_id, failure in self._failures.items()
                if at < failure.due_at + _LONGEST_PAUSE
            }
            return [
                work_id
                for work_id, failure in self._failures.items()
                if at < failure.due_at and free < failure.free * _MORE_SPACE + LEAST_FREE
            ]

    def _free(self) -> int:
        return free_bytes(self._backend.scratch.path)
