"""Packs the folder of a Hugging Face model. Its other files, such as other formats, stay here."""

from __future__ import annotations

import json
import tarfile
from pathlib import Path

_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"
_NAMED = ("config.json", "preprocessor_config.json", "adapter_config.json", _WEIGHTS, _INDEX)


def packed(model: Path, folder: Path) -> Path:
    """Writes a tar in `folder`. It has no dates, so that an idempotency key fits it again."""
    names = set(_NAMED)
    if (model / _INDEX).is_file() and not (model / _WEIGHTS).is_file():
        names |= _shards(model)
    files = [file for file in sorted(model.iterdir()) if file.name in names and file.is_file()]
    if not files:
        raise ValueError(f"{model} is a folder, and has no Hugging Face config.json.")
    with tarfile.open(path := folder / f"{model.absolute().name}.tar", "w") as archive:
        for file in files:
            entry = tarfile.TarInfo(file.name)
            entry.size = file.stat().st_size
            with file.open("rb") as content:
                archive.addfile(entry, content)
    return path


def _shards(model: Path) -> set[str]:
    try:
        return set(json.loads((model / _INDEX).read_bytes())["weight_map"].values())
    except (ValueError, LookupError, TypeError, AttributeError):  # the service says what is wrong
        return set()
