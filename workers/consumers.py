"""One Celery consumer in a thread, running one task at a time.

A consumer for each slot, rather than one with a pool of threads, takes a message only when it can
start on it. So no job waits inside a busy worker, and inspections never wait behind conversions.
"""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable
from pathlib import Path

from celery.worker import WorkController

from app.broker import celery_app

log = logging.getLogger(__name__)


class Consumer:
    def __init__(self, folder: Path, queue: str, task: str, work: Callable[[str], None]) -> None:
        self._busy = threading.Lock()
        self._app = celery_app(folder, queue)

        @self._app.task(name=task, shared=False)
        def run(work_id: str) -> None:
            with self._busy:
                work(work_id)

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
        while True:
            try:
                WorkController(
                    app=self._app,
                    pool_cls="solo",
                    concurrency=1,
                    prefetch_multiplier=1,
                    without_gossip=True,
                    without_heartbeat=True,
                    without_mingle=True,
                ).start()
            except Exception:
                log.exception("A consumer failed; starting it again.")
            time.sleep(1)
