"""Tells the caller what an archive is before it is loaded, which may kill the child."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from pathlib import Path

from modelkiln.contracts.events import Draft
from modelkiln.contracts.report import ArchiveInfo, Report

EMIT: ContextVar[Callable[[Draft], None]] = ContextVar("emit")
"""Set for an inspection. In a conversion, the journal sends the draft."""


def leave(archive: ArchiveInfo, _folder: Path) -> None:
    if emit := EMIT.get(None):
        emit(Draft(report=Report(archive=archive)))
