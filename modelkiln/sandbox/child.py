"""One child: reads a request, runs it, and sends back JSON lines."""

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
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from modelkiln.contracts.events import Finished, Message
from modelkiln.contracts.limits import IN_FORCE
from modelkiln.contracts.requests import Request
from modelkiln.diagnose.examination import examine
from modelkiln.extensions import libraries
from modelkiln.pipeline import aliases, inspection, loop, revalidation
from modelkiln.pipeline.machine import describe_machine
from modelkiln.sandbox.confinement import confine
from modelkiln.sandbox.lifetime import die_with
from modelkiln.sandbox.reach import rights_for
from modelkiln.sandbox.threads import SHARE

_LIBC = ctypes.CDLL(None)
_LINE_BUFFERED = 1
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_ROOM_TO_REUSE = 64
_CACHES = ("HOME", "TMPDIR", "TORCHINDUCTOR_CACHE_DIR")


def main(parent: int, channel: int, output: int) -> NoReturn:
    status = 1
    try:
        _detach(parent, output)
        _close_all_but(0, 1, 2, channel)
        _serve(socket.socket(fileno=channel))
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


def _enter(request: Request) -> int | None:
    """Takes on the request's folder, limits and confinement. No model has been loaded yet."""
    os.chdir(request.folder)
    tempfile.tempdir = str(request.folder)
    os.environ.update(dict.fromkeys(_CACHES, tempfile.tempdir))
    IN_FORCE.set(request.limits)
    libraries.INSTALLED.set(request.libraries)
    most, (_, hard) = request.limits.file_bytes, resource.getrlimit(resource.RLIMIT_FSIZE)
    most = most if hard == resource.RLIM_INFINITY else min(most, hard)
    resource.setrlimit(resource.RLIMIT_FSIZE, (most, most))
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)  # a library may not notice a short write
    if request.landlock is None:
        return None
    if request.gpu_lock:
        with suppress(OSError):  # only a job that uses the GPU need fail for this
            request.gpu_lock.touch()
    return confine(rights_for(request), request.landlock, lends_proc=bool(request.examination))


def _reuse_memory(request: Request) -> None:
    """glibc hands each large block back to the kernel, which must then clear it again.

    That takes a fifth of a job's time. A large model's blocks still go back, to bound its peak.
    """
    with suppress(OSError, AttributeError):  # another C library has no such settings
        if request.model.stat().st_size < request.limits.memory / _ROOM_TO_REUSE:
            _LIBC.mallopt(_M_MMAP_THRESHOLD, min(request.limits.memory // _ROOM_TO_REUSE, 2**28))
            _LIBC.mallopt(_M_TRIM_THRESHOLD, min(request.limits.memory // _ROOM_TO_REUSE, 2**28))


def _serve(channel: socket.socket) -> None:
    replies = channel.makefile("rb")
    request = aliases.with_folders_aliased(Request.model_validate_json(replies.readline()))
    _reuse_memory(request)
    listener = _enter(request)
    socket.send_fds(channel, [b"."], [] if listener is None else [listener])
    if listener is not None:
        os.close(listener)
    request = aliases.with_model_copied(request)

    def emit(message: Message) -> None:
        """Waits for the caller to read what was printed, so that each line has the right stage."""
        sys.stdout.flush()
        _LIBC.fflush(None)
        channel.sendall(message.model_dump_json().encode() + b"\n")
        SHARE.jobs = max([1, *replies.read(1)])

    if request.survey:
        emit(Finished(library=libraries.survey(request.survey)))
    elif request.machine_only:
        emit(Finished(machine=describe_machine()))
    elif request.inspect_only:
        emit(Finished(inspection=inspection.describe(request, emit)))
    elif request.downloaded:
        emit(Finished(result=revalidation.validate(request, emit)))
    elif request.examination:
        emit(Finished(result=examine(request, request.examination, emit)))
    else:
        emit(Finished(result=loop.convert(request, emit)))
