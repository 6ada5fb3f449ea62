"""Tells whether a model fails to load for want of a library, and where it needs that."""

from __future__ import annotations

import difflib
import json
import re
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from modelkiln.archive.debug_records import original_frames
from modelkiln.archive.kind import members
from modelkiln.archive.upload import ModelFile
from modelkiln.contracts.codes import Code
from modelkiln.contracts.frames import Frame, frames, locate
from modelkiln.contracts.refusal import Refusal
from modelkiln.extensions import libraries

_OPERATOR = re.compile(r"Unknown builtin op: (\w+)::(\w+)")
_CLASS = re.compile(r"Unknown type name '__torch__\.torch\.classes\.(\w+)\.(\w+)")
_TARGET = re.compile(r"torch\.ops\.(\w+)\.(\w+)")
# What these lack comes with another release or build of torch, not with a library.
_OF_TORCH = {"aten", "prim", "prims", "higher_order", "quantized", "prepacked", "xnnpack", "rnn"}
_OF_TORCH |= {"metal", "metal_prepack", "vulkan", "vulkan_prepack", "mkldnn", "mkldnn_prepacked"}


def refusal_for(model: ModelFile, error: Exception) -> Refusal | None:
    text, kind = str(error), "operator"
    if model.kind == "pt2":
        match, chain = _unresolved(model.path)
    elif match := _OPERATOR.search(text):
        chain = original_frames(model.path, f"ops.{match[1]}.{match[2]}(")
    else:
        match, chain, kind = _CLASS.search(text), [], "class"
    if match is None or match[1] in _OF_TORCH:
        return None
    name = f"{match[1]}::{match[2]}"
    known = {op: library.name for library in libraries.installed() for op in library.operators}
    near = [f"{op} (in {known[op]})" for op in difflib.get_close_matches(name, known)]
    refusal = Refusal(
        Code.CUSTOM_OPERATOR_MISSING,
        f"The model uses the custom {kind} {name}, and no library on this worker has it.",
        *([f"The nearest that it has: {', '.join(near)}."] if near else []),
        libraries.HOW_TO_INSTALL,
        "Or write the step with torch's own operators, or move it out of the model.",
        op=name,
        location=locate(chain or frames(text)),
        detail=error,
    )
    return libraries.unless_a_library_failed(refusal)


def _unresolved(path: Path) -> tuple[re.Match[str] | None, list[Frame]]:
    """torch.export.load only logs which operator it lacks, so the program itself is read."""
    found: list[tuple[re.Match[str], list[Frame]]] = []

    def look(node: dict[str, Any]) -> dict[str, Any]:
        match = _TARGET.match(str(node.get("target")))
        if match and not hasattr(getattr(torch.ops, match[1]), match[2]):
            found.append((match, frames(node["metadata"].get("stack_trace", ""))))
        return node

    with suppress(Exception), zipfile.ZipFile(path) as archive:  # it may be damaged in any way
        for name, entry in members(archive).items():
            if name.startswith("models/") and name.endswith(".json"):
                json.loads(archive.read(entry), object_hook=look)
    return found[0] if found else (None, [])
