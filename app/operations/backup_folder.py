"""A backup on disk: files named by their SHA-256, and a manifest that says which is the database.

Replacing the manifest is the one step that makes a backup count. Files are added before it and
removed after it, so wherever a run is cut short, the manifest describes a whole backup.
"""

from __future__ import annotations

import fcntl
from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import IO, Literal

from pydantic import BaseModel, Field, ValidationError

from app.operations.rows import batches
from app.storage.blobs import Staged, Staging
from app.storage.stores import Missing, Store, key_of
from app.storage.stores.folder import FolderStore
from modelkiln.sandbox.folders import work_folder

_MANIFEST, _LOCK = "backup.json", "modelkiln-backup.lock"
_FILES_AT_ONCE = 4


class BackupError(Exception):
    """A backup or a restore was not made. The message says why, and what to do."""


class Manifest(BaseModel):
    format: Literal[1] = 1
    version: str
    taken_at: datetime
    service: str | None = Field(description="The mark that its API left in the store.")
    database: str = Field(pattern="^[0-9a-f]{64}$")
    database_bytes: int


@dataclass(frozen=True)
class Outcome:
    taken_at: datetime
    jobs: int
    files: Mapping[str, int]
    """Their sizes, by their hashes."""
    copied: int
    """How many of them were not there yet."""
    lost: list[str]
    needs_key: bool = False


class BackupFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.files = FolderStore(path / "blobs")

    @contextmanager
    def writing(self) -> Iterator[Path]:
        """Gives a folder for unfinished files."""
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        names = {entry.name for entry in self.path.iterdir()} - {"lost+found"}
        if names and _LOCK not in names and self.manifest() is None:
            raise BackupError(f"{self.path} holds other files. Name an empty folder.")
        (self.path / _LOCK).touch(0o600)
        with (self.path / _LOCK).open("a") as lock:
            self._take(lock, fcntl.LOCK_EX)
            self.files.create()
            with work_folder(self.path) as unfinished:
                yield unfinished

    @contextmanager
    def reading(self) -> Iterator[Manifest]:
        """It writes nothing, so the folder may be read-only."""
        if self.manifest() is None:
            raise BackupError(f"{self.path} holds no finished backup: it has no {_MANIFEST}.")
        lock = self.path / _LOCK
        with (lock if lock.exists() else self.path / _MANIFEST).open() as file:
            self._take(file, fcntl.LOCK_SH)
            manifest = self.manifest()
            assert manifest is not None
            yield manifest

    def manifest(self) -> Manifest | None:
        file = self.path / _MANIFEST
        try:
            return Manifest.model_validate_json(file.read_bytes())
        except FileNotFoundError:
            return None
        except ValidationError:
            raise BackupError(f"{file} is damaged, or of a newer modelkiln.") from None

    def has_intact(self, sha256: str) -> bool:
        file = self.files.local(key_of(sha256))
        return bool(file and file.is_file() and Staged.from_file(file).sha256 == sha256)

    def commit(self, manifest: Manifest, blobs: Collection[str]) -> None:
        text = manifest.model_dump_json(indent=2) + "\n"
        FolderStore(self.path).write(_MANIFEST, text.encode())
        for file in self.path.glob(f"blobs/??/{'[0-9a-f]' * 64}"):
            if file.name not in blobs and file.name != manifest.database:
                file.unlink()

    def _take(self, lock: IO[str], how: int) -> None:
        try:
            fcntl.flock(lock, how | fcntl.LOCK_NB)
        except BlockingIOError:
            raise BackupError(f"another backup or restore is using {self.path}.") from None


@contextmanager
def checked_copy(source: Store, sha256: str, size: int, folder: Path) -> Iterator[Staged]:
    """Never a link, which would share any damage. Raises Missing if the bytes are others."""
    staging = Staging(folder)
    try:
        for chunk in source.read(key_of(sha256), 0, size):
            staging.write(chunk)
        if (staged := staging.finish()).sha256 != sha256:
            raise Missing(sha256)
        yield staged
    finally:
        staging.discard()


def transfer(
    blobs: Mapping[str, int],
    source: Store,
    target: Store,
    *,
    through: Path,
    is_there: Callable[[str], bool],
    now_and_then: Callable[[], None] = lambda: None,
) -> tuple[int, list[str]]:
    """Gives how many it copied, and those that the source lacks or has damaged."""

    def bring(sha256: str) -> str:
        if is_there(sha256):
            return "there"
        try:
            with checked_copy(source, sha256, blobs[sha256], through) as staged:
                target.put(key_of(sha256), staged.path)
        except Missing:
            return "lost"
        return "copied"

    ends: dict[str, str] = {}
    with ThreadPoolExecutor(_FILES_AT_ONCE) as threads:
        for batch in batches(list(blobs)):
            for sha256, end in zip(batch, threads.map(bring, batch), strict=True):
                ends[sha256] = end
                now_and_then()
    return list(ends.values()).count("copied"), [s for s, end in ends.items() if end == "lost"]


def refuse_losses(lost: list[str], place: str) -> None:
    if lost:
        raise BackupError(
            f"{place} has lost or damaged {len(lost)} of the files, such as {key_of(lost[0])}. "
            "To go on without them, add --skip-lost."
        )
