"""Hands an archive's description to the caller even if loading the archive kills the child."""

from __future__ import annotations

from pathlib import Path

from pydantic import ValidationError

from modelkiln.contracts.report import ArchiveInfo

_NAME = "archive.json"
_MOST_BYTES = 64 * 1024


def leave(archive: ArchiveInfo, folder: Path) -> None:
    (folder / _NAME).write_text(archive.model_dump_json(), encoding="utf-8")


def find(folder: Path) -> ArchiveInfo | None:
    path = folder / _NAME
    try:
        if path.is_symlink() or not path.is_file() or path.stat().st_size > _MOST_BYTES:
            return None  # a model has had the chance to replace it
        return ArchiveInfo.model_validate_json(path.read_bytes())
    except (OSError, ValidationError):
        return None
