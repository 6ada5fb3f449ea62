"""Cheap fingerprints of a module's attributes, to tell whether a call changed them."""

from __future__ import annotations

import zlib
from collections.abc import Hashable
from enum import Enum
from typing import Any

import torch

from modelkiln.sources.script_types import ScriptedObject


def fingerprint(value: Any, *, weight: bool = False) -> Hashable:
    """Weights are too large to hash at each look, so torch's count of writes stands for them."""
    if isinstance(value, torch.Tensor):
        if weight or value.is_quantized or value.layout != torch.strided:
            return value._version
        data = value.detach().contiguous().reshape(-1).view(torch.uint8).numpy()
        return tuple(value.shape), zlib.crc32(data.data)
    if isinstance(value, dict):
        return tuple((key, fingerprint(item)) for key, item in value.items())
    if isinstance(value, list | tuple | torch._C.ScriptList):
        return tuple(fingerprint(item) for item in value)
    if isinstance(value, bool | int | float | str | Enum):
        return repr(value)
    if isinstance(value, ScriptedObject):
        return fingerprint(vars(value))
    return None
