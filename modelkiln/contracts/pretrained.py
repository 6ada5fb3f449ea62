"""Which files make up a Hugging Face model. No other file of its folder is read or sent."""

from __future__ import annotations

import json
import re
from contextlib import suppress
from pathlib import Path

CONFIG, PREPROCESSOR, ADAPTER = "config.json", "preprocessor_config.json", "adapter_config.json"
WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
NAMED = (CONFIG, PREPROCESSOR, ADAPTER, WEIGHTS, INDEX)
SHARD = re.compile(r"\w[\w.-]{0,200}\.safetensors", re.ASCII)


def shards_in(folder: Path) -> list[str]:
    """Gives the names in its index, whatever they are. Raises if that cannot be read."""
    if (folder / WEIGHTS).is_file() or not (folder / INDEX).is_file():
        return []
    return sorted(set(json.loads((folder / INDEX).read_bytes())["weight_map"].values()))


def files_in(folder: Path) -> list[Path]:
    """Gives those that are there. It does not list the folder, which a confined job cannot."""
    names = list(NAMED)
    with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
        names += filter(SHARD.fullmatch, shards_in(folder))
    return [folder / name for name in dict.fromkeys(names) if (folder / name).is_file()]


def files_of(model: Path) -> list[Path]:
    """Gives the files of a model that is a folder, or else the one file that it is."""
    return files_in(model) if model.is_dir() else [model]
