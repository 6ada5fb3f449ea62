"""A worker's row in the database, which says that it is live and what it runs on."""

from __future__ import annotations

import socket
import time
from contextlib import suppress
from importlib.metadata import version

from app.backend import Backend
from app.database import upsert
from app.outages import OUTAGES
from app.tables import Worker, new_id, now
from modelkiln.contracts.machine import Machine

ALIVE_FILE = "worker.alive"


class Presence:
    def __init__(self, backend: Backend, pool: str, machine: Machine) -> None:
        self._backend, self._due_at = backend, 0.0
        self.id, self.pool, self.targets = new_id(), pool, machine.targets
        self.machine = machine
        self._row = {
            "id": self.id,
            "pool": pool,
            "host": socket.gethostname(),
            "version": version("modelkiln"),
            "slots": backend.settings.concurrency,
            "machine": machine.model_dump(mode="json"),
            "started_at": now(),
        }

    def renew(self) -> None:
        """Call it often. It also touches a file, whose age is a container's health check."""
        if time.monotonic() >= self._due_at:
            with self._backend.database.writing() as session:
                until = now() + self._backend.lease
                upsert(session, Worker, **self._row, seen_at=now(), live_until=until)
            self._due_at = time.monotonic() + self._backend.lease.total_seconds() / 4
            (self._backend.settings.data_dir / ALIVE_FILE).touch()

    def leave(self) -> None:
        with suppress(*OUTAGES), self._backend.database.writing() as session:
            upsert(session, Worker, **self._row, seen_at=now(), live_until=now())
