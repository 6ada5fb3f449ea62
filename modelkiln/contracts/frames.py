"""Finds the user's own line in the text that TorchScript keeps about its source."""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import cache, lru_cache
from itertools import pairwise
from typing import NamedTuple

from modelkiln.contracts.report import Call, Location

NO_FILE = "<string>"

_SCRIPT_FRAME = re.compile(r'^(?:Serialized)? *File "([^"\n]+)", line (\d+)', re.MULTILINE)
_TRACE_FRAME = re.compile(r"^([^\n]+)\((\d+)\): [\w<>]+$", re.MULTILINE)
_INSTALLED = re.compile(r".*[/\\](?:site|dist)-packages[/\\]|code/__torch__/")
_LIBRARY = re.compile(r"torch(?:vision|audio)?[/\\]")
_LIBRARY_CHECKOUT = re.compile(
    r"[/\\](?:torch[/\\](?:nn|jit|ao|functional|_)|torchvision[/\\](?:ops|models|transforms))"
)
_TRACER = re.compile(r"torch[/\\]jit[/\\](?:_trace|__init__)\.py$")
_PLUMBING = re.compile(r"torch[/\\](?:nn[/\\]modules[/\\]module|_jit_internal|_ops)\.py$")
_MOST_CHARACTERS = 500


class Frame(NamedTuple):
    file: str
    line: int
    source: str | None = None
    span: tuple[int, int] | None = None

    @property
    def archived(self) -> bool:
        return self.file.startswith("code/")


@cache
def is_library(file: str) -> bool:
    if installed := _INSTALLED.match(file):
        return bool(_LIBRARY.match(file, installed.end()))
    return bool(_LIBRARY_CHECKOUT.search(file))


def is_traced(source_range: str) -> bool:
    return bool(_TRACE_FRAME.match(source_range))


def frames(text: str) -> list[Frame]:
    """Those of a node's source range, an interpreter error or a Python stack, innermost first.

    They are the original ones, or with no debug records those of the code in the archive.
    """
    text = text.rpartition("(most recent call last):\n")[2].partition('Serialized   File "')[0]
    if not is_traced(text):
        return [frame for frame in _with_text(text) if not _PLUMBING.search(frame.file)]
    found = []
    for line in text.splitlines():
        frame, is_tracer = _traced_frame(line)
        if is_tracer:  # what lies beyond it is the script that made the trace
            break
        if frame:
            found.append(frame)
    return found


@cache
def _traced_frame(line: str) -> tuple[Frame | None, bool]:
    """Every node of a trace has its whole stack, so the same lines come again and again."""
    if not (match := _TRACE_FRAME.match(line)) or _PLUMBING.search(match[1]):
        return None, False
    return Frame(match[1], int(match[2])), bool(_TRACER.search(match[1]))


def archived_frames(text: str) -> list[Frame]:
    """The places in the archive's own code, which tell apart the nodes of one original line."""
    return [frame for frame in _with_text(text) if frame.archived]


@lru_cache(maxsize=4096)
def _with_text(text: str) -> Sequence[Frame]:
    _, *parts = _SCRIPT_FRAME.split(text)
    triples = zip(parts[::3], parts[1::3], parts[2::3], strict=True)
    return [Frame(file, int(line), *_marked(excerpt)) for file, line, excerpt in triples][::-1]


def _marked(excerpt: str) -> tuple[str | None, tuple[int, int] | None]:
    """Python's own stacks, as a .pt2 keeps them, have one line and no mark."""
    lines = excerpt.splitlines()[1:]
    for above, mark in pairwise(lines):
        if mark.lstrip().startswith("~") and not mark.strip("~ ").removeprefix("<--- HERE"):
            source = above.strip()[:_MOST_CHARACTERS]
            start = max(mark.index("~") - len(above) + len(above.lstrip()), 0)
            end = min(start + mark.count("~"), len(source))
            return source, (start, end) if start < end else None
    return (lines[0].strip()[:_MOST_CHARACTERS] or None) if lines else None, None


def users_line(chain: Sequence[Frame], module: str | None = None) -> Location | None:
    """The innermost frame that is not inside torch or torchvision."""
    own = [frame for frame in chain if not is_library(frame.file)]
    if not own:
        return None
    frame = min(own, key=lambda frame: (frame.file == NO_FILE, frame.archived))
    return Location(
        **frame._asdict(), module=module or None, archived=frame.archived, calls=_calls(chain)
    )


def locate(chain: Sequence[Frame], module: str | None = None) -> Location | None:
    """The user's line; in a model that is all library code, the module and the chain alone."""
    if place := users_line(chain, module):
        return place
    return Location(module=module or None, calls=_calls(chain)) if chain or module else None


def _calls(chain: Sequence[Frame]) -> tuple[Call, ...]:
    return tuple(
        Call(file=file, line=line, source=source, library=is_library(file))
        for file, line, source, _ in reversed(chain)
    )
