"""Which files beside an ONNX file may be read as its external data."""

from __future__ import annotations

import mmap
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from modelkiln.archive.kind import ZIP_MAGIC

_KEY = b"\x0a\x08location\x12"
"""How protobuf starts the entry that names a tensor's file."""
_EXTERNAL_DATA = b"\x6a"
"""The tag before that entry's length. A key of the metadata can have the same name."""
_MOST_NAMES = 100_000
NOWHERE = Path("/dev/null/upload/model.onnx")
"""Judges a name without a look at the files beside the model."""


def is_allowed(location: str, model: Path) -> bool:
    """In the model's folder and not hidden, since a model may well lie in a home directory.

    A model that is a link also has the folder of its real file, as in Hugging Face's cache.
    """
    if "\0" in location or Path(location).is_absolute() or ".." in Path(location).parts:
        return False
    file, folder, real = (
        Path(os.path.realpath(path)) for path in (model.parent / location, model.parent, model)
    )
    if file.parent == real.parent:
        folder = real.parent
    return file.is_relative_to(folder) and not any(
        part.startswith(".") for part in file.relative_to(folder).parts
    )


def named_beside(model: Path) -> list[Path]:
    """Found by a search for bytes, since this runs before the child is confined."""
    folder, found = model.parent.resolve(), []
    for location in set(_locations(model)):
        with suppress(OSError, ValueError):
            if is_allowed(location, model) and (folder / location).is_file():
                found.append(folder / location)
    return found


def named_in(model: Path) -> list[str]:
    """Gives the allowed names of its external data, with no look at the files beside it."""
    names = (name for name in set(_locations(model)) if name and name.isprintable())
    return sorted(name for name in names if is_allowed(name, NOWHERE))


def _locations(model: Path) -> Iterator[str]:
    with suppress(OSError, ValueError), model.open("rb") as file:
        if file.read(4) in ZIP_MAGIC:
            return
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            start = 0
            for _ in range(_MOST_NAMES):
                if (start := data.find(_KEY, start)) < 0:
                    return
                is_a_tensors = _EXTERNAL_DATA in data[max(start - 3, 0) : start - 1]
                start += len(_KEY)
                low, high = data[start : start + 2]
                size, first = (low, start + 1) if low < 128 else (low - 128 + high * 128, start + 2)
                if is_a_tensors:
                    yield os.fsdecode(data[first : first + size])
