"""Finds the user's own line in the text that TorchScript keeps about its source."""

from __future__ import annotations

import re
from collections.abc import Iterable

from modelkiln.contracts.report import Location

_SCRIPT_FRAME = re.compile(r'^ *File "(?P<file>[^"\n]+)", line (?P<line>\d+)', re.MULTILINE)
_TRACE_FRAME = re.compile(r"^(?P<file>[^\n]+)\((?P<line>\d+)\): [\w<>]+$", re.MULTILINE)
_INSTALLED = re.compile(r".*[/\\](?:site|dist)-packages[/\\]")
_LIBRARY = re.compile(r"torch(?:vision|audio)?[/\\]")
_LIBRARY_CHECKOUT = re.compile(
    r"[/\\](?:torch[/\\](?:nn|jit|ao|functional|_)|torchvision[/\\](?:ops|models|transforms))"
)


def is_library(file: str) -> bool:
    if installed := _INSTALLED.match(file):
        return bool(_LIBRARY.match(file, installed.end()))
    return bool(_LIBRARY_CHECKOUT.search(file))


def is_traced(source_range: str) -> bool:
    return bool(_TRACE_FRAME.match(source_range))


def frames(text: str) -> list[Location]:
    """The original frames in a node's source range or an interpreter error, innermost first."""
    if "Traceback of TorchScript" in text:
        text = text.partition("original code (most recent call last):\n")[2]
    text = text.partition('Serialized   File "')[0]
    found = [
        Location(file=frame["file"], line=int(frame["line"]))
        for frame in _TRACE_FRAME.finditer(text)
    ]
    scripted = list(_SCRIPT_FRAME.finditer(text))
    ends = [frame.start() for frame in scripted[1:]] + [len(text)]
    for frame, end in reversed(list(zip(scripted, ends, strict=False))):
        source = _marked_line(text[frame.end() : end])
        found.append(Location(file=frame["file"], line=int(frame["line"]), source=source))
    return found


def users_line(candidates: Iterable[Location], module: str | None = None) -> Location | None:
    """The first of the frames that is not inside torch or torchvision."""
    for frame in candidates:
        if frame.file and not frame.file.startswith("code/") and not is_library(frame.file):
            return frame.model_copy(update={"module": module or None})
    return None


def _marked_line(excerpt: str) -> str | None:
    lines = excerpt.splitlines()
    for above, line in zip(lines, lines[1:], strict=False):  # noqa: RUF007
        if line.lstrip().startswith("~"):
            return above.strip()
    return None
