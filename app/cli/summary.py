"""What `convert` prints at its end: the report, and where its files are."""

from __future__ import annotations

from pathlib import Path

from modelkiln.contracts.report import Report
from modelkiln.render import terminal
from modelkiln.render.lines import Line, joined


def summary(report: Report, out: Path, colour: bool = False) -> str:
    lines: list[Line] = []
    if report.failure:
        lines.append([f"The stage's log is {out / 'logs' / report.failure.stage}.log."])
    lines.append([f"The report is {out / 'report.json'}, and as Markdown {out / 'report.md'}."])
    return terminal.render(report, colour=colour, folder=out) + joined(lines)
