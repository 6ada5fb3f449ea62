"""Tries each installed library in a child of its own, so that no job meets a bad one.

One that raises, aborts or takes too long is left out. Jobs that do not need it still run.
"""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

from modelkiln.contracts.codes import Code
from modelkiln.contracts.plugins import Library
from modelkiln.sandbox.launcher import WarmParentError
from modelkiln.sandbox.supervision import CutShort

log = logging.getLogger(__name__)

Survey = Callable[[Path, Mapping[Path, Library]], Library | CutShort]
"""Loads one library after others, in a child."""

_STACK = "Fatal Python error"
_MOST_CHARACTERS = 300


class Libraries:
    """Safe to share between threads."""

    def __init__(self, places: Iterable[Path | str]) -> None:
        """Each place is a file, or a folder of .so and .py files."""
        self._places = [Path(place).expanduser().absolute() for place in places]
        self._lock = threading.Lock()
        self._stamps: dict[Path, object] = {}
        self._found: dict[Path, Library] = {}

    def surveyed(self, survey: Survey) -> dict[Path, Library]:
        """The survey is made again when a file has changed."""
        with self._lock:
            stamps = {file: _stamp(file) for file in self._files()}
            if stamps != self._stamps:
                found: dict[Path, Library] = {}
                for file, stamp in stamps.items():
                    found[file] = _library(file, survey(file, found) if stamp else None)
                    if error := found[file].error:
                        log.warning("The library %s does not load: %s", file, error)
                self._stamps, self._found = stamps, found
            return self._found

    def _files(self) -> Iterator[Path]:
        for place in self._places:
            if place.is_dir():
                yield from sorted([*place.glob("[!.]*.so"), *place.glob("[!.]*.py")])
            else:
                yield place


def _stamp(file: Path) -> object:
    try:
        found = file.stat()
    except OSError:
        return None
    return found.st_ino, found.st_size, found.st_ctime_ns


def _library(file: Path, ending: Library | CutShort | None) -> Library:
    if ending is None:
        return Library(name=file.name, error="there is no such file")
    if isinstance(ending, Library):
        return ending
    assert ending.refusal is not None
    if ending.refusal.code == Code.WORKER_LOST:  # no verdict on the library, so none is kept
        raise WarmParentError(ending.refusal.cause)
    if ending.refusal.code != Code.CRASHED:
        return Library(name=file.name, error=ending.refusal.cause.replace("The job", "Loading it"))
    printed = (ending.refusal.detail or "").partition(_STACK)[0]
    said = " ".join(printed.split())[-_MOST_CHARACTERS:].replace(f"{file.parent}/", "")
    how = ending.refusal.cause.partition("the model ")[2].rpartition(" during ")[0]
    return Library(name=file.name, error=f"the process {how}{f', after: {said}' if said else ''}")
