"""A limit on how often something may happen, in the memory of one process."""

from __future__ import annotations

import math
import threading
import time

from app.web.problems import ApiError

_MOST_NAMES = 100_000


class Rate:
    """Each name may have `most` at once, and regains them evenly over `seconds`."""

    def __init__(self, most: int, seconds: float, refusal: str) -> None:
        self._step, self._seconds, self._refusal = seconds / most, seconds, refusal
        self._rested_at: dict[str, float] = {}
        self._lock = threading.Lock()

    def check(self, name: str) -> None:
        """Raises a 429 if one more would pass the limit."""
        owed = self._rested_at.get(name, 0) - time.monotonic()
        if (wait := owed + self._step - self._seconds) > 0:
            raise ApiError(429, self._refusal, headers={"Retry-After": str(math.ceil(wait))})

    def take(self, name: str) -> None:
        with self._lock:
            self.check(name)
            rested_at = max(self._rested_at.pop(name, 0), time.monotonic())
            self._rested_at[name] = rested_at + self._step
            if len(self._rested_at) > _MOST_NAMES:
                del self._rested_at[next(iter(self._rested_at))]  # the longest unused
