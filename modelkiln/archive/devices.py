"""Finds the accelerators that an archive names, and writes a copy that names the CPU instead."""

from __future__ import annotations

import pickletools
import re
import zipfile
from pathlib import Path

from modelkiln.archive.edited_copy import copy_with
from modelkiln.archive.kind import members
from modelkiln.archive.torchscript import is_code

_ACCELERATOR = rb"(?:cuda|mps|xpu)(?::\d+)?"
_IN_CODE = re.compile(rb'torch\.device\("' + _ACCELERATOR + rb'"\)|torch\.cuda\(')
_IN_JSON = re.compile(rb'\{"type": "(?:cuda|mps|xpu)", "index": (?:\d+|null)\}')


def moved_to_cpu(path: Path, destination: Path) -> Path:
    """`path` itself if its code names no accelerator. Loading moves the tensors, not the code."""
    replaced = {}
    with zipfile.ZipFile(path) as archive:
        for name, info in members(archive).items():
            if is_code(name):
                text, count = _IN_CODE.subn(_same_length_for_cpu, archive.read(info))
            elif name.endswith(".json"):
                text, count = _IN_JSON.subn(b'{"type": "cpu", "index": null}', archive.read(info))
            else:
                continue
            if count:
                replaced[info.filename] = text
        return copy_with(archive, replaced, destination) if replaced else path


def stores_tensors_off_cpu(path: Path) -> bool:
    with zipfile.ZipFile(path) as archive:
        found = members(archive)
        pickles = [archive.read(found[name]) for name in ("data.pkl", "constants.pkl")]
    return any(
        isinstance(argument, str) and re.fullmatch(_ACCELERATOR.decode(), argument)
        for data in pickles
        if re.search(_ACCELERATOR, data)
        for _, argument, _ in pickletools.genops(data)
    )


def _same_length_for_cpu(match: re.Match[bytes]) -> bytes:
    """The debug records point into the code by byte offset, so no character may move."""
    text = b"torch.cpu(" if match[0].startswith(b"torch.cuda") else b'torch.device("cpu")'
    return text.ljust(len(match[0]))
