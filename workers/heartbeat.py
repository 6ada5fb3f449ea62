"""Keeps a lease while its work runs, and says when the work should stop."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from app.storage.leases import Lease, LeaseLost, Row
from app.storage.outages import OUTAGES

log = logging.getLogger(__name__)

_LOOK_SECONDS = 0.25


@contextmanager
def heartbeat(
    lease: Lease[Row],
    stop: threading.Event | None = None,
    unwanted: Callable[[Row], bool] = lambda _: False,
) -> Iterator[threading.Event]:
    """The flag is set with `stop`, once the lease is lost, or if `unwanted` is true of the row."""
    halt, done = threading.Event(), threading.Event()

    def beat() -> None:
        renewed = time.monotonic()
        while not done.wait(_LOOK_SECONDS):
            try:
                if stop and stop.is_set():
                    halt.set()
                if unwanted(lease.peek()):
                    halt.set()
                if time.monotonic() - renewed > lease.backend.lease.total_seconds() / 4:
                    with lease.fenced():
                        renewed = time.monotonic()
            except LeaseLost:
                halt.set()
                return
            except OUTAGES:  # the sweeper says so, and leaves time to renew afterwards
                continue
            except Exception as error:
                log.warning("Could not renew the lease on %s: %s", lease.id, error)

    thread = threading.Thread(target=beat, daemon=True)
    thread.start()
    try:
        yield halt
    finally:
        done.set()
        thread.join()
