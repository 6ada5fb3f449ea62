"""Gives a job's paths other names where they are not UTF-8, which torch and ONNX cannot open."""

from __future__ import annotations

import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

from modelkiln.archive.sidecars import named_beside
from modelkiln.contracts.requests import AnyRequest, ConvertRequest, Upload, ValidateRequest


def with_folders_aliased(request: AnyRequest) -> AnyRequest:
    """The aliases last as long as this process."""
    places = {"folder": (folder := _alias(request.folder))}
    if isinstance(request, ConvertRequest) and request.timing_cache:
        places["timing_cache"] = folder / request.timing_cache.name
    if isinstance(request, ValidateRequest):
        places["downloaded"] = _alias(request.downloaded)
    return request.model_copy(update=places)


def openable(upload: Upload, folder: Path) -> Path:
    """Gives the model's file, or a copy in `folder`: the ONNX libraries refuse a link."""
    if _is_text(model := upload.model) or model.is_dir():
        return _alias(model)
    spare = Path(tempfile.mkdtemp(dir=folder))
    for file in named_beside(model) if upload.sidecars else ():
        copy = spare / file.relative_to(model.parent.resolve())
        copy.parent.mkdir(parents=True, exist_ok=True)
        with suppress(PermissionError):  # it is closed to the job, which then finds it missing
            shutil.copyfile(file, copy)
    return shutil.copyfile(model, spare / model.name.encode(errors="replace").decode())


def _alias(folder: Path) -> Path:
    if _is_text(folder):
        return folder
    return Path(f"/proc/{os.getpid()}/fd/{os.open(folder, os.O_PATH)}")


def _is_text(path: Path) -> bool:
    return not any("\ud800" <= character <= "\udfff" for character in str(path))
