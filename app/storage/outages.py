"""The errors that mean "a server is down or full", which pass without our doing."""

from __future__ import annotations

import logging
import re
import threading
import time
from collections.abc import Callable
from typing import TypeVar

from sqlalchemy import exc

log = logging.getLogger(__name__)

T = TypeVar("T")

_PAUSE_SECONDS = 1


class StoreUnavailable(OSError):
    """The store did not answer, or refused. `strerror` says why, and holds no secret."""

    def __init__(self, reason: str) -> None:
        super().__init__(0, reason)

    def __str__(self) -> str:
        return str(self.strerror)


class StoreRefuses(StoreUnavailable):
    """The store answered, and does not accept this process's key or user."""


# PostgreSQL reports a read-only standby, and a transaction that it has ended, as internal errors.
OF_THE_DATABASE = (exc.OperationalError, exc.InterfaceError, exc.InternalError, exc.TimeoutError)
OUTAGES = (*OF_THE_DATABASE, StoreUnavailable)


def reason(error: BaseException) -> str:
    """One line, without the statement or the address of a page about it."""
    text = str(getattr(error, "orig", None) or error).strip() or type(error).__name__
    return re.sub(r"\s+", " ", text.splitlines()[0])


def outlast(
    step: Callable[[], T],
    give_up: threading.Event,
    is_futile: Callable[[Exception, float], bool] = lambda error, seconds: False,
) -> T:
    """Repeats `step` through an outage. Once `give_up` is set, the next error is raised.

    So is one of which `is_futile` is true, given the seconds since the first.
    """
    since: float | None = None
    while True:
        try:
            return step()
        except OUTAGES as error:
            if since is None:
                log.warning("Waiting for a server to come back: %s", reason(error))
                since = time.monotonic()
            if is_futile(error, time.monotonic() - since) or give_up.wait(_PAUSE_SECONDS):
                raise
