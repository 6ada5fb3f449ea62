"""A worker's row in the database, which says that it is live and what it runs on."""

from __future__ import annotations

import socket
import time
from contextlib import suppress
from datetime import datetime
from importlib.metadata import version

from sqlalchemy import ColumnElement

from app.storage.backend import Backend
from app.storage.clock import now
from app.storage.database import upsert
from app.storage.outages import OUTAGES
from app.storage.tables import Job, Upload, Worker, new_id
from modelkiln.contracts.machine import Machine

ALIVE_FILE = "worker.alive"


class Presence:
    def __init__(self, backend: Backend, pool: str, machine: Machine) -> None:
        self._backend, self._due_at = backend, 0.0
        self._told: str | None = None
        self._operator_only = backend.settings.whose_models(machine) != "anyone"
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
            "operator_only": self._operator_only,
        }

    def servable(self) -> ColumnElement[bool]:
        fitting = (Job.pool == self.pool) & Job.target.in_(self.targets)
        return fitting & Job.by_operator if self._operator_only else fitting

    def inspectable(self) -> ColumnElement[bool]:
        has_its_file = Upload.sha256.is_not(None)
        return has_its_file & Upload.by_operator if self._operator_only else has_its_file

    def renew(self, trouble: str | None = None) -> None:
        """Call it often. With no trouble it touches a file, whose age is a container's health."""
        if time.monotonic() >= self._due_at or trouble != self._told:
            self._write(now() if trouble else now() + self._backend.lease, trouble)
            self._due_at = time.monotonic() + self._backend.lease.total_seconds() / 4
            self._told = trouble
            if not trouble:
                (self._backend.settings.data_dir / ALIVE_FILE).touch(0o600)

    def leave(self) -> None:
        with suppress(*OUTAGES):
            self._write(now(), None)

    def _write(self, until: datetime, trouble: str | None) -> None:
        with self._backend.database.writing() as session:
            upsert(session, Worker, **self._row, seen_at=now(), live_until=until, trouble=trouble)
