"""A full disk, which is no fault of the model that happened to be writing to it."""

from __future__ import annotations

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT)
_COULD_HAVE_BEEN_FULL = 1024**3
"""More than a job writes and removes again between two looks at the disk."""
_AS_GOOD_AS_NONE = 64 * 1024


class DiskFull(OSError):
    """The disk or the quota ran out. `filename` is a folder on that disk."""

    def __init__(self, folder: Path) -> None:
        super().__init__(errno.ENOSPC, os.strerror(errno.ENOSPC), str(folder.absolute()))

    def __str__(self) -> str:
        return f"the disk that holds {self.filename} is full ({self.strerror})"


def free_bytes(folder: Path) -> int:
    """0 without a free inode, and very many on a file system that does not tell its size."""
    found = os.statvfs(folder)
    if found.f_files and not found.f_favail:
        return 0
    return found.f_bavail * found.f_frsize if found.f_blocks else 2**62


def is_full(folder: Path, wanted_bytes: int = 0) -> bool:
    return free_bytes(folder) < wanted_bytes + _AS_GOOD_AS_NONE


def lacks_room(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in _NO_ROOM


def tells_of_no_room(text: str, folder: Path) -> bool:
    """A model can print anything, so the disk must bear it out. A quota cannot be seen."""
    if os.strerror(errno.EDQUOT) in text:
        return True
    return os.strerror(errno.ENOSPC) in text and free_bytes(folder) < _COULD_HAVE_BEEN_FULL


@contextmanager
def naming_the_disk(folder: Path) -> Iterator[None]:
    """Turns a lack of space in the block into DiskFull for this folder, unless it names another."""
    folder = folder.absolute()
    try:
        yield
    except OSError as error:
        is_elsewhere = isinstance(error, DiskFull) and folder not in Path(error.filename).parents
        if lacks_room(error) and not is_elsewhere:
            raise DiskFull(folder) from error
        raise
