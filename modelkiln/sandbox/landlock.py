"""Landlock, with which a process gives up every file but those that it names."""

from __future__ import annotations

import os
import stat
import struct
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from modelkiln.sandbox.syscalls import call

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_ASK_VERSION = _PATH_BENEATH = 1

_WRITE_FILE, _READ_FILE, _READ_DIR, _REMOVE_DIR, _REMOVE_FILE = (1 << n for n in range(1, 6))
_MAKE_DIR, _MAKE_FILE, _REFER, _TRUNCATE, _IOCTL = (1 << n for n in (7, 8, 13, 14, 15))
_OF_A_FILE = _WRITE_FILE | _READ_FILE | _TRUNCATE | _IOCTL
_RIGHTS_IN_VERSION = {1: 13, 2: 14, 3: 15, 4: 15}
_RIGHTS = 16
_FIRST_WITH_TCP, _FIRST_WITH_SCOPES = 4, 6

READ = _READ_FILE | _READ_DIR
USE = READ | _WRITE_FILE | _TRUNCATE | _IOCTL
"""For devices, and other files that are there already."""
OWN = USE | _REMOVE_DIR | _REMOVE_FILE | _MAKE_DIR | _MAKE_FILE | _REFER
"""Folders and plain files only: no link, FIFO, socket or device, and nothing is executed."""


def version() -> int:
    """Raises OSError where there is no Landlock."""
    return call(_CREATE_RULESET, 0, 0, _ASK_VERSION)


def restrict(rights: Mapping[Path, int], abi: int) -> None:
    """Binds the calling thread and all that it starts. A path that is not there is passed over."""
    handled = (1 << _RIGHTS_IN_VERSION.get(abi, _RIGHTS)) - 1
    tcp, scopes = (0b11 * (abi >= first) for first in (_FIRST_WITH_TCP, _FIRST_WITH_SCOPES))
    attributes = struct.pack("=3Q", handled, tcp, scopes)
    ruleset = call(_CREATE_RULESET, attributes, len(attributes), 0)
    for path, allowed in rights.items():
        with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
            _allow(ruleset, path, allowed & handled)
    call(_RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)


def _allow(ruleset: int, path: Path, allowed: int) -> None:
    descriptor = os.open(path, os.O_PATH)
    if not stat.S_ISDIR(os.fstat(descriptor).st_mode):
        allowed &= _OF_A_FILE
    if allowed:
        call(_ADD_RULE, ruleset, _PATH_BENEATH, struct.pack("=Qi", allowed, descriptor), 0)
    # A rule holds for one inode, and /proc makes a new one for an entry that nobody holds open.
    if not path.is_relative_to("/proc"):
        os.close(descriptor)
