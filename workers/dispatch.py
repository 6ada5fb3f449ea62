"""Runs one table's background tasks in threads of their own, so no conversion waits on a server.

They are found by polling, not through the broker, since most of them fall due at a set time.
"""

from __future__ import annotations

import logging
import threading
import traceback
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import Generic

from app.storage import background_tasks
from app.storage.backend import Backend
from app.storage.background_tasks import Kind, Try
from app.storage.clock import now
from app.storage.leases import Lease, LeaseLost, requeue
from app.storage.outages import OUTAGES
from workers.heartbeat import heartbeat

log = logging.getLogger(__name__)

_LOOK_SECONDS = 0.25


class Dispatcher(Generic[Kind]):
    def __init__(
        self,
        backend: Backend,
        table: type[Kind],
        work: Callable[[Lease[Kind]], None],
        *,
        slots: int,
        slots_a_lane: int,
        is_paused: Callable[[], bool] = lambda: False,
    ) -> None:
        self._is_paused = is_paused
        self._backend, self._table, self._work = backend, table, work
        self._slots, self._slots_a_lane = slots, slots_a_lane
        self._held: dict[Lease[Kind], str] = {}
        self._wake, self._stop = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._dispatch, daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        """Hands back what is under way, without waiting for the other side."""
        self._stop.set()
        self._thread.join()
        for lease in self._held.copy():
            with suppress(LeaseLost, *OUTAGES), lease.fenced() as (_, row):
                requeue(row)

    def _dispatch(self) -> None:
        while not self._stop.is_set():
            self._wake.clear()
            try:
                while not self._stop.is_set() and self._start_one():
                    pass
            except LeaseLost:
                continue
            except OUTAGES:  # the sweeper says so
                self._stop.wait(1)
            except Exception:
                log.exception("Could not look for %s; trying again.", self._table.__tablename__)
                self._stop.wait(1)
            self._wake.wait(_LOOK_SECONDS)

    def _start_one(self) -> bool:
        lanes = Counter(self._held.copy().values())
        full = [lane for lane, count in lanes.items() if count >= self._slots_a_lane]
        if lanes.total() >= self._slots or self._is_paused():
            return False
        if (lease := background_tasks.claim(self._backend, self._table, full)) is None:
            return False
        self._held[lease] = lease.peek().lane
        threading.Thread(target=self._run, args=(lease,), daemon=True).start()
        return True

    def _run(self, lease: Lease[Kind]) -> None:
        try:
            with suppress(LeaseLost, *OUTAGES), heartbeat(lease):
                self._attempt(lease)
        finally:
            del self._held[lease]
            self._wake.set()

    def _attempt(self, lease: Lease[Kind]) -> None:
        start = now()
        try:
            self._work(lease)
        except LeaseLost:
            raise
        except Exception as error:
            # Without the error's text, which may quote a URL or a token.
            frames = "".join(traceback.format_tb(error.__traceback__))
            log.error("%s stopped on %s:\n%s", lease.id, type(error).__name__, frames)
            with lease.fenced() as (_, row):
                background_tasks.note(
                    row, Try.since(start, error="The service failed. See its log.")
                )
                background_tasks.put_off(row, self._backend.settings.retry_seconds)
