"""Uploads and artifacts, as files named by their SHA-256.

A blob's row is its lock: the file is put in place, and removed, only inside a transaction that
writes that row. So a blob is never removed from under a job that is about to use it.
"""

from __future__ import annotations

import hashlib
import os
import tempfile
from dataclasses import dataclass
from pathlib import Path

from sqlalchemy import delete, exists
from sqlalchemy.orm import Session

from app.tables import ArtifactFile, Blob, Job, Upload


@dataclass(frozen=True)
class Staged:
    """A whole file, safely on the store's disk but not yet in it."""

    path: Path
    sha256: str
    size: int

    @classmethod
    def from_file(cls, path: Path) -> Staged:
        with path.open("rb") as file:
            os.fsync(file.fileno())
            return cls(path, hashlib.file_digest(file, "sha256").hexdigest(), file.tell())


class Staging:
    """Takes a file piece by piece."""

    def __init__(self, folder: Path) -> None:
        descriptor, name = tempfile.mkstemp(dir=folder)
        self._file, self._path = os.fdopen(descriptor, "wb"), Path(name)
        self._hash = hashlib.sha256()
        self.size = 0

    def write(self, data: bytes) -> None:
        self._file.write(data)
        self._hash.update(data)
        self.size += len(data)

    def finish(self) -> Staged:
        self._file.flush()
        os.fsync(self._file.fileno())
        self._file.close()
        return Staged(self._path, self._hash.hexdigest(), self.size)

    def discard(self) -> None:
        """Removes the file unless the store has taken it."""
        self._path.unlink(missing_ok=True)
        self._file.close()


class BlobStore:
    def __init__(self, root: Path) -> None:
        root.mkdir(exist_ok=True)
        self._root = root

    def path(self, sha256: str) -> Path:
        return self._root / sha256[:2] / sha256

    def keep(self, session: Session, staged: Staged) -> str:
        """Call it in the transaction that adds the row which refers to the blob."""
        if session.get(Blob, staged.sha256, with_for_update=True) is None:
            session.add(Blob(sha256=staged.sha256, size=staged.size))
            session.flush()
        path = self.path(staged.sha256)
        path.parent.mkdir(exist_ok=True)
        staged.path.replace(path)
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
        return staged.sha256

    def remove_unused(self, session: Session, candidates: set[str]) -> None:
        """Call it in a transaction of its own, after the one that dropped the references."""
        users = (Upload.sha256, Job.samples, ArtifactFile.sha256)
        unused = [~exists().where(column == Blob.sha256) for column in users]
        removal = delete(Blob).where(Blob.sha256.in_(candidates), *unused)
        for sha256 in session.scalars(removal.returning(Blob.sha256)).all():
            self.path(sha256).unlink(missing_ok=True)
