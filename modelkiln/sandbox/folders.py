"""Work folders that say by their name that they are ours, and by a lock that they are in use.

The mark is in the name because a job may change anything inside its folder, and because a name
is there from the first moment, even on a full disk.
"""

from __future__ import annotations

import fcntl
import os
import re
import secrets
import stat
import tempfile
import time
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path

_NAME = re.compile(r"\.modelkiln-work-([0-9a-f]{16})[0-9a-f]{8}")
_DAY = 24 * 3600
_AT_ONCE = fcntl.LOCK_EX | fcntl.LOCK_NB


@contextmanager
def work_folder(inside: Path | None = None, *, shared: bool = False) -> Iterator[Path]:
    """A private folder until the block ends. It first sweeps those of processes that were killed.

    By default it lies in the system's temporary folder. Other machines may use a `shared` one.
    """
    sweep(root := inside or Path(tempfile.gettempdir()), shared=shared)
    with ExitStack() as held:
        while True:
            (folder := root / _marked(secrets.token_hex(8))).mkdir(mode=0o700)
            try:
                held.enter_context(_locked(folder))
            except (BlockingIOError, FileNotFoundError):  # a sweep got there before the lock
                continue
            except OSError:  # this file system has no locks, so nothing sweeps it either
                break
            if folder.exists():
                break
        try:
            yield folder
        finally:
            with suppress(OSError):  # a later sweep tries again
                _remove(folder)


def sweep(root: Path, *, shared: bool = False) -> None:
    """Removes this user's work folders that no process holds. It waits for no lock.

    NFS shows a folder's lock to no other machine, so a `shared` root keeps them for a day.
    """
    with suppress(OSError):
        for folder in filter(is_marked, root.iterdir()):
            with suppress(OSError), _locked(folder):
                found = folder.lstat()
                is_recent = shared and found.st_mtime > time.time() - _DAY
                if found.st_uid == os.geteuid() and not is_recent:
                    _remove(folder)


def is_marked(path: Path) -> bool:
    return bool((found := _NAME.fullmatch(path.name)) and path.name == _marked(found[1]))


def _marked(token: str) -> str:
    return f".modelkiln-work-{token}{zlib.crc32(token.encode()):08x}"


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        fcntl.flock(descriptor, _AT_ONCE)
        yield
    finally:
        os.close(descriptor)


def _remove(top: Path) -> None:
    """shutil.rmtree fails on deep nesting, so each inner folder is first moved to the top."""
    free_names = (path for n in count() if not os.path.lexists(path := top / str(n)))
    waiting = [top]
    while waiting and top.exists():
        (folder := waiting.pop()).chmod(0o700)
        for entry in list(folder.iterdir()):
            if stat.S_ISDIR(entry.lstat().st_mode):
                entry.chmod(0o700)
                waiting.append(entry.rename(next(free_names)))
            else:
                entry.unlink()
        if folder != top:
            folder.rmdir()
    if top.exists():
        top.rmdir()
