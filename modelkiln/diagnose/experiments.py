"""Runs each experiment in a process of its own, since the point of many is that they abort.

The examining process itself never computes, so that it stays safe to fork.
"""

from __future__ import annotations

import logging
import os
import pickle
import select
import signal
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NoReturn, TypeVar

import psutil

from modelkiln.contracts.codes import Code
from modelkiln.contracts.refusal import Refusal
from modelkiln.sandbox import stopwatch
from modelkiln.sandbox.lifetime import die_with

log = logging.getLogger(__name__)

T = TypeVar("T")
_OF_THE_GPU = (
    Code.DRIVER_TOO_OLD,
    Code.DRIVER_MISMATCH,
    Code.GPU_UNAVAILABLE,
    Code.GPU_OUT_OF_MEMORY,
)
_TICK_SECONDS = 0.05


class BudgetSpent(Exception):
    """The time or the memory for diagnosis is used up, or the GPU cannot be had."""


class ExperimentFailed(Exception):
    """The experiment raised. The message is its traceback."""


class ExperimentAborted(Exception):
    """The experiment's process died. The message names the signal or the exit status."""

    def __init__(self, status: int) -> None:
        super().__init__(signal.strsignal(-status) if status < 0 else f"exit status {status}")


@dataclass(frozen=True)
class Budget:
    """Its seconds leave out the waits for the GPU, and the starts of CUDA and of builders."""

    seconds: float
    memory: int
    started: float = field(default_factory=stopwatch.now)

    def renewed(self, share: float = 1) -> Budget:
        return Budget(self.seconds * share, self.memory)

    def run(self, experiment: Callable[[], T]) -> T:
        """Calls it in a fork. Its changes are lost, so it may cut a model up in place."""
        self._check(None)
        parent, (reading, writing) = os.getpid(), os.pipe()
        if (pid := os.fork()) == 0:
            _perform(experiment, parent, writing)
        os.close(writing)
        try:
            reply = self._read(reading, pid)
        except BaseException:
            os.kill(pid, signal.SIGKILL)
            raise
        finally:
            os.close(reading)
            status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
            was_starting = stopwatch.resume()
        if status and was_starting:  # so no part of the model is to blame
            log.info("Diagnosis cannot use the GPU. CUDA or the builder died as it started.")
            raise BudgetSpent
        if status:
            raise ExperimentAborted(status)
        result: T | ExperimentFailed | BudgetSpent = pickle.loads(reply)
        if isinstance(result, BudgetSpent):
            log.info("Diagnosis cannot use the GPU. %s", result)
        if isinstance(result, ExperimentFailed | BudgetSpent):
            raise result
        return result

    def _read(self, pipe: int, pid: int) -> bytearray:
        reply, waiting = bytearray(), select.poll()
        waiting.register(pipe, select.POLLIN)
        while True:
            if not waiting.poll(_TICK_SECONDS * 1000):
                self._check(pid)
            elif data := os.read(pipe, 1024**2):
                reply += data
            else:
                return reply

    def _check(self, pid: int | None) -> None:
        if stopwatch.now() - self.started > self.seconds:
            raise BudgetSpent
        with suppress(psutil.Error):
            memory = psutil.Process(pid).memory_info()
            if memory.rss - memory.shared > self.memory:
                raise BudgetSpent


def _perform(experiment: Callable[[], object], parent: int, pipe: int) -> NoReturn:
    status = 1
    try:
        die_with(parent)
        silence = os.open(os.devnull, os.O_WRONLY)
        for stream in (1, 2):
            os.dup2(silence, stream)
        try:
            result = experiment()
        except Exception as error:
            result = ExperimentFailed(traceback.format_exc())
            # A search would take that for a sound graph, and blame another node.
            if isinstance(error, Refusal) and error.code in _OF_THE_GPU:
                result = BudgetSpent(error.cause)
        with os.fdopen(pipe, "wb") as file:
            pickle.dump(result, file)
        status = 0
    finally:
        os._exit(status)
