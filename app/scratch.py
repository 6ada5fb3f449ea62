"""A folder of one process's unfinished files, which others remove if that process is killed."""

from __future__ import annotations

import fcntl
import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

_LEAST_FREE = 1024**2
_AT_ONCE = fcntl.LOCK_EX | fcntl.LOCK_NB


class Scratch:
    def __init__(self, root: Path) -> None:
        root.mkdir(exist_ok=True)
        self._root = root
        guard = _locked(root, fcntl.LOCK_SH)  # so that no sweep sees the folder before its lock
        self.path = Path(tempfile.mkdtemp(dir=root))
        self._lock = _locked(self.path, fcntl.LOCK_EX)
        os.close(guard)

    def has_room(self) -> bool:
        try:
            return os.access(self.path, os.W_OK) and shutil.disk_usage(self.path).free > _LEAST_FREE
        except OSError:
            return False

    def remove_abandoned(self) -> None:
        """It waits for no lock, since the holder may be paused."""
        for folder in self._root.iterdir():
            with suppress(OSError):  # its owner is alive, or is just starting
                os.close(_locked(folder, _AT_ONCE))
                os.close(_locked(self._root, _AT_ONCE))
                os.close(_locked(folder, _AT_ONCE))
                shutil.rmtree(folder)

    def close(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)
        os.close(self._lock)


def _locked(folder: Path, how: int) -> int:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, how)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor
