"""Gives a job's paths other names where they are not UTF-8, which torch and ONNX cannot open."""

from __future__ import annotations

import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

from modelkiln.archive.sidecars import named_beside
from modelkiln.contracts.requests import Request


def with_folders_aliased(request: Request) -> Request:
    """The aliases last as long as this process."""
    folder, cache, job = _alias(request.folder), request.timing_cache, request.downloaded
    places = {"folder": folder, "timing_cache": cache and folder / cache.name}
    if job:
        places |= {"downloaded": (job := _alias(job)), "model": job / request.model.name}
    return request.model_copy(update=places)


def with_model_copied(request: Request) -> Request:
    """A link would not do, since the ONNX libraries refuse one. Call this once confined."""
    if _is_text(model := request.model):
        return request
    spare = Path(tempfile.mkdtemp(dir=request.folder))
    for file in named_beside(model) if request.sidecars else ():
        copy = spare / file.relative_to(model.parent.resolve())
        copy.parent.mkdir(parents=True, exist_ok=True)
        with suppress(PermissionError):  # it is closed to the job, which then finds it missing
            shutil.copyfile(file, copy)
    name = model.name.encode(errors="replace").decode()
    return request.model_copy(update={"model": shutil.copyfile(model, spare / name)})


def _alias(folder: Path) -> Path:
    if _is_text(folder):
        return folder
    return Path(f"/proc/{os.getpid()}/fd/{os.open(folder, os.O_PATH)}")


def _is_text(path: Path) -> bool:
    return not any("\ud800" <= character <= "\udfff" for character in str(path))
