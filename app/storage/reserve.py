"""A file that holds back some of the disk, so that the service still works when the rest is full.

Half of it is given up bit by bit, for the small writes that say why jobs wait. The other half is
only lent, to deleting, starting and the like, since another program may take whatever is free. A
file system that compresses or keeps snapshots may not honour the reserve.
"""

from __future__ import annotations

import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from pathlib import Path

from modelkiln.sandbox.disk import free_bytes

_MOST_BYTES = 32 * 1024**2
_HEADROOM = 512 * 1024
LEAST_FREE = 2 * _HEADROOM


class Reserve:
    def __init__(self, folder: Path) -> None:
        self._folder, self._file = folder, folder / "modelkiln.reserve"

    @cached_property
    def _whole(self) -> int:
        return min(_MOST_BYTES, shutil.disk_usage(self._folder).total // 8)

    def has_space(self) -> bool:
        """Whether there is any beyond the whole reserve."""
        try:
            return free_bytes(self._folder) + self._held() - self._whole > LEAST_FREE
        except OSError:
            return False

    def keep(self, at_most: int = _MOST_BYTES) -> None:
        """Grows the file as space appears, or shrinks it to leave a little free. Call it often."""
        with suppress(OSError), self._locked(fcntl.LOCK_EX) as descriptor:  # or it is lent now
            held = self._held()
            there = free_bytes(self._folder) + held
            wanted = max(there - _HEADROOM, min(there, self._whole // 2))
            if (wanted := min(wanted, self._whole, at_most)) < held:
                os.ftruncate(descriptor, wanted)
            elif wanted > held:
                os.posix_fallocate(descriptor, 0, wanted)

    @contextmanager
    def lent(self) -> Iterator[bool]:
        """If the disk is nearly full, all the reserve is free during the block. Gives whether."""
        is_needed, held = False, 0
        try:
            with ExitStack() as stack:
                with suppress(OSError):  # the block itself then says what is wrong
                    if is_needed := free_bytes(self._folder) < self._whole + LEAST_FREE:
                        held = self._held()
                        with suppress(BlockingIOError):  # its holder may be paused
                            stack.enter_context(self._locked(fcntl.LOCK_SH))
                        os.truncate(self._file, 0)
                yield is_needed
        finally:
            if held:
                self.keep(held)

    def _held(self) -> int:
        """A copy of the file may be sparse, and then holds back nothing."""
        try:
            found = self._file.stat()
        except FileNotFoundError:
            return 0
        return min(found.st_size, found.st_blocks * 512)

    @contextmanager
    def _locked(self, how: int) -> Iterator[int]:
        descriptor = os.open(self._file, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        try:
            fcntl.flock(descriptor, how | fcntl.LOCK_NB)
            yield descriptor
        finally:
            os.close(descriptor)
