"""Shows the stages as they go, on standard error: live on a terminal, plain lines in a pipe."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console, RenderableType
from rich.live import Live
from rich.spinner import Spinner
from rich.table import Table
from rich.text import Text

from modelkiln.contracts.events import Event, StageEnded, StageStarted
from modelkiln.contracts.report import STAGES
from modelkiln.render.lines import printable

_MARKS = {"succeeded": ("✓", "green"), "failed": ("✗", "red"), "skipped": ("-", "yellow")}


@contextmanager
def progress_for(*, quiet: bool) -> Iterator[Callable[[Event], None]]:
    if quiet:
        yield lambda event: None
    elif not sys.stderr.isatty():
        yield _print_line
    else:
        board = _Board()
        with Live(board, console=Console(stderr=True), refresh_per_second=10):
            yield board.update


def _outcome(event: StageEnded) -> str:
    if event.status == "skipped":
        return f"skipped: {printable(event.reason or '')}"
    return f"{event.status} in {event.seconds:.1f} s"


def _print_line(event: Event) -> None:
    if isinstance(event, StageEnded):
        print(f"{event.stage:9} {_outcome(event)}", file=sys.stderr, flush=True)


class _Board:
    def __init__(self) -> None:
        self._latest: dict[str, StageStarted | StageEnded] = {}
        self._spinner = Spinner("dots")

    def update(self, event: Event) -> None:
        if isinstance(event, StageStarted | StageEnded):
            self._latest[event.stage] = event

    def __rich__(self) -> RenderableType:
        table = Table.grid(padding=(0, 1))
        if not self._latest:
            table.add_row(self._spinner, Text("loading torch", "dim"))
            return table
        for stage in STAGES:
            event = self._latest.get(stage)
            if isinstance(event, StageEnded):
                table.add_row(Text(*_MARKS[event.status]), stage, Text(_outcome(event), "dim"))
            else:
                table.add_row(self._spinner if event else "", Text(stage, "" if event else "dim"))
        return table
