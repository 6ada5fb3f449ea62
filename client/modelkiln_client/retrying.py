"""When to try again, and when to stop."""

from __future__ import annotations

import logging
import math
import random
import time

from modelkiln_client import text
from modelkiln_client.errors import Unavailable, WaitTimedOut

log = logging.getLogger("modelkiln_client")

_FIRST_SECONDS = 0.25
_LONGEST_SECONDS = 30
_LONGEST_ASKED_SECONDS = 300
# The module's own generator belongs to the training run.
_JITTER = random.SystemRandom()


class Setback(Exception):
    """A failure that another try may not have."""

    def __init__(self, cause: str, retry_after: float = 0) -> None:
        super().__init__(text.line(cause))
        self.retry_after = retry_after


class Deadline:
    def __init__(self, job_id: str = "", seconds: float | None = None) -> None:
        self._job_id, self._seconds = job_id, math.inf if seconds is None else seconds
        self._end = time.monotonic() + self._seconds

    @property
    def left(self) -> float:
        return max(self._end - time.monotonic(), 0)

    def check(self) -> None:
        if not self.left:
            raise WaitTimedOut(self._job_id, self._seconds)


class Backoff:
    """Counts the setbacks in a row, so a long transfer may have any number while it advances."""

    def __init__(self, retries: int, deadline: Deadline | None = None) -> None:
        self._retries, self._deadline = retries, deadline or Deadline()
        self._count = 0

    def reset(self) -> None:
        self._count = 0

    def pause(self, setback: Setback) -> None:
        self._deadline.check()
        if self._count >= self._retries:
            tries = f" Gave up after {self._count + 1} tries." if self._count else ""
            raise Unavailable(f"{setback}{tries}") from None
        seconds = min(_FIRST_SECONDS * 2 ** min(self._count, 16), _LONGEST_SECONDS)
        seconds *= _JITTER.uniform(0.75, 1.25)
        seconds = max(seconds, min(setback.retry_after, _LONGEST_ASKED_SECONDS))
        self._count += 1
        log.warning("%s Trying again in %.1f s.", setback, seconds)
        time.sleep(min(seconds, self._deadline.left))
        self._deadline.check()
