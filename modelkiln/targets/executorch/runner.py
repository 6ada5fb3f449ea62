"""Runs a .pte in ExecuTorch's runtime, in a process of its own: a failed check there aborts."""

from __future__ import annotations

import faulthandler
import multiprocessing
import os
import re
import signal
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.metadata import version
from multiprocessing.connection import Connection
from pathlib import Path
from typing import IO, NoReturn

import numpy as np
import torch

from modelkiln.graph.feeds import Array
from modelkiln.sandbox.lifetime import die_with
from modelkiln.targets.executorch.lowering import Runtime

VERSION = version("executorch").partition("+")[0]
_LOGGED = re.compile(r"^\[(\w+)\.\w+:\d+\] (.*)", re.MULTILINE)
_CHATTER = re.compile(r"cpuinfo|threadpool|InternalConsistency verification")


class PteRuntimeError(Exception):
    """The file did not load or run. The first line says why, and the rest is the runtime's log."""


class PteRunner:
    name = f"ExecuTorch {VERSION}"

    def __init__(
        self, file: Path, inputs: Sequence[str], outputs: Sequence[str], log: IO[bytes]
    ) -> None:
        self._inputs, self._outputs, self._log = inputs, outputs, log
        self._channel, theirs = multiprocessing.Pipe()
        self._status: int | None = None
        parent = os.getpid()
        if (pid := os.fork()) == 0:
            _serve(file, theirs, log.fileno(), parent)
        self._pid = pid
        theirs.close()

    def load(self) -> None:
        self._ask(None)

    def run(self, feed: Mapping[str, Array]) -> dict[str, Array]:
        results = self._ask([feed[name] for name in self._inputs])
        return dict(zip(self._outputs, results, strict=True))

    def _ask(self, inputs: list[Array] | None) -> list[Array]:
        logged = os.fstat(self._log.fileno()).st_size
        try:
            self._channel.send(inputs)
            reply = self._channel.recv()
        except (EOFError, OSError):
            status = self.stop()
            reply = f"it crashed ({signal.strsignal(-status) if status < 0 else status})"
        if not isinstance(reply, str):
            return list(reply)
        text = os.pread(self._log.fileno(), 2**16, logged).decode(errors="replace")
        said = [m[2] for m in _LOGGED.finditer(text) if not _CHATTER.search(m[0])]
        raise PteRuntimeError(f"{said[0] if said else reply}\n{reply}\n{text}")

    def stop(self) -> int:
        if self._status is None:
            os.kill(self._pid, signal.SIGKILL)
            self._status = os.waitstatus_to_exitcode(os.waitpid(self._pid, 0)[1])
            self._channel.close()
        return self._status


@contextmanager
def pte_runner(file: Path, inputs: Sequence[str], outputs: Sequence[str]) -> Iterator[PteRunner]:
    with tempfile.TemporaryFile() as log:
        runner = PteRunner(file, inputs, outputs, log)
        try:
            yield runner
        finally:
            runner.stop()


def _serve(file: Path, channel: Connection, log: int, parent: int) -> NoReturn:
    try:
        die_with(parent)
        faulthandler.disable()
        for stream in (1, 2):
            os.dup2(log, stream)
        sys.stdout = sys.stderr = os.fdopen(2, "w", 1)  # the runtime prints through these
        torch.set_num_threads(1)  # its threads have not come through the fork
        method = None
        while True:
            arrays = channel.recv()
            inputs = [torch.from_numpy(np.array(array, order="C")) for array in arrays or ()]
            try:
                if method is None:
                    program = Runtime.get().load_program(file)
                    method = program.load_method("forward")
                results = () if arrays is None else method.execute(inputs)
                channel.send([result.numpy() for result in results])
            except Exception as error:
                channel.send(str(error))
    finally:
        os._exit(1)
