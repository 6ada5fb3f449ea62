"""A file that is being named."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

_HEAD_BYTES = 64 * 1024


@dataclass(frozen=True)
class Suspect:
    path: Path
    member: str | None = None
    """Its name in the container that it came in."""
    role: str | None = None
    """What to call it, if it is not meant to be the model."""

    @property
    def subject(self) -> str:
        if self.member is None:
            return "The file"
        return f"The {self.role or 'packed file'} {self.member!r}"

    def name(self, otherwise: str) -> str:
        """For the code in a hint. The service stores a file under its hash, with no suffix."""
        return self.member or (self.path.name if self.path.suffix else otherwise)

    @cached_property
    def size(self) -> int:
        return self.path.stat().st_size

    @cached_property
    def head(self) -> bytes:
        with self.path.open("rb") as file:
            return file.read(_HEAD_BYTES)
