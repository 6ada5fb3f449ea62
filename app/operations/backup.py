"""Copies one moment of a running service into a folder."""

from __future__ import annotations

import time
from collections.abc import Iterable
from importlib.metadata import version
from pathlib import Path

from sqlalchemy import delete, func, select, update
from sqlalchemy.orm import Session

from app.operations import rows, stored_secrets
from app.operations.backup_folder import (
    BackupError,
    BackupFolder,
    Manifest,
    Outcome,
    refuse_losses,
    transfer,
)
from app.storage import ownership
from app.storage.backend import Backend
from app.storage.blobs import HELD_FOR, Staged
from app.storage.clock import now
from app.storage.stores import key_of
from app.storage.tables import Blob, BlobHold, FormPost, Job, SignIn, new_id
from modelkiln.sandbox.disk import naming_the_disk

_SNAPSHOT_TRIES = 10
_RENEW_SECONDS = 600


def back_up(backend: Backend, path: Path, *, skip_lost: bool = False) -> Outcome:
    if backend.shares_the_store() is False:
        raise BackupError("this store is not the API's. Set the API's MODELKILN_STORAGE_URL.")
    folder, holds = BackupFolder(path), _Holds(backend)
    with naming_the_disk(path), folder.writing() as unfinished:
        service = _same_service(backend, folder)
        try:
            taken_at, file = now(), unfinished / "modelkiln.db"
            jobs, blobs, needs_key = _snapshot(backend, holds, file)
            copied, lost = transfer(
                blobs,
                backend.blobs.store,
                folder.files,
                through=unfinished,
                is_there=folder.has_intact,
                now_and_then=holds.renew,
            )
        finally:
            backend.blobs.release(holds.holder)
        if not skip_lost:
            refuse_losses(lost, "the store")
        database = Staged.from_file(file)
        folder.files.put(key_of(database.sha256), file)
        manifest = Manifest(
            version=version("modelkiln"),
            taken_at=taken_at,
            service=service,
            database=database.sha256,
            database_bytes=database.size,
        )
        folder.commit(manifest, blobs)
    return Outcome(taken_at, jobs, blobs, copied, lost, needs_key)


def _same_service(backend: Backend, folder: BackupFolder) -> str | None:
    """Or else the nightly run after a database was wiped would replace the backup with nothing."""
    with backend.database.reading() as session:
        mark = ownership.mark_in(session)
    if (last := folder.manifest()) and last.service not in (None, mark):
        raise BackupError(
            f"{folder.path} holds the backup of another service, or of this one before its "
            "database was replaced. Name another folder."
        )
    return mark


def _snapshot(backend: Backend, holds: _Holds, file: Path) -> tuple[int, dict[str, int], bool]:
    """A blob can go between the snapshot and its hold. Each try leaves fewer to be held."""
    with backend.database.reading() as session:
        if stored_secrets.exist(session):
            backend.secret_key()  # so that its lack is told in a line
    with rows.migrated_file(file, backend.secret_key) as copy:
        for _ in range(_SNAPSHOT_TRIES):
            with backend.database.reading() as live:
                backend.database.allow_pause(live, rows.NO_LIMIT)
                if holds.take(blobs := rows.used_blobs(live)):
                    with copy.writing() as session:
                        _copy(live, session)
                        jobs = session.scalar(select(func.count(Job.id))) or 0
                        return jobs, blobs, stored_secrets.exist(session)
    raise BackupError("files were deleted faster than they could be held. Try again.")


def _copy(live: Session, copy: Session) -> None:
    for table in reversed(rows.tables_but()):  # what the migrations put there
        copy.execute(delete(table))
    rows.copy(rows.tables_but(BlobHold, SignIn, FormPost), live, copy)
    copy.execute(delete(Blob).where(~rows.is_in_use()))


class _Holds:
    """Keeps the service from removing the snapshot's files before they are copied."""

    def __init__(self, backend: Backend) -> None:
        self._database, self.holder = backend.database, f"backup-{new_id()}"
        self._held: set[str] = set()
        self._renewed = time.monotonic()

    def take(self, blobs: Iterable[str]) -> bool:
        """False if one of them has gone."""
        wanted, until = sorted(set(blobs) - self._held), now() + HELD_FOR
        for batch in rows.batches(wanted):
            there = select(Blob.sha256).where(Blob.sha256.in_(batch)).order_by(Blob.sha256)
            with self._database.writing(urgent=True) as session:
                found = session.scalars(there.with_for_update(read=True)).all()
                session.add_all(BlobHold(holder=self.holder, sha256=s, until=until) for s in found)
            self._held.update(found)
        return self._held.issuperset(wanted)

    def renew(self) -> None:
        if time.monotonic() - self._renewed > _RENEW_SECONDS:
            ours = update(BlobHold).filter_by(holder=self.holder)
            with self._database.writing(urgent=True) as session:
                session.execute(ours.values(until=now() + HELD_FOR))
            self._renewed = time.monotonic()
