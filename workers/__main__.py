"""The worker process. `modelkiln worker` and `modelkiln serve` start it."""

from __future__ import annotations

import argparse
import logging
import os
import signal
import sys
import threading
from functools import partial
from pathlib import Path
from typing import Any

from app import logs, settings
from app.callbacks.tasks import send
from app.hooks import deliveries, downloads
from app.jobs.attempts import HAS_ITS_MODEL
from app.pools.offer import OPERATOR_ONLY
from app.settings import Settings, SettingsError
from app.storage.backend import Backend
from app.storage.broker import CONVERT_TASK, INSPECT_QUEUE, INSPECT_TASK, job_queue
from app.storage.outages import OUTAGES, outlast, reason
from app.storage.tables import DEFAULT_POOL, Callback, Delivery, Download, Job, Upload
from app.upkeep import sweeper
from modelkiln import Converter, DiskFull
from modelkiln.contracts.machine import Machine
from modelkiln.sandbox.launcher import WarmParentError
from modelkiln.sandbox.lifetime import die_with
from workers.consumers import Consumer
from workers.dispatch import Dispatcher
from workers.presence import Presence
from workers.tasks import Tasks

log = logging.getLogger("workers")


def main() -> int:
    parser = argparse.ArgumentParser()
    parser.add_argument("--data-dir", type=Path)
    parser.add_argument("--concurrency", type=int)
    parser.add_argument("--pool", default=DEFAULT_POOL)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--with", dest="parent", type=int, help="stop when this process ends")
    options = parser.parse_args()
    os.umask(0o077)
    logs.configure(as_json=options.json)
    stop = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        # Setting the flag takes a lock that the interrupted thread may hold.
        signal.signal(number, lambda *_: threading.Thread(target=stop.set).start())
    if options.parent:
        die_with(options.parent, signal.SIGTERM)
    try:
        loaded = settings.load(Settings, data_dir=options.data_dir, concurrency=options.concurrency)
        with Backend(loaded) as backend:
            with backend.reserve.lent():
                backend.check_for_serving()
            _knows_the_api(backend, stop)  # a wrong setting is told before the slow start
            with _converter(loaded, options.pool) as converter:
                presence = Presence(backend, options.pool, _machine(converter, loaded))
                if _wait_for_the_api(backend, stop):
                    _work(Tasks(backend, converter, presence, stop))
    except (SettingsError, WarmParentError, DiskFull, *OUTAGES) as error:
        said = reason(error) if isinstance(error, OUTAGES) else error
        log.error("The worker cannot start: %s", said)
        return 2
    return 0


def _converter(loaded: Settings, pool: str) -> Converter:
    """Workers that share a data directory share the GPU's lock, so one builds at a time."""
    return Converter(
        loaded.limits,
        loaded.data_dir / "gpu.lock",
        private=[loaded.data_dir],
        plugins=loaded.plugins,
        timing_cache=(loaded.timing_cache or loaded.data_dir / "timing") / pool,
    )


def _machine(converter: Converter, loaded: Settings) -> Machine:
    machine = converter.machine()
    for fault in machine.faults():
        log.warning("%s", fault)
    if not machine.confined:
        why = f"Models cannot be confined on this machine. {machine.not_confined_because}"
        if (whose := loaded.whose_models(machine)) == "nobody":
            raise SettingsError(f"{why} To run them anyway, set MODELKILN_ALLOW_UNCONFINED=1.")
        log.warning("%s%s", why, f" {OPERATOR_ONLY}" if whose == "operator" else "")
    return machine


def _wait_for_the_api(backend: Backend, stop: threading.Event) -> bool:
    if not _knows_the_api(backend, stop):
        log.info("No API has started on this database yet. Waiting for one.")
        while not (stop.wait(0.5) or _knows_the_api(backend, stop)):
            pass
    return not stop.is_set()


def _knows_the_api(backend: Backend, stop: threading.Event) -> bool:
    """A worker with a store of its own would fail every job that it took."""
    if (shared := outlast(backend.shares_the_store, stop)) is False:
        raise SettingsError(
            "its store is not the API's. Give both the same MODELKILN_STORAGE_URL, "
            "or on one machine the same data directory."
        )
    outlast(backend.check_secret_key, stop)
    return bool(shared)


def _work(tasks: Tasks) -> None:
    backend, stop, pool = tasks.backend, tasks.stop, tasks.presence.pool
    presence, health = tasks.presence, tasks.health
    slots = range(backend.settings.concurrency)
    place = backend.doorbell.place
    queues = [job_queue(pool), *(job_queue(pool, target) for target in presence.targets)]
    converting = [Consumer(place, queues, CONVERT_TASK, tasks.convert) for _ in slots]
    inspecting = Consumer(place, [INSPECT_QUEUE], INSPECT_TASK, tasks.inspect)
    dispatchers: list[Dispatcher[Any]] = [
        Dispatcher(backend, Callback, send, slots=16, slots_a_lane=4),
        Dispatcher(backend, Delivery, deliveries.plan, slots=4, slots_a_lane=2),
        Dispatcher(
            backend,
            Download,
            partial(downloads.download, outlast=health.outlast),
            slots=4,
            slots_a_lane=2,
            is_paused=lambda: bool(health.trouble()),
        ),
    ]

    def ask_for_work() -> None:
        sweeper.end_unserved(backend, pool)
        if any(consumer.idle for consumer in converting):
            sweeper.send_again(backend, Job, presence.servable(), HAS_ITS_MODEL)
        if inspecting.idle:
            sweeper.send_again(backend, Upload, presence.inspectable())

    def show_presence() -> None:
        presence.renew(health.trouble())

    backend.mind_the_disk()
    health.start()
    outlast(show_presence, stop)
    for consumer in (*converting, inspecting):
        consumer.start()
    for dispatcher in dispatchers:
        dispatcher.start()
    log.info("A worker of the pool '%s' is ready, for %d at a time.", pool, len(slots))
    sweeper.sweep_until(stop, backend, show_presence, ask_for_work)
    for dispatcher in dispatchers:
        dispatcher.stop()
    for consumer in (*converting, inspecting):
        consumer.drain()
    tasks.presence.leave()


if __name__ == "__main__":
    sys.exit(main())
