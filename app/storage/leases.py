"""A worker's hold on a job or an upload."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Generic, TypeVar

from sqlalchemy.orm import Session

from app.storage.backend import Backend
from app.storage.clock import now
from app.storage.tables import Work

Row = TypeVar("Row", bound=Work)


class LeaseLost(Exception):
    """The work was deleted, or given to another worker. Nothing more may be written for it."""


@dataclass(frozen=True)
class Lease(Generic[Row]):
    backend: Backend
    table: type[Row]
    id: str
    attempt: int

    @classmethod
    def take(cls, backend: Backend, row: Row) -> Lease[Row]:
        """`row` is queued, and locked by the caller's transaction."""
        row.status, row.lease_ends_at = "running", now() + backend.lease
        row.attempt += 1
        return cls(backend, type(row), row.id, row.attempt)

    @contextmanager
    def fenced(self) -> Iterator[tuple[Session, Row]]:
        """A transaction that only the current holder gets. It renews the lease."""
        with self.backend.database.writing() as session:
            row = self._held(session.get(self.table, self.id, with_for_update=True))
            row.lease_ends_at = now() + self.backend.lease
            yield session, row

    def peek(self) -> Row:
        with self.backend.database.reading() as session:
            return self._held(session.get(self.table, self.id))

    def _held(self, row: Row | None) -> Row:
        if row is None or row.status != "running" or row.attempt != self.attempt:
            raise LeaseLost(self.id)
        return row


def requeue(row: Work) -> None:
    row.status, row.lease_ends_at, row.sent_at = "queued", None, None
