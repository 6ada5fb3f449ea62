"""A report as text for a person, in the manner of rustc."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from modelkiln.contracts.report import Report
from modelkiln.render import diagnostics
from modelkiln.render.diagnostics import Diagnostic, Severity
from modelkiln.render.excerpts import excerpts, labelled, margin
from modelkiln.render.lines import Line, joined

_STYLES: dict[Severity, str] = {
    "error": "bold red",
    "warning": "bold yellow",
    "repair": "bold cyan",
}


def render(report: Report, *, colour: bool = False, folder: Path = Path()) -> str:
    """`folder` is where the artifacts are."""
    # The errors come last, where they stay on the screen.
    found = [*diagnostics.findings(report), *diagnostics.errors(report)]
    lines = [line for diagnostic in found for line in (*lines_of(diagnostic), [])]
    lines.append([(diagnostics.verdict(report), "bold")])
    if pointer := diagnostics.pointer(found):
        lines.append([pointer])
    lines += [[sentence] for sentence in diagnostics.assurances(report)]
    lines += [[f"{folder / item.name} ({item.bytes:,} bytes)"] for item in report.artifacts]
    return joined(lines, colour)


def lines_of(diagnostic: Diagnostic) -> Iterator[Line]:
    style, pad = _STYLES[diagnostic.severity], margin(diagnostic)
    title = f"{diagnostic.severity}[{diagnostic.code}]"
    yield [(title, style), (f": {diagnostic.message}", "bold")]
    yield from excerpts(diagnostic, style)
    for note in diagnostic.notes:
        yield labelled(pad, "note", note)
    for hint in diagnostic.hints:
        first, *rest = hint.strip("\n").split("\n")
        yield labelled(pad, "help", first)
        yield from ([f"{pad}{' ' * len(' = help: ')}{line}"] for line in rest)
