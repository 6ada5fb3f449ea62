"""A store in a folder."""

from __future__ import annotations

import filecmp
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from app.storage.outages import StoreRefuses, StoreUnavailable
from app.storage.stores import CHUNK_BYTES, Missing
from modelkiln.sandbox.folders import sweep, work_folder


class FolderStore:
    def __init__(self, root: Path) -> None:
        self._root = root

    def put(self, key: str, file: Path) -> None:
        """An equal file stays as it is: a running job may read only the inode that it was given."""
        path = self._root / key
        with _outages():
            path.parent.mkdir(mode=0o700, exist_ok=True)
            if not _is_equal(file, path):
                with work_folder(self._root, shared=True) as folder:
                    _link_or_copy(file, partial := folder / "file")
                    partial.chmod(0o600)
                    _sync(partial)
                    try:
                        os.link(partial, path)  # of two at once, the first stays
                    except OSError:
                        if not _is_equal(partial, path):
                            partial.replace(path)
            _sync(path.parent)

    def write(self, key: str, content: bytes) -> None:
        with _outages(), work_folder(self._root, shared=True) as folder:
            (file := folder / "file").write_bytes(content)
            self.put(key, file)

    def has(self, key: str) -> bool:
        with _outages():
            return (self._root / key).is_file()

    def names(self, prefix: str) -> list[str]:
        with _outages():
            return [path.name for path in self._root.glob(f"{prefix}*")]

    def read(self, key: str, start: int, end: int) -> Iterator[bytes]:
        with _outages():
            if not self.has(key) or (self._root / key).stat().st_size < end:
                raise Missing(key)
            return _chunks((self._root / key).open("rb"), start, end)

    def local(self, key: str) -> Path | None:
        return self._root / key

    def remove(self, key: str) -> None:
        with _outages():
            (self._root / key).unlink(missing_ok=True)

    def check(self) -> None:
        with _outages():
            if not shutil.disk_usage(self._root).free:
                raise StoreUnavailable("No space left on device")
        if not os.access(self._root, os.W_OK):
            raise StoreRefuses("The folder cannot be written")

    def create(self) -> None:
        with _outages():
            self._root.mkdir(mode=0o700, parents=True, exist_ok=True)
        sweep(self._root, shared=True)

    def make_private(self) -> None:
        """The folder itself is the operator's, and keeps its mode."""
        for folder in self._root.glob("[0-9a-f][0-9a-f]/"):
            with suppress(OSError):
                if any(folder.glob(folder.name + "[0-9a-f]" * 62)):
                    folder.chmod(0o700)


@contextmanager
def _outages() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        is_refusal = isinstance(error, PermissionError | StoreRefuses)
        raise (StoreRefuses if is_refusal else StoreUnavailable)(str(error.strerror)) from error


def _is_equal(file: Path, stored: Path) -> bool:
    try:
        return filecmp.cmp(file, stored, shallow=False)
    except FileNotFoundError:
        return False


def _link_or_copy(file: Path, to: Path) -> None:
    try:
        os.link(file, to)
    except OSError:  # another disk
        shutil.copyfile(file, to)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _chunks(file: BinaryIO, start: int, end: int) -> Iterator[bytes]:
    with file, _outages():
        file.seek(start)
        while chunk := file.read(min(CHUNK_BYTES, end - file.tell())):
            yield chunk
