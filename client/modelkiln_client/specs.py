"""Reads a spec only as far as adding to it needs. The service is the one that checks it."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any


def fields_of(spec: Mapping[str, Any] | str | os.PathLike[str] | None) -> dict[str, Any]:
    if spec is None or isinstance(spec, Mapping):
        return dict(spec or {})
    try:
        fields = json.loads(Path(spec).read_bytes(), object_pairs_hook=_unrepeated)
    except ValueError as error:
        raise ValueError(
            f"Only a spec in plain JSON can be added to, and {spec} is not that: {error}."
        ) from None
    if not isinstance(fields, dict):
        raise ValueError(f"{spec} is not a JSON object.")
    return fields


def encoded(spec: Mapping[str, Any] | str | os.PathLike[str] | None) -> bytes:
    if spec is None or isinstance(spec, Mapping):
        return json.dumps(dict(spec or {}), default=_plain).encode()
    return Path(spec).read_bytes()


def _unrepeated(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        raise ValueError("a key is given twice")
    return fields


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    if type(value).__name__ == "dtype" or type(value).__module__ == "numpy.dtypes":
        return str(value)
    raise TypeError(f"A spec cannot hold a {type(value).__name__}.")
