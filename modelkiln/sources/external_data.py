"""Checks that the weights which an ONNX file keeps in other files are here, and whole."""

from __future__ import annotations

import os
import shutil
from pathlib import Path

import onnx_ir as ir

from modelkiln.archive.sidecars import NOWHERE, is_allowed
from modelkiln.archive.wrong import texts
from modelkiln.archive.wrong.advice import damaged, quoted, shell_word, with_code
from modelkiln.archive.wrong.suspect import Suspect
from modelkiln.contracts.codes import Code
from modelkiln.contracts.refusal import Refusal
from modelkiln.graph import graphs


def check(model: ir.Model, path: Path, *, sidecars: bool) -> list[str]:
    """Gives the files' names."""
    folder, needed = path.parent.resolve(), dict[str, int]()
    for tensor in graphs.tensors(model):
        if isinstance(tensor, ir.ExternalTensor):
            location = str(tensor.location)
            needed[location] = max(needed.get(location, 0), (tensor.offset or 0) + tensor.nbytes)
    for location, size in needed.items():
        if not is_allowed(location, path if sidecars else NOWHERE):
            raise _elsewhere(location)
        if not (sidecars and os.path.isfile(file := folder / location)):  # noqa: PTH113
            raise _missing(location, is_only=len(needed) == 1)
        suspect = Suspect(file, location, role="external data")
        # A pointer or a page may well be longer than a few small weights.
        if stand_in := texts.stand_in(suspect):
            raise stand_in
        if suspect.size < size:
            raise damaged(suspect, f"is cut short: it has {suspect.size:,} bytes of {size:,}.")
    return list(needed)


def without_links(path: Path, locations: list[str], spare: Path) -> Path:
    """The model, or a copy in `spare` if its data is linked, which the ONNX libraries refuse."""
    folder = path.parent.resolve()
    files = [folder / location for location in locations]
    if all(file.resolve() == file and file.stat().st_nlink == 1 for file in files):
        return path
    for name in {path.name, *locations}:
        (spare / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(folder / name, spare / name)
    return spare / path.name


def _elsewhere(location: str) -> Refusal:
    return Refusal(
        Code.FILE_ACCESS,
        f"The model names {quoted(location)} for its weights, which is hidden or leads out of "
        "the model's folder.",
        "Keep external data beside the model or below it, as a plain file with a relative name.",
    )


def _missing(location: str, *, is_only: bool) -> Refusal:
    files = f"model.onnx {shell_word(location)}" if is_only else "-C path/to/folder ."
    return Refusal(
        Code.EXTERNAL_DATA_MISSING,
        f"The weights are in another file, {quoted(location)}, which is not here.",
        with_code("Upload the model with its data, in a tar or zip:", f"tar -cf model.tar {files}"),
        with_code(
            "Or, under 2 GB, put the weights inside:",
            "import onnx",
            'onnx.save(onnx.load("model.onnx"), "whole.onnx")',
        ),
        "`modelkiln convert` reads external data from beside the model.",
    )
