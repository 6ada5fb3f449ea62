"""A child's side of the sandbox: it detaches, confines itself, and talks in JSON lines."""

from __future__ import annotations

import ctypes
import faulthandler
import logging
import os
import resource
import signal
import socket
import sys
import tempfile
import traceback
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from pydantic import TypeAdapter

from modelkiln.contracts.events import Message
from modelkiln.contracts.limits import IN_FORCE
from modelkiln.contracts.pretrained import files_of
from modelkiln.contracts.requests import AnyRequest, Request
from modelkiln.sandbox.confinement import confine
from modelkiln.sandbox.lifetime import die_with
from modelkiln.sandbox.threads import SHARE

_LIBC = ctypes.CDLL(None)
_LINE_BUFFERED = 1
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_MEMORY_TO_WEIGHTS = 64
_REQUEST: TypeAdapter[AnyRequest] = TypeAdapter(AnyRequest)
_CACHES = ("HOME", "TMPDIR", "TORCHINDUCTOR_CACHE_DIR")


class Channel:
    """The connection to the caller."""

    def __init__(self, descriptor: int) -> None:
        self.socket = socket.socket(fileno=descriptor)
        self._replies = self.socket.makefile("rb")

    def request(self) -> AnyRequest:
        return _REQUEST.validate_json(self._replies.readline())

    def enter(
        self, request: Request[Any], rights: Callable[[], Mapping[Path, int]], *, lends_proc: bool
    ) -> None:
        """Takes on the request's folder, limits and confinement. Call it before any upload is read.

        With `lends_proc`, its forks can start CUDA, and each file that is opened takes longer.
        """
        _take_limits(request)
        listener = None
        if request.landlock is not None:
            if request.gpu_lock:
                with suppress(OSError):  # only a job that uses the GPU need fail for this
                    request.gpu_lock.touch()
            listener = confine(rights(), request.landlock, lends_proc=lends_proc)
        socket.send_fds(self.socket, [b"."], [] if listener is None else [listener])
        if listener is not None:
            os.close(listener)

    def emit(self, message: Message) -> None:
        """Waits for the caller to read what was printed, so that each line has the right stage."""
        sys.stdout.flush()
        _LIBC.fflush(None)
        self.socket.sendall(message.model_dump_json().encode() + b"\n")
        SHARE.jobs = max([1, *self._replies.read(1)])


def main(parent: int, channel: int, output: int, serve: Callable[[Channel], None]) -> NoReturn:
    status = 1
    try:
        _detach(parent, output)
        _close_all_but(0, 1, 2, channel)
        serve(Channel(channel))
        status = 0
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)  # never return into the parent's loop


def _detach(parent: int, output: int) -> None:
    die_with(parent)
    os.setsid()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(OSError):  # if the machine runs out of memory first, this is what to kill
        Path("/proc/self/oom_score_adj").write_text("1000")
    os.dup2(output, 1)
    os.dup2(output, 2)
    os.close(output)
    # What native code prints before it aborts is what is needed most.
    _LIBC.setvbuf(ctypes.c_void_p.in_dll(_LIBC, "stdout"), None, _LINE_BUFFERED, 0)
    sys.stdout = sys.stderr = os.fdopen(1, "w", buffering=1, errors="backslashreplace")
    faulthandler.enable()
    logging.basicConfig(format="%(message)s", level=logging.WARNING, force=True)
    logging.getLogger("modelkiln").setLevel(logging.INFO)


def _close_all_but(*kept: int) -> None:
    for descriptor in {int(path.name) for path in Path("/proc/self/fd").iterdir()} - {*kept}:
        with suppress(OSError):  # one was the listing's own
            os.close(descriptor)


def _take_limits(request: Request[Any]) -> None:
    os.chdir(request.folder)
    tempfile.tempdir = str(request.folder)
    os.environ.update(dict.fromkeys(_CACHES, tempfile.tempdir))
    IN_FORCE.set(request.limits)
    most, (_, hard) = request.limits.file_bytes, resource.getrlimit(resource.RLIMIT_FSIZE)
    most = most if hard == resource.RLIM_INFINITY else min(most, hard)
    resource.setrlimit(resource.RLIMIT_FSIZE, (most, most))
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)  # a library may not notice a short write


def reuse_memory(upload: Path, memory: int) -> None:
    """Keeps glibc from handing each large block back to the kernel, which must then clear it again.

    That takes a fifth of a job's time. A large upload's blocks still go back, to bound its peak.
    """
    with suppress(OSError, AttributeError):  # another C library has no such settings
        size = sum(file.stat().st_size for file in files_of(upload))
        if size < (share := memory // _MEMORY_TO_WEIGHTS):
            _LIBC.mallopt(_M_MMAP_THRESHOLD, min(share, 2**28))
            _LIBC.mallopt(_M_TRIM_THRESHOLD, min(share, 2**28))
