"""The places of a diagnostic as rustc draws them, each with its line underlined."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from rich.cells import cell_len

from modelkiln.contracts.report import Call, Location
from modelkiln.render.diagnostics import Diagnostic
from modelkiln.render.lines import Line, counted, printable

GUTTER = "bold blue"
_MOST_DRAWN = 3
_MOST_LISTED = 20
_ARCHIVED = "The file has no original source, so the archived code is torch's rewording of it."
_INSTALLED = re.compile(r".*[/\\](?:site|dist)-packages[/\\]")


def margin(diagnostic: Diagnostic) -> str:
    """As wide as the longest line number."""
    drawn = diagnostic.places[:_MOST_DRAWN]
    return " " * max((len(str(place.line or 0)) for place in drawn), default=1)


def excerpts(diagnostic: Diagnostic, style: str = "") -> Iterator[Line]:
    pad, places, drawn = margin(diagnostic), diagnostic.places, set()
    for index, place in enumerate(places[:_MOST_LISTED]):
        yield [(f"{pad}{':::' if index else '-->'} ", GUTTER), _title(place)]
        # One line serves every instance of a module, and is worth reading once.
        line = (place.file, place.line, place.source, place.span)
        if place.source and index < _MOST_DRAWN and line not in drawn:
            drawn.add(line)
            yield from _underlined(place, pad, None if index else diagnostic.op, style)
        if index == 0 and _adds_to(place):
            yield labelled(pad, "calls", "outermost first")
            yield from _chain(place.calls, pad)
    if len(places) > _MOST_LISTED:
        rest = counted(len(places) - _MOST_LISTED, "more place")
        yield [(f"{pad}::: ", GUTTER), f"and {rest}, which the JSON report lists"]
    if any(place.archived for place in places):
        yield labelled(pad, "note", _ARCHIVED)


def labelled(pad: str, label: str, text: str) -> Line:
    return [(f"{pad} = ", GUTTER), (f"{label}:", "bold"), f" {text}"]


def _title(place: Location) -> str:
    parts = [
        place.file and _position(place.file, place.line),
        place.archived and "archived code",
        place.module and f"in module {place.module}",
        place.node and f"node '{place.node}'",
    ]
    return ", ".join(str(part) for part in parts if part) or "in the model"


def _position(file: str, line: int | None) -> str:
    return file if line is None else f"{file}:{line}"


def _underlined(place: Location, pad: str, label: str | None, style: str) -> Iterator[Line]:
    source = (place.source or "").replace("\t", " ")
    start, end = place.span or (0, 0)
    if not 0 <= start < min(end, len(source)):
        start, end = len(source) - len(source.lstrip()), len(source.rstrip())
    # In columns, since an escape is spelt out and some characters take two.
    before, width = (cell_len(printable(part)) for part in (source[:start], source[start:end]))
    marks = "^" * max(width, 1) + (f" {label}" if label else "")
    yield [(f"{pad} |", GUTTER)]
    yield [(f"{place.line or '':>{len(pad)}} | ", GUTTER), source]
    yield [(f"{pad} | ", GUTTER), " " * before, (marks, style)]


def _adds_to(place: Location) -> bool:
    return any((call.file, call.line) != (place.file, place.line) for call in place.calls)


def _chain(calls: Sequence[Call], pad: str) -> Iterator[Line]:
    for call in calls:
        file = call.file or "unknown"
        position = _position(_INSTALLED.sub("", file) if call.library else file, call.line)
        text = f"{position}: {call.source}" if call.source else position
        yield [f"{pad}     ", (text, "dim" if call.library else "")]
