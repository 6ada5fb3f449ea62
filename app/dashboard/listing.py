"""A long text, a page at a time. A page is small enough for any browser, whatever the text."""

from __future__ import annotations

import re
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from markupsafe import Markup

from app.dashboard.highlighter import Language, highlighted_lines
from app.dashboard.prose import marked

PAGE_LINES = 1000
LONGEST_LINE = 2000
_PAGE_CHARACTERS = 120_000
_MATCHES_A_PAGE = 200
_AROUND_A_MATCH = 200


@dataclass(frozen=True)
class Line:
    number: int
    html: Markup
    cut: int = 0
    """How many of its characters are not shown."""


@dataclass(frozen=True)
class Listing:
    lines: list[Line]
    total: int
    """Of the text's lines, or of those that match."""
    earlier: int | None
    later: int | None
    """A line of the neighbouring page, if there is one."""


def split(text: str) -> list[str]:
    """Only at newlines, so that the numbers are those of an editor."""
    return text.removesuffix("\n").split("\n") if text else []


def page_starts(lengths: Iterable[int]) -> list[int]:
    starts, characters = [0], 0
    for index, length in enumerate(lengths):
        if index - starts[-1] >= PAGE_LINES or characters > _PAGE_CHARACTERS:
            starts.append(index)
            characters = 0
        characters += min(length, LONGEST_LINE)
    return starts


def around(lines: Sequence[str], number: int, language: Language) -> Listing:
    """The page that has this line, or the last one."""
    bounds = [*page_starts(map(len, lines)), len(lines)]
    page = bisect_right(bounds, number - 1, hi=len(bounds) - 1) - 1
    start, end = bounds[page], bounds[page + 1]
    shown = highlighted_lines([line[:LONGEST_LINE] for line in lines[start:end]], language)
    return Listing(
        [
            Line(index + 1, html, max(len(lines[index]) - LONGEST_LINE, 0))
            for index, html in enumerate(shown, start)
        ],
        len(lines),
        bounds[page - 1] + 1 if page else None,
        end + 1 if end < len(lines) else None,
    )


def search(lines: Sequence[str], wanted: str, number: int) -> Listing:
    """The lines that contain `wanted` in either case, from this line on."""
    pattern = re.compile(re.escape(wanted), re.IGNORECASE)
    matching = [index + 1 for index, line in enumerate(lines) if pattern.search(line)]
    start = bisect_right(matching, number - 1)
    end = start + _MATCHES_A_PAGE
    return Listing(
        [_excerpt(found, lines[found - 1], pattern) for found in matching[start:end]],
        len(matching),
        matching[max(start - _MATCHES_A_PAGE, 0)] if start else None,
        matching[end] if end < len(matching) else None,
    )


def _excerpt(number: int, line: str, pattern: re.Pattern[str]) -> Line:
    start, end = next(pattern.finditer(line)).span()
    left = max(start - _AROUND_A_MATCH, 0)
    text = line[left : end + _AROUND_A_MATCH]
    html = marked(text, (start - left, end - left))
    return Line(number, Markup("…") + html if left else html, len(line) - left - len(text))
