"""Shows a job's progress: a bar on a terminal, and a line for each step in a log."""

from __future__ import annotations

import logging
import os
import threading
import time
from typing import TextIO

from modelkiln_client import text
from modelkiln_client.retrying import log
from modelkiln_client.values import Event, Transfer

_STAGES = ("inspect", "export", "optimize", "verify", "build", "validate")
_CELLS = 24
_FRAME_SECONDS = 0.1


class Progress(logging.Handler):
    """It takes the client's log too, so that a notice of a retry does not land inside the bar."""

    def __init__(self, stream: TextIO, *, quiet: bool = False, logs: bool = False) -> None:
        super().__init__()
        self._stream, self._quiet, self._logs = stream, quiet, logs
        self._live = not quiet and stream.isatty() and os.environ.get("TERM") != "dumb"
        self._share, self._label, self._shown = 0.0, "", ""
        self._started = time.monotonic()
        self._drawing, self._ended = threading.RLock(), threading.Event()
        self._clock = threading.Thread(target=self._tick, daemon=True)

    def __enter__(self) -> Progress:
        log.addHandler(self)
        if self._live:
            self._clock.start()
        return self

    def __exit__(self, *_: object) -> None:
        log.removeHandler(self)
        self._ended.set()
        if self._live:
            self._clock.join()
            self._draw("")

    def emit(self, record: logging.LogRecord) -> None:
        self.say(record.getMessage())

    def say(self, line: str) -> None:
        if not self._quiet:
            with self._drawing:
                self._draw("")
                print(text.line(line), file=self._stream, flush=True)
                self._draw(self._bar())

    def on_transfer(self, transfer: Transfer) -> None:
        self._share = transfer.done / max(transfer.total, 1)
        self._label = f"{transfer.direction} {transfer.name}"
        if transfer.done == transfer.total:
            self.say(f"{transfer.direction:9} {transfer.name} ({transfer.total:,} bytes)")

    def on_event(self, event: Event) -> None:
        stage, status = str(event.data.get("stage")), str(event.data.get("status"))
        if event.type == "log" and self._logs:
            for line in str(event.data.get("text")).rstrip("\n").split("\n"):
                self.say(f"{stage:9} | {line.expandtabs(4)}")
        elif event.type == "status" and status == "queued":
            self._share, self._label = 0, "waiting for a worker"
            self.say("queued")
        elif event.type == "stage":
            if stage in _STAGES:
                self._share = (_STAGES.index(stage) + (status != "running")) / len(_STAGES)
            self._label = stage
            if status != "running":
                note = event.data.get("reason") or f"{event.data.get('seconds', 0):.1f} s"
                self.say(f"{stage:9} {status:9} {note}")

    def _tick(self) -> None:
        while not self._ended.wait(_FRAME_SECONDS):
            self._draw(self._bar())

    def _bar(self) -> str:
        if not (self._live and self._label):
            return ""
        minutes, seconds = divmod(int(time.monotonic() - self._started), 60)
        cells = "#" * int(self._share * _CELLS)
        bar = f"[{cells:-<{_CELLS}}] {self._share:4.0%} {minutes}:{seconds:02} {self._label}"
        # A line that wraps cannot be drawn over, and only ASCII is sure to take one column each.
        columns = os.get_terminal_size(self._stream.fileno()).columns or 80
        return text.line(bar).encode("ascii", "replace").decode()[: columns - 1]

    def _draw(self, bar: str) -> None:
        with self._drawing:
            if bar != self._shown:
                self._stream.write(f"\r{bar:{len(self._shown)}}\r")
                self._stream.flush()
                self._shown = bar
