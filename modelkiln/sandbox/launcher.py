"""Starts the warm parent, and asks it for children."""

from __future__ import annotations

import os
import socket
import subprocess
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

# -P keeps the current directory off the import path.
_COMMAND = (sys.executable, "-P", "-m", "modelkiln.sandbox.parent")
_KEPT = ("PATH", "HOME", "LANG", "LD_LIBRARY_PATH", "TMPDIR")
_KEPT_PREFIXES = ("CUDA_", "NVIDIA_", "OMP_", "MKL_", "OPENBLAS_", "LC_")


class WarmParentError(RuntimeError):
    """The process that children are forked from did not start."""


@dataclass(frozen=True)
class Child:
    """The caller's ends of one child's pipes."""

    pid: int
    leash: socket.socket
    """Gives the exit status. Shutting it kills the child."""
    channel: socket.socket
    output: int

    def close(self) -> None:
        self.leash.close()
        self.channel.close()
        os.close(self.output)


class Launcher:
    """Safe to share between threads. A parent that has died is started again."""

    def __init__(self, entry: str, imports: Sequence[str] = ()) -> None:
        """Children run the module `entry`. The parent also loads `imports`, if it can."""
        self._lock, self._arguments = threading.Lock(), (entry, *imports)
        self._start()

    def _start(self) -> None:
        self._control, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._ready = False
        with theirs:
            self._process = subprocess.Popen(
                [*_COMMAND, str(theirs.fileno()), *self._arguments],
                pass_fds=[theirs.fileno()],
                env=scrubbed_environment(),
                cwd="/",
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                start_new_session=True,
            )

    @property
    def pid(self) -> int:
        return self._process.pid

    def wait_until_warm(self) -> None:
        with self._lock:
            self._warm_up()

    def _warm_up(self) -> None:
        if self._process.poll() is not None:
            self._control.close()
            self._start()
        if not self._ready and not self._control.recv(16):
            status = self._process.wait()
            raise WarmParentError(f"The converter did not start (exit status {status}).")
        self._ready = True

    def fork(self) -> Child:
        with self._lock:
            self._warm_up()
            with suppress(WarmParentError):
                return self._fork()
            self._process.wait()  # it died just now
            self._warm_up()
            return self._fork()

    def _fork(self) -> Child:
        leash, their_leash = socket.socketpair(type=socket.SOCK_SEQPACKET)
        channel, their_channel = socket.socketpair()
        output, their_output = os.pipe()
        with their_leash, their_channel, suppress(OSError):
            descriptors = [their_leash.fileno(), their_channel.fileno(), their_output]
            socket.send_fds(self._control, [b"fork"], descriptors)
        os.close(their_output)
        child = Child(int(leash.recv(32) or 0), leash, channel, output)
        if not child.pid:
            child.close()
            raise WarmParentError("The converter stopped before it could take the model.")
        return child

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._control.close()


def scrubbed_environment() -> dict[str, str]:
    """A model can read its process's memory, so no secret may ever have been in it."""
    environment = {
        name: value
        for name, value in os.environ.items()
        if name in _KEPT or name.startswith(_KEPT_PREFIXES)
    }
    paths = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    if absolute := [path for path in paths if Path(path).is_absolute()]:
        environment["PYTHONPATH"] = os.pathsep.join(absolute)
    # Threads that spin while they wait slow two jobs on the same cores twentyfold.
    environment.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    # ONNX Runtime would otherwise report each session to its maker.
    return environment | {"ORT_DISABLE_TELEMETRY": "1", "PYTHONUTF8": "1"}
