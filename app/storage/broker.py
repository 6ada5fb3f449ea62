"""Wakes workers through Celery. A message has only an id; the database says if there is work."""

from __future__ import annotations

import logging
import os
import socket
import time
import uuid
from pathlib import Path
from typing import Any

from celery import Celery
from kombu import Queue
from kombu.transport import filesystem
from kombu.utils.json import dumps

from app.storage.outages import reason
from app.storage.tables import Job, Work
from modelkiln.contracts.targets import TARGET_FACTS

log = logging.getLogger(__name__)

CONVERT_TASK = "modelkiln.convert"
INSPECT_TASK = "modelkiln.inspect"
INSPECT_QUEUE = "inspect"
_REDIS_SECONDS = 2


def job_queue(pool: str, target: str = "") -> str:
    """The queue's name. A target that needs an extra has its own, which only its workers hear."""
    facts = TARGET_FACTS.get(target)
    return f"jobs-{target}.{pool}" if facts and facts.extra else f"jobs.{pool}"


class _WholeMessages(filesystem.Channel):
    def _put(self, queue: str, message: Any, **_: Any) -> None:  # type: ignore[override]
        """Kombu writes in place, so a consumer can take a message that is still empty."""
        file = Path(self.data_folder_out, f"{time.time_ns()}_{uuid.uuid4().hex}.{queue}.msg")
        partial = file.with_suffix(".part")
        partial.write_text(dumps(message))
        partial.rename(file)


class Transport(filesystem.Transport):
    Channel = _WholeMessages


def celery_app(place: Path | str, queue: str = INSPECT_QUEUE, *more: str) -> Celery:
    """`place` is a folder, or the URL of a Redis."""
    app = Celery("modelkiln", set_as_current=False, fixups=[])
    app.conf.update(
        task_queues=[*map(_queue, (queue, *more))],
        task_default_queue=queue,
        task_ignore_result=True,
        worker_enable_remote_control=False,
        # Our own loops try again, and sooner than Celery's would.
        broker_connection_retry=False,
        broker_connection_retry_on_startup=False,
        **(_in_folder(place) if isinstance(place, Path) else _on_redis(place)),
    )
    return app


def _in_folder(folder: Path) -> dict[str, Any]:
    folder.mkdir(exist_ok=True)
    folders = dict.fromkeys(("data_folder_in", "data_folder_out", "control_folder"), str(folder))
    return _at("filesystem://localhost") | {
        "broker_transport": f"{__name__}:Transport",
        "broker_transport_options": folders | {"polling_interval": 0.025},
    }


def _on_redis(url: str) -> dict[str, Any]:
    options = {
        "global_keyprefix": "modelkiln:",
        "max_retries": 0,
        "socket_connect_timeout": _REDIS_SECONDS,
        "socket_timeout": _REDIS_SECONDS,
        "socket_keepalive": True,
        "socket_keepalive_options": {socket.TCP_KEEPIDLE: 5, socket.TCP_KEEPINTVL: 2},
    }
    url = url.replace(";", "%3B")  # Kombu would take it for the end of one URL
    # Kombu's default is to take any certificate.
    checked = url.startswith("rediss:") and "ssl_cert_reqs" not in url
    url += f"{'&' if '?' in url else '?'}ssl_cert_reqs=required" if checked else ""
    return _at(url) | {"broker_transport_options": options}


def _at(url: str) -> dict[str, Any]:
    """Not `broker_url`, which a CELERY_BROKER_URL meant for another program would replace."""
    return {"broker_read_url": url, "broker_write_url": url}


def _queue(name: str) -> Queue:
    return Queue(name, routing_key=name, no_declare=True)


class Doorbell:
    def __init__(self, place: Path | str) -> None:
        self.place = place
        self._app: Any = celery_app(place)  # the stubs do not take a Queue
        self._silent_until = 0.0  # not 0 while the last message was not sent

    def ring(self, work: Work) -> None:
        """Tells the workers of committed work. If that fails, the sweeper sends it again."""
        if time.monotonic() < self._silent_until:
            return  # so that a broker which hangs does not slow every request
        task, queue = INSPECT_TASK, INSPECT_QUEUE
        if isinstance(work, Job):
            task, queue = CONVERT_TASK, job_queue(work.pool, work.target)
        try:
            self._app.send_task(task, [work.id], queue=_queue(queue), retry=False)
            self._silent_until = 0.0
        except Exception as error:
            if not self._silent_until:
                log.warning("The broker takes no messages, so work waits: %s", reason(error))
            self._silent_until = time.monotonic() + _REDIS_SECONDS

    def fault(self) -> str | None:
        """Why a message could not be sent now."""
        if isinstance(self.place, Path):
            return None if os.access(self.place, os.W_OK) else "Its folder cannot be written."
        try:
            with self._app.connection_for_write() as connection:
                client = connection.ensure_connection(max_retries=0).default_channel.client
                client.set("probe", "", px=1000)  # a full or read-only Redis still answers a ping
        except Exception as error:
            return reason(error)
        return None
