"""Watches one child to its end: passes its events on, and holds it to its limits.

Time, memory and threads are measured at each tick, and memory leaves out what the kernel holds for
the job. Files are limited one by one, and not in total. Hard bounds need a cgroup and a disk quota.
"""

from __future__ import annotations

import os
import selectors
import signal
import socket
import time
from collections.abc import Callable, Sized
from contextlib import suppress
from dataclasses import dataclass
from threading import Event as Flag
from typing import Generic

from modelkiln.contracts.codes import Code
from modelkiln.contracts.events import Draft, Event, Finished, Logged, StageStarted
from modelkiln.contracts.limits import file_too_large, too_large
from modelkiln.contracts.refusal import Refusal, out_of_memory
from modelkiln.contracts.report import Inspection, Report, StageName
from modelkiln.contracts.requests import Request, Result
from modelkiln.sandbox import disk
from modelkiln.sandbox.gate import Gate
from modelkiln.sandbox.launcher import Child
from modelkiln.sandbox.messages import Inbox
from modelkiln.sandbox.output import OutputLines
from modelkiln.sandbox.usage import Group

_TICK_SECONDS = 0.05
_PIPE_BYTES = 64 * 1024


@dataclass(frozen=True)
class CutShort:
    """How far a child had come when it died or was stopped."""

    draft: Report
    stage: StageName
    round: int
    seconds: float
    """Spent in that stage."""
    refusal: Refusal | None
    """None if it was cancelled."""


class Supervision(Generic[Result]):
    def __init__(
        self,
        child: Child,
        request: Request[Result],
        on_event: Callable[[Event], None],
        cancel: Flag,
        running: Sized = (),
    ) -> None:
        """`running` are the children that share the cores. Each answer tells this one how many."""
        self._running = running
        self._request: Request[Result] = request
        self._child, self._on_event, self._cancel = child, on_event, cancel
        self._limits, self._group = request.limits, Group(child.pid)
        self._lines, self._inbox = OutputLines(request.limits.log_characters), Inbox(request)
        self._gate: Gate | None = None
        self._has_entered = self._has_filled_the_disk = self._has_told_of_no_room = False
        self._draft, self._position = Report(), StageStarted(stage="inspect", round=1)
        self._started = self._stage_started = time.monotonic()
        os.set_blocking(child.output, False)

    def run(self) -> Result | CutShort:
        """When this returns, the job's processes have been killed. Raises DiskFull."""
        ending = self._to_its_end()
        if self._ran_out_of_room(ending):
            raise disk.DiskFull(self._request.folder)
        return ending

    def _ran_out_of_room(self, ending: Result | CutShort) -> bool:
        """Libraries hide a failed write or misname it, so no result from a full disk stands.

        A job may remove its files before the next look at the disk, so its own words count too.
        """
        if isinstance(ending, Report | Inspection):
            failed_in = ending.failure.stage if ending.failure else None
            words = ending.failure.model_dump_json() if ending.failure else ""
        elif isinstance(ending, CutShort) and ending.refusal:
            failed_in, words = ending.stage, ""
        else:
            return False
        is_told = self._has_told_of_no_room or disk.tells_of_no_room(words, self._request.folder)
        is_cramped = failed_in == "build" and self._has_no_room_to_build()
        return self._has_filled_the_disk or is_cramped or (failed_in is not None and is_told)

    def _has_no_room_to_build(self) -> bool:
        """What is built is about as large as its ONNX file. QNN removes it, and gives no cause."""
        folder, size = self._request.folder, 0
        for name in ("model.onnx", "model.onnx.data"):
            with suppress(OSError):
                size += (folder / name).lstat().st_size
        return disk.is_full(folder, size)

    def _to_its_end(self) -> Result | CutShort:
        child = self._child
        with suppress(OSError):  # a child that is dead already is noticed below
            child.channel.sendall(self._request.model_dump_json().encode() + b"\n")
        with selectors.PollSelector() as selector:
            for source in (child.leash, child.channel, child.output):
                selector.register(source, selectors.EVENT_READ)
            try:
                return self._watch(selector)
            except Refusal as refusal:
                return self._cut_short(refusal)
            finally:
                self._stop()
                if self._gate:
                    self._gate.close()

    def _watch(self, selector: selectors.BaseSelector) -> Result | CutShort:
        child, next_tick = self._child, 0.0
        while not self._cancel.is_set():
            ready = {key.fileobj for key, _ in selector.select(_TICK_SECONDS)}
            self._has_filled_the_disk |= disk.is_full(self._request.folder)
            if child.output in ready and not self._read_output():
                selector.unregister(child.output)
            if self._gate and self._gate in ready and not self._gate.answer():
                selector.unregister(self._gate)
            if child.channel in ready and not self._has_entered:
                self._take_gate(selector)
            elif child.channel in ready:
                if not (data := _receive(child.channel, 1024**2)):
                    selector.unregister(child.channel)
                elif finished := self._read_message(data):
                    return finished.result
            elif child.leash in ready:
                self._read_output()
                raise self._crash(_receive(child.leash, 32))
            if time.monotonic() >= next_tick:
                next_tick = time.monotonic() + _TICK_SECONDS
                self._pass_on_lines(everything=False)
                self._check_limits()
        return self._cut_short(None)

    def _take_gate(self, selector: selectors.BaseSelector) -> None:
        """The child's first byte, which it sends before it touches the model."""
        self._has_entered = True
        with suppress(ConnectionError):
            for listener in socket.recv_fds(self._child.channel, 1, 1)[1]:
                os.set_inheritable(listener, False)
                self._gate = Gate(
                    listener,
                    self._group,
                    lambda: self._check_threads(self._group.usage().threads + 1),
                )
                selector.register(self._gate, selectors.EVENT_READ)

    def _read_output(self) -> bool:
        try:
            data = os.read(self._child.output, _PIPE_BYTES)
        except BlockingIOError:
            return True
        self._lines.add(data)
        return bool(data)

    def _pass_on_lines(self, *, everything: bool) -> None:
        at = self._position
        if text := self._lines.take(at.stage, everything=everything):
            self._has_told_of_no_room |= disk.tells_of_no_room(text, self._request.folder)
            self._on_event(Logged(stage=at.stage, round=at.round, text=text))

    def _read_message(self, data: bytes) -> Finished[Result] | None:
        try:
            if (message := self._inbox.add(data)) is None:
                return None
        except ValueError as error:
            raise self._crashed(str(error)) from error
        self._read_output()
        with suppress(OSError):
            self._child.channel.send(bytes([min(len(self._running), 255)]), socket.MSG_DONTWAIT)
        self._pass_on_lines(everything=True)
        if isinstance(message, Finished):
            return message
        if isinstance(message, Draft):
            self._draft = message.report
            return None
        if isinstance(message, StageStarted):
            self._position, self._stage_started = message, time.monotonic()
        self._on_event(message)
        return None

    def _check_limits(self) -> None:
        limits = self._limits
        if time.monotonic() - self._started > limits.seconds:
            raise Refusal(
                Code.TIMED_OUT,
                f"The job passed its time limit of {limits.seconds:g} s, and was stopped.",
                "A builder can take very long over a long chain of small steps, such as an "
                "unrolled loop."
                if self._position.stage == "build"
                else "Check that the model's loops end on random inputs, or set `low` and `high`.",
                "If it is only slow, lower max_shape or raise MODELKILN_JOB_SECONDS.",
            )
        if (usage := self._group.usage()).has_more_memory_than(limits.memory):
            raise out_of_memory(
                f"The job passed its memory limit of {limits.memory / 1e9:.3g} GB, and was stopped."
            )
        self._check_threads(usage.threads)

    def _check_threads(self, count: int) -> None:
        if count > (most := self._limits.processes):
            cause = f"The job passed its limit of {most:,} processes and threads, and was stopped."
            raise too_large(cause, "JOB_PROCESSES", "OMP_NUM_THREADS sets how many torch starts.")

    def _crash(self, reply: bytes) -> Refusal:
        if not reply:
            return Refusal(
                Code.WORKER_LOST,
                "The converter's own process was killed, and the model's ended with it.",
                "See the kernel's log for a lack of memory. Then convert the model again.",
            )
        status = int(reply)
        if status == -signal.SIGKILL:
            return out_of_memory(
                "The system killed the job's process (SIGKILL), as it does when memory runs out."
            )
        if status == -signal.SIGXFSZ:
            return file_too_large(self._limits.file_bytes)
        if status < 0:
            return self._crashed(f"died of signal {-status} ({signal.strsignal(-status)})")
        return self._crashed(f"exited with status {status}")

    def _crashed(self, how: str) -> Refusal:
        return Refusal(
            Code.CRASHED,
            f"The process that ran the model {how} during `{self._position.stage}`.",
            "The end of the stage's log shows what native code printed, and where it was called.",
            "The same model in another form (scripted, traced or .pt2) takes another path.",
            detail=self._lines.tail or None,
        )

    def _stop(self) -> None:
        with suppress(OSError):
            self._child.leash.shutdown(socket.SHUT_WR)
        _receive(self._child.leash, 32)  # it has stopped writing files once this returns

    def _cut_short(self, refusal: Refusal | None) -> CutShort:
        self._stop()
        self._read_output()
        self._pass_on_lines(everything=True)
        seconds = round(time.monotonic() - self._stage_started, 3)
        return CutShort(self._draft, self._position.stage, self._position.round, seconds, refusal)


def _receive(source: socket.socket, size: int) -> bytes:
    try:
        return source.recv(size)
    except ConnectionError:
        return b""
