"""The worker process. `modelkiln worker` and `modelkiln serve` start it."""

from __future__ import annotations

import argparse
import logging
import signal
import sys
import threading
import time
from pathlib import Path
from typing import Any

from app import logs, settings, sweeper
from app.backend import Backend
from app.broker import CONVERT_TASK, INSPECT_QUEUE, INSPECT_TASK, job_queue
from app.callbacks import sending
from app.hooks import downloading, planning
from app.jobs.attempts import HAS_ITS_MODEL
from app.settings import Settings, SettingsError
from app.tables import DEFAULT_POOL, Callback, Delivery, Download, Job, Upload
from modelkiln import Converter
from modelkiln.sandbox.launcher import WarmParentError
from modelkiln.sandbox.lifetime import die_with
from workers.consumers import Consumer
from workers.dispatch import Dispatcher
from workers.tasks import Tasks

log = logging.getLogger("workers")

_TIDY_SECONDS = 3600


def main() -> int:
    parser = argparse.ArgumentParser()
    parser.add_argument("--data-dir", type=Path)
    parser.add_argument("--concurrency", type=int)
    parser.add_argument("--pool", default=DEFAULT_POOL)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--with", dest="parent", type=int, help="stop when this process ends")
    options = parser.parse_args()
    logs.configure(as_json=options.json)
    stop = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        # Setting the flag takes a lock that the interrupted thread may hold.
        signal.signal(number, lambda *_: threading.Thread(target=stop.set).start())
    if options.parent:
        die_with(options.parent, signal.SIGTERM)
    try:
        loaded = settings.load(Settings, data_dir=options.data_dir, concurrency=options.concurrency)
        gpu_lock = loaded.data_dir / "gpu.lock"
        with Converter(loaded.limits, gpu_lock) as converter, Backend(loaded) as backend:
            converter.wait_until_warm()
            _work(Tasks(backend, converter, stop), options.pool)
    except (SettingsError, WarmParentError) as error:
        log.error("The worker cannot start: %s", error)
        return 2
    return 0


def _work(tasks: Tasks, pool: str) -> None:
    backend, stop = tasks.backend, tasks.stop
    slots = range(backend.settings.concurrency)
    folder = backend.broker_folder
    converting = [Consumer(folder, job_queue(pool), CONVERT_TASK, tasks.convert) for _ in slots]
    inspecting = Consumer(folder, INSPECT_QUEUE, INSPECT_TASK, tasks.inspect)
    dispatchers: list[Dispatcher[Any]] = [
        Dispatcher(backend, Callback, sending.send, slots=16, slots_a_lane=4),
        Dispatcher(backend, Delivery, planning.plan, slots=4, slots_a_lane=2),
        Dispatcher(backend, Download, downloading.download, slots=4, slots_a_lane=2),
    ]
    tidy_at = 0.0

    def tidy() -> None:
        nonlocal tidy_at
        if time.monotonic() > tidy_at:
            tidy_at = time.monotonic() + _TIDY_SECONDS
            sending.remove_old(backend)

    def ask_for_work() -> None:
        if any(consumer.idle for consumer in converting):
            sweeper.send_again(backend, Job, Job.pool == pool, HAS_ITS_MODEL)
        if inspecting.idle:
            sweeper.send_again(backend, Upload, Upload.sha256.is_not(None))

    for consumer in (*converting, inspecting):
        consumer.start()
    for dispatcher in dispatchers:
        dispatcher.start()
    log.info("A worker of the pool '%s' is ready, for %d at a time.", pool, len(slots))
    sweeper.sweep_until(stop, backend, ask_for_work, tidy)
    for dispatcher in dispatchers:
        dispatcher.stop()
    for consumer in (*converting, inspecting):
        consumer.drain()


if __name__ == "__main__":
    sys.exit(main())
