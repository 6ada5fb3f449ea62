"""One Celery consumer in a thread, running one task at a time.

A consumer for each slot, rather than one with a pool of threads, takes a message only when it can
start on it. So no job waits inside a busy worker, and inspections never wait behind conversions.
"""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from celery.worker import WorkController

from app.storage.broker import Doorbell, celery_app
from app.storage.outages import OUTAGES, reason

log = logging.getLogger(__name__)
# It tells of each lost connection as a fatal error, which here it is not.
logging.getLogger("celery.worker.consumer").setLevel(logging.CRITICAL + 1)

_LONGEST_PAUSE = 30


class Consumer:
    def __init__(
        self, place: Path | str, queues: Sequence[str], task: str, work: Callable[[str], None]
    ) -> None:
        self._busy = threading.Lock()
        self._app = celery_app(place, *dict.fromkeys(queues))
        self._place = place

        @self._app.task(name=task, shared=False)
        def run(work_id: str) -> None:
            with self._busy:
                try:
                    work(work_id)
                except OUTAGES as error:  # the work stays queued, or its lease runs out
                    log.warning("Left %s for later: %s", work_id, reason(error))

    @property
    def idle(self) -> bool:
        return not self._busy.locked()

    def start(self) -> None:
        threading.Thread(target=self._consume, daemon=True).start()

    def drain(self) -> None:
        """Waits for the running task, and lets no other start."""
        self._busy.acquire()

    def _consume(self) -> None:
        self._app.set_current()
        doorbell, told, pause = Doorbell(self._place), False, 0.5
        while True:
            while fault := doorbell.fault():
                if not told:
                    log.warning("The broker is down, so jobs wait until it is back: %s", fault)
                told = True
                time.sleep(1)
            told, started = False, time.monotonic()
            try:
                WorkController(
                    app=self._app,
                    pool_cls="solo",
                    concurrency=1,
                    prefetch_multiplier=1,
                    use_eventloop=False,  # a process has only one, and we have several consumers
                    without_gossip=True,
                    without_heartbeat=True,
                    without_mingle=True,
                ).start()
            except (Exception, SystemExit) as error:
                log.warning("A consumer stopped, and starts again: %s", reason(error))
            # Where the broker answers and yet nothing can be consumed, the tries thin out.
            pause = min(pause * 2, _LONGEST_PAUSE) if time.monotonic() - started < 1 else 0.5
            time.sleep(pause)
