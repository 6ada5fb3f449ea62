"""The doorbell. A message carries only an id; the database says whether there is work."""

from __future__ import annotations

import logging
import time
import uuid
from pathlib import Path
from typing import Any

from celery import Celery
from kombu import Queue
from kombu.transport import filesystem
from kombu.utils.json import dumps

from app.tables import Job, Work

log = logging.getLogger(__name__)

CONVERT_TASK = "modelkiln.convert"
INSPECT_TASK = "modelkiln.inspect"
INSPECT_QUEUE = "inspect"


def job_queue(pool: str) -> str:
    return f"jobs.{pool}"


class _WholeMessages(filesystem.Channel):
    def _put(self, queue: str, message: Any, **_: Any) -> None:  # type: ignore[override]
        """Kombu writes in place, so a consumer can take a message that is still empty."""
        file = Path(self.data_folder_out, f"{time.time_ns()}_{uuid.uuid4().hex}.{queue}.msg")
        partial = file.with_suffix(".part")
        partial.write_text(dumps(message))
        partial.rename(file)


class Transport(filesystem.Transport):
    Channel = _WholeMessages


def celery_app(folder: Path, queue: str = INSPECT_QUEUE) -> Celery:
    folder.mkdir(exist_ok=True)
    app = Celery("modelkiln", broker="filesystem://localhost", set_as_current=False, fixups=[])
    app.conf.update(
        broker_transport=f"{__name__}:Transport",
        broker_transport_options={
            "data_folder_in": str(folder),
            "data_folder_out": str(folder),
            "control_folder": str(folder),
            "polling_interval": 0.025,
        },
        task_queues=[_queue(queue)],
        task_default_queue=queue,
        task_ignore_result=True,
        worker_enable_remote_control=False,
    )
    return app


def _queue(name: str) -> Queue:
    return Queue(name, routing_key=name, no_declare=True)


class Doorbell:
    def __init__(self, folder: Path) -> None:
        self._app: Any = celery_app(folder)  # the stubs do not take a Queue

    def ring(self, work: Work) -> None:
        """Call it after the commit. A message that is not sent is the sweeper's to send."""
        task, queue = INSPECT_TASK, INSPECT_QUEUE
        if isinstance(work, Job):
            task, queue = CONVERT_TASK, job_queue(work.pool)
        try:
            self._app.send_task(task, [work.id], queue=_queue(queue), retry=False)
        except Exception as error:
            log.warning("Could not send %s to the queue; it will be sent again: %s", work.id, error)
