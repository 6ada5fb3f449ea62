"""Tests that a job can use the GPU: with no confinement, confined, and in a confined job's fork.

This module and all that it imports need only the standard library of Python 3.10, so that
`modelkiln self-test --save` can pack them into one file.
"""

from __future__ import annotations

import argparse
import fcntl
import json
import os
import select
import signal
import socket
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Literal

from modelkiln.runners import gpu, kernel
from modelkiln.runners.driver import CudaError
from modelkiln.sandbox import confinement, landlock, reach
from modelkiln.sandbox.gate import Gate
from modelkiln.sandbox.launcher import scrubbed_environment
from modelkiln.sandbox.lifetime import die_with
from modelkiln.sandbox.usage import Group

SECONDS = 120
"""For each of the three processes."""
_UNCONFINED, _JOB, _FORK = "unconfined", "job", "fork"
_FIXES = {
    _UNCONFINED: "See `nvidia-smi`, and the Xid lines of `dmesg`. Then reboot.",
    _JOB: "It works without confinement, so the confinement keeps something from this driver. "
    "Please report it as a bug, with the calls that `strace -f` shows as EACCES or EPERM.",
    _FORK: "Jobs work, but diagnosis cannot use the GPU. A job's forks need a seccomp listener, "
    "which WSL and LXD may hold, and kernel.yama.ptrace_scope at 0 or 1.",
}
_FLOCK = "Keep the data directory on a local file system, where a read-only file can be locked."


@dataclass(frozen=True)
class Step:
    place: str
    name: str
    status: Literal["ok", "skipped", "fault"]
    detail: str
    fix: str | None = None


_Actions = dict[str, Callable[[], str]]


def steps(inside: Path | None = None) -> Iterator[Step]:
    """Stops at the first fault. The lock is made `inside` a folder, whose file system it tests."""
    with tempfile.TemporaryDirectory(prefix="modelkiln-self-test-", dir=inside) as name:
        top = Path(name).absolute()
        (lock := top / "gpu.lock").touch()
        work: _Actions = {"start": kernel.start, "memory": kernel.copy, "kernel": kernel.run}
        work["lock"] = partial(_take, lock)
        for place in (_UNCONFINED, _JOB, _FORK):
            if place != _UNCONFINED and (obstacle := confinement.obstacle()):
                yield Step(place, "confine", "skipped", obstacle)
                continue
            (folder := top / place).mkdir()
            for step in _Process(place, folder, lock, work).steps():
                yield step
                if step.status == "fault":
                    return


def _take(lock: Path) -> str:
    try:
        with gpu.holding_the_gpu(lock):
            is_exclusive = not _is_free(lock)
        if is_exclusive and _is_free(lock):
            return "It kept a second holder out, and was released."
        cause = "It was not released." if is_exclusive else "Two could hold it at the same time."
    except OSError as error:
        cause = f"It cannot be taken: {error.strerror}."
    raise CudaError("gpu-unavailable", cause, _FLOCK)


def _is_free(lock: Path) -> bool:
    with lock.open() as file, suppress(BlockingIOError):
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return True
    return False


class _Process:
    """Does the work in a child. This process answers its gate, and never starts CUDA."""

    def __init__(self, place: str, folder: Path, lock: Path, work: _Actions) -> None:
        self._place, self._folder, self._lock = place, folder, lock
        before: _Actions = {} if place == _UNCONFINED else {"confine": self._confine}
        self._actions = before | ({"fork": self._fork} if place == _FORK else {}) | work

    def steps(self) -> list[Step]:
        (ours, self._channel), parent = socket.socketpair(type=socket.SOCK_SEQPACKET), os.getpid()
        if (pid := os.fork()) == 0:
            try:
                die_with(parent)
                self._work()
            finally:
                os._exit(0)
        self._channel.close()
        done: list[Step] = []
        try:
            with ours:
                has_ended = self._listen(ours, Group(pid), done)
        finally:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
        if len(done) < len(self._actions) and all(step.status == "ok" for step in done):
            how = "The process died." if has_ended else f"It did not end within {SECONDS} s."
            done.append(self._fault(list(self._actions)[len(done)], how))
        return done

    def _listen(self, channel: socket.socket, group: Group, done: list[Step]) -> bool:
        """Adds each step that the child tells of. Returns False if the time runs out."""
        gates: list[Gate] = []
        asking: list[Gate | socket.socket] = [channel]
        deadline = time.monotonic() + SECONDS
        try:
            while ready := select.select(asking, [], [], max(0, deadline - time.monotonic()))[0]:
                if isinstance(source := ready[0], Gate):
                    if not source.answer():
                        asking.remove(source)
                    continue
                message, listeners, *_ = socket.recv_fds(channel, 2**16, 1)
                if not message:
                    return True
                if listeners:
                    gates.append(Gate(listeners[0], group, lambda: None))
                    asking.append(gates[-1])
                else:
                    done.append(Step(**json.loads(message)))
            return False
        finally:
            for gate in gates:
                gate.close()

    def _work(self) -> None:
        os.setsid()
        os.chdir(self._folder)
        # Its own home keeps the driver from taking the kernel that another process compiled.
        environment = scrubbed_environment() | dict.fromkeys(("HOME", "TMPDIR"), str(self._folder))
        os.environ.clear()
        os.environ.update(environment)
        for name, action in self._actions.items():
            step = self._attempt(name, action)
            self._channel.send(json.dumps(asdict(step)).encode())
            if step.status != "ok":
                return

    def _attempt(self, name: str, action: Callable[[], str]) -> Step:
        try:
            return Step(self._place, name, "ok", action())
        except CudaError as error:
            if self._place != _UNCONFINED and error.code != "gpu-out-of-memory":
                return self._fault(name, error.cause)
            hints = [hint for hint in error.hints if "self-test" not in hint]
            hints = hints or ["Allow CUDA's calls in the container's profile, and /dev/nvidia*."]
            return replace(self._fault(name, error.cause), fix=" ".join(hints))
        except Exception as error:
            return self._fault(name, f"{type(error).__name__}: {error}")

    def _fault(self, name: str, detail: str) -> Step:
        return Step(self._place, name, "fault", detail, _FIXES[self._place])

    def _confine(self) -> str:
        rights, abi = reach.rights_for(self._folder, [self._lock]), landlock.version()
        listener = confinement.confine(rights, abi, lends_proc=self._place == _FORK)
        if listener is not None:
            socket.send_fds(self._channel, [b"."], [listener])
            os.close(listener)
        try:
            self._lock.open("a").close()
        except PermissionError:
            return f"Landlock {abi} and seccomp are in force."
        raise RuntimeError("a file outside the job's folder can still be written")

    def _fork(self) -> str:
        """Only the fork returns."""
        parent = os.getpid()
        if pid := os.fork():
            os.waitpid(pid, 0)
            os._exit(0)
        die_with(parent)
        return "The job forked, as its diagnosis and its early build do."


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description="Tests that modelkiln's jobs can use this GPU.")
    parser.add_argument("--json", action="store_true", help="print the steps as JSON")
    parser.add_argument("--data-dir", type=Path, help="a folder in which to test the GPU's lock")
    options = parser.parse_args(arguments)
    if (inside := options.data_dir) and not (inside.is_dir() and os.access(inside, os.W_OK)):
        parser.error(f"cannot write in {inside}")
    done = []
    for step in steps(inside):
        done.append(step)
        if not options.json:
            print(f"{step.status:9}{step.place:12}{step.name:9}{step.detail}", flush=True)
            print(f"{'':30}{step.fix}\n" if step.fix else "", end="", flush=True)
    statuses = {step.status for step in done}
    if options.json:
        print(json.dumps({"ok": statuses == {"ok"}, "steps": list(map(asdict, done))}, indent=2))
    return 1 if "fault" in statuses else 3 if "skipped" in statuses else 0


if __name__ == "__main__":
    raise SystemExit(main())
