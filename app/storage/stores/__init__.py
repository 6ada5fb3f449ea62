"""Where the bytes of blobs lie: in a folder, or in an S3 bucket."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Protocol

CHUNK_BYTES = 1024**2


def key_of(sha256: str) -> str:
    return f"{sha256[:2]}/{sha256}"


class Missing(Exception):
    """The store answered, and does not have the file as it was put."""


class Store(Protocol):
    """Any method raises StoreUnavailable if its server fails."""

    def put(self, key: str, file: Path) -> None:
        """Whole and durable once this returns. `file` stays, and must not be written again."""

    def write(self, key: str, content: bytes) -> None:
        """Puts a small file."""

    def has(self, key: str) -> bool: ...

    def names(self, prefix: str) -> list[str]:
        """The first few that start so, at the top of the store."""

    def read(self, key: str, start: int, end: int) -> Iterator[bytes]:
        """The bytes from `start` up to `end`. It raises Missing before the first is asked for."""

    def local(self, key: str) -> Path | None:
        """The file itself, if it lies on this machine."""

    def remove(self, key: str) -> None: ...

    def check(self) -> None:
        """Raises unless a file could be put now."""

    def create(self) -> None:
        """Makes the folder or the bucket, unless it is there."""
