"""The warm parent: imports everything, then only forks.

It never computes and never touches CUDA, because neither thread pools nor a CUDA context survive
a fork. It ends when its control socket closes, and its children end with it.

Its arguments are that socket, the module whose `serve` each child runs, and what to pass to that
module's `warm`.
"""

from __future__ import annotations

import gc
import importlib
import os
import selectors
import signal
import socket
import sys
import warnings
from contextlib import suppress

_OBJECTS_BETWEEN_COLLECTIONS = 20_000  # a graph is many objects, nearly all of which stay


def main() -> None:
    gc.disable()  # all that the imports make stays alive, and looking takes a quarter of their time
    control = socket.socket(fileno=int(sys.argv[1]))
    for category in (DeprecationWarning, FutureWarning):  # about our calls, not the user's model
        warnings.simplefilter("ignore", category)
    warnings.filterwarnings("ignore", "no signature found for")
    from modelkiln.sandbox import child, reach

    entry = importlib.import_module(sys.argv[2])
    entry.warm(sys.argv[3:])
    reach.installation()
    gc.freeze()  # a collection in a child would otherwise copy every page of the parent
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    gc.enable()

    wakeup, alarm = socket.socketpair()
    alarm.setblocking(False)
    signal.set_wakeup_fd(alarm.fileno())
    signal.signal(signal.SIGCHLD, lambda *_: None)
    selector = selectors.PollSelector()
    selector.register(control, selectors.EVENT_READ)
    selector.register(wakeup, selectors.EVENT_READ)
    leashes: dict[int, socket.socket] = {}
    control.send(b"ready")
    while True:
        for key, _ in selector.select():
            if key.fileobj is wakeup:
                wakeup.recv(4096)
            elif key.fileobj is not control:  # the caller let go of a child's leash
                selector.unregister(key.fileobj)
                _kill(key.data)
            elif descriptors := socket.recv_fds(control, 16, 3)[1]:
                leash, channel, output = socket.socket(fileno=descriptors[0]), *descriptors[1:]
                parent = os.getpid()
                if (pid := os.fork()) == 0:
                    signal.set_wakeup_fd(-1)
                    child.main(parent, channel, output, entry.serve)
                os.close(channel)
                os.close(output)
                leashes[pid] = leash
                selector.register(leash, selectors.EVENT_READ, pid)
                _tell(leash, pid)
            else:
                for pid in leashes:
                    _kill(pid)
                os._exit(0)
        _reap(leashes, selector)


def _reap(leashes: dict[int, socket.socket], selector: selectors.BaseSelector) -> None:
    for pid in list(leashes):
        if os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            _kill(pid)  # what it started; its id cannot be reused until it is waited for
            leash = leashes.pop(pid)
            _tell(leash, os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
            if leash in selector.get_map():
                selector.unregister(leash)
            leash.close()


def _kill(pid: int) -> None:
    for send in (os.kill, os.killpg):
        with suppress(ProcessLookupError):
            send(pid, signal.SIGKILL)


def _tell(leash: socket.socket, number: int) -> None:
    with suppress(OSError):  # the caller may be gone
        leash.send(str(number).encode())


if __name__ == "__main__":
    main()
