"""Writes a copy of an archive with some members replaced, added or left out."""

from __future__ import annotations

import shutil
import zipfile
from collections.abc import Mapping
from pathlib import Path


def copy_with(
    archive: zipfile.ZipFile, replaced: Mapping[str, bytes | None], destination: Path
) -> Path:
    with zipfile.ZipFile(destination, "w") as copy:
        for info in archive.infolist():
            if info.filename in replaced:
                continue
            with archive.open(info) as old, copy.open(info.filename, "w", force_zip64=True) as new:
                shutil.copyfileobj(old, new, 1024 * 1024)
        for name, content in replaced.items():
            if content is not None:
                copy.writestr(name, content)
    return destination
