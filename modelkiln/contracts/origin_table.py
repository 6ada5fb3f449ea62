"""The dump that leads from each node of model.onnx to its line. Imports no ONNX.

It has one JSON object a line, so what is left of a dump that was cut can still be read. The first
gives the size of the model.onnx that it describes, and each other one a chain of calls.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from pydantic import ValidationError

from modelkiln.contracts.frames import Frame
from modelkiln.contracts.places import Frozen

STAGE, NAME = "verify", "origins.jsonl"


class Node(Frozen):
    name: str
    module: str | None = None
    op: str | None = None
    replaces: str | None = None


class Row(Frozen):
    stack: tuple[Frame, ...]
    """Innermost first."""
    nodes: list[Node]


class _Header(Frozen):
    model_bytes: int


def as_text(rows: Iterable[Row], model_bytes: int) -> str:
    lines = (_Header(model_bytes=model_bytes), *rows)
    return "".join(f"{json.dumps(line.model_dump(exclude_none=True))}\n" for line in lines)


def rows_for(model_bytes: int, dumps: Iterable[str]) -> list[Row]:
    """Reads the first dump that is of this model.onnx. A job has one for each that it published."""
    for text in dumps:
        header, *lines = text.split("\n")
        with suppress(ValidationError):
            if _Header.model_validate_json(header).model_bytes == model_bytes:
                return list(_readable(lines))
    return []


def _readable(lines: Iterable[str]) -> Iterator[Row]:
    for line in lines:
        with suppress(ValidationError):
            yield Row.model_validate_json(line)


def files_in(folder: Path) -> list[Path]:
    """The tables in a folder that `modelkiln convert` wrote, the last round's first."""
    files = filter(Path.is_file, folder.glob(f"dumps/*{NAME}"))
    return sorted(files, key=lambda file: (len(file.name), file.name), reverse=True)
