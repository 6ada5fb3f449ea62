"""Answers the system calls that a filter cannot judge alone. It runs in the caller.

Diagnosis and the early build fork, end what they forked, and start CUDA there. So a job may fork up
to its limit, signal its own processes, and read their entries in /proc, which Landlock cannot name
in advance.
"""

from __future__ import annotations

import ctypes
import errno
import fcntl
import os
import re
import select
import struct
from collections.abc import Callable
from contextlib import suppress

from modelkiln.sandbox import policy, syscalls
from modelkiln.sandbox.usage import Group

_RECEIVE, _REPLY, _LEND = 0xC0502100, 0xC0182101, 0x40182103
_QUESTION = struct.Struct("=QI4xi12x6Q")
_CARRY_ON = 1
# What CUDA's driver and runtime open. Landlock still judges each file in a folder that is lent.
_LENT = re.compile(
    rb"/proc/(self|[0-9]{1,7})/"
    rb"(maps|smaps|stat|statm|status|cmdline|comm|fd|task|task/[0-9]{1,7}/comm)/?\0"
)


class Gate:
    def __init__(self, listener: int, group: Group, before_fork: Callable[[], None]) -> None:
        self._listener, self._group, self._before_fork = listener, group, before_fork
        self._names = {n: name for name, n in syscalls.numbers(os.uname().machine).items()}

    def fileno(self) -> int:
        return self._listener

    def close(self) -> None:
        os.close(self._listener)

    def answer(self) -> bool:
        """False once no process is left to ask."""
        waiting = select.poll()
        waiting.register(self._listener, select.POLLIN)
        events = dict(waiting.poll(0)).get(self._listener, 0)
        if events & select.POLLIN:
            with suppress(FileNotFoundError):  # the one that asked has died
                self._answer(fcntl.ioctl(self._listener, _RECEIVE, bytes(_QUESTION.size)))
        return not events & select.POLLHUP

    def _answer(self, question: bytes) -> None:
        key, asker, number, *arguments = _QUESTION.unpack(question)
        name, result, error = self._names[number], None, 0
        if name in policy.FORKING:
            self._before_fork()
        elif name in policy.SIGNALLING:
            error = 0 if self._group.has(ctypes.c_int(arguments[0]).value) else -errno.EPERM
        else:
            with suppress(OSError, OverflowError):
                result = self._lend(key, asker, arguments[1], arguments[2])
        flags = _CARRY_ON if result is None and not error else 0
        fcntl.ioctl(self._listener, _REPLY, struct.pack("=QqiI", key, result or 0, error, flags))

    def _lend(self, key: int, asker: int, address: int, flags: int) -> int | None:
        """None leaves the call to Landlock, so a path that changes meanwhile gains nothing."""
        memory = os.open(f"/proc/{asker}/mem", os.O_RDONLY)
        try:
            path = _LENT.match(os.pread(memory, 64, address))
        finally:
            os.close(memory)
        if not path or not self._group.has(pid := asker if path[1] == b"self" else int(path[1])):
            return None
        mode = flags & os.O_ACCMODE if path[2].endswith(b"comm") else os.O_RDONLY
        file = os.open(f"/proc/{pid}/{path[2].decode()}", mode)
        try:
            loan = bytearray(struct.pack("=Q4I", key, 0, file, 0, os.O_CLOEXEC))
            return int(fcntl.ioctl(self._listener, _LEND, loan))
        finally:
            os.close(file)
