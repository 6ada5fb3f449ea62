"""A folder of one process's unfinished files, which others remove if that process is killed."""

from __future__ import annotations

import fcntl
import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path


class Scratch:
    def __init__(self, root: Path) -> None:
        root.mkdir(exist_ok=True)
        self._root = root
        guard = _locked(root, fcntl.LOCK_EX)  # so that no sweep sees the folder before its lock
        self.path = Path(tempfile.mkdtemp(dir=root))
        self._lock = _locked(self.path, fcntl.LOCK_EX)
        os.close(guard)

    def remove_abandoned(self) -> None:
        guard = _locked(self._root, fcntl.LOCK_EX)
        try:
            for folder in self._root.iterdir():
                with suppress(OSError):  # its owner is alive
                    os.close(_locked(folder, fcntl.LOCK_EX | fcntl.LOCK_NB))
                    shutil.rmtree(folder)
        finally:
            os.close(guard)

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
