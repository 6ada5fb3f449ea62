"""A store in a folder."""

from __future__ import annotations

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from app.outages import StoreUnavailable
from app.stores.base import CHUNK_BYTES, Missing


class FolderStore:
    def __init__(self, root: Path) -> None:
        self._root = root

    def put(self, key: str, file: Path) -> None:
        path = self._root / key
        partial = path.with_name(f".{secrets.token_hex(8)}.part")
        with _outages():
            path.parent.mkdir(exist_ok=True)
            try:
                _link_or_copy(file, partial)
                _sync(partial)
                partial.replace(path)
            finally:
                partial.unlink(missing_ok=True)
            _sync(path.parent)

    def has(self, key: str) -> bool:
        with _outages():
            return (self._root / key).is_file()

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
            raise StoreUnavailable("The folder cannot be written")

    def create(self) -> None:
        with _outages():
            self._root.mkdir(mode=0o700, parents=True, exist_ok=True)


@contextmanager
def _outages() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StoreUnavailable(str(error.strerror)) from error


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
