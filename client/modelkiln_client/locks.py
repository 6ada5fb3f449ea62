"""Locks between the processes that write to one folder. They end with the process that has them."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_LOCK = ".modelkiln-lock"

if sys.platform == "win32":

    @contextmanager
    def folder_locked(folder: Path) -> Iterator[None]:
        yield

    @contextmanager
    def in_use(file: Path) -> Iterator[None]:
        """Windows removes no file while it is open, so its writer needs no lock."""
        yield

else:
    import fcntl

    @contextmanager
    def folder_locked(folder: Path) -> Iterator[None]:
        """Waits for the lock that `modelkiln convert` takes too."""
        path = folder / _LOCK
        while True:
            with path.open("ab") as file:
                with suppress(OSError):  # this file system has no locks
                    fcntl.flock(file, fcntl.LOCK_EX)
                if os.fstat(file.fileno()).st_nlink:  # else the one before us has removed it
                    try:
                        yield
                    finally:
                        path.unlink(missing_ok=True)
                    return

    @contextmanager
    def in_use(file: Path) -> Iterator[None]:
        """Raises BlockingIOError if another download has the file."""
        with file.open("r+b") as held:
            try:
                fcntl.flock(held, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise
            except OSError:  # this file system has no locks
                pass
            yield
