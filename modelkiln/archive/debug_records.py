"""Finds the original line of a piece of archived code, for a file that does not load."""

from __future__ import annotations

import io
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from modelkiln.archive.kind import members
from modelkiln.archive.torchscript import ShapesOnly, is_code
from modelkiln.contracts import frames
from modelkiln.contracts.frames import Frame

_MOST_CHARACTERS = 500


def original_frames(path: Path, code: str) -> list[Frame]:
    """Those of the first place that has this text, innermost first. Empty if they are lost."""
    with zipfile.ZipFile(path) as archive, suppress(Exception):  # a record may hold anything
        entries = members(archive)
        for name in filter(is_code, entries):
            if (offset := archive.read(entries[name]).find(code.encode())) >= 0:
                data = archive.read(entries[f"{name}.debug_pkl"])
                return _frames(ShapesOnly(io.BytesIO(data)).load(), offset)
    return []


def _frames(records: Any, offset: int) -> list[Frame]:
    """Newer files keep their strings in a table, and a record holds their numbers."""
    strings = None
    if records[0] == "FORMAT_WITH_STRING_TABLE":
        _, strings, records = records
    (text, file, first_line), start, _ = [r[1] for r in records if r[0] <= offset][-1]
    if strings is not None:
        text, file = "".join(strings[index] for index in text), strings[file]
    if frames.is_traced(text):
        return frames.frames(text)
    row = text.encode()[:start].count(b"\n")
    source = text.split("\n")[row].strip()[:_MOST_CHARACTERS]
    return [Frame(str(file), int(first_line) + row, source)] if file else []
