"""Refuses the forms of TorchScript that cannot be converted, with the way to one that can."""

from __future__ import annotations

import zipfile
from pathlib import Path

from modelkiln.archive.kind import is_flatbuffer, is_legacy, members
from modelkiln.archive.torchscript import is_code
from modelkiln.contracts.codes import Code
from modelkiln.contracts.refusal import Refusal


def check(path: Path) -> None:
    with path.open("rb") as file:
        if is_flatbuffer(file.read(8)):
            raise Refusal(
                Code.UNSUPPORTED_ARCHIVE,
                "The file is a flatbuffer for the lite interpreter. Only the zip form of "
                "TorchScript, which holds the model's code, can be converted.",
                "Save the module again with module.save(path), or with "
                "_save_for_lite_interpreter(path) and no _use_flatbuffer.",
            )
    with zipfile.ZipFile(path) as archive:
        names = members(archive)
    if is_legacy(names):
        raise Refusal(
            Code.UNSUPPORTED_ARCHIVE,
            "The file has the layout of torch 1.2 and earlier, which torch no longer loads.",
            "Run torch.jit.load(old).save(new) in torch 1.10, the last that reads it, and upload "
            "the new file.",
        )
    if not any(map(is_code, names)):
        raise Refusal(
            Code.UNSUPPORTED_ARCHIVE,
            "The archive's code was removed, and bytecode or weights alone cannot be converted.",
            "Upload the file as torch saved it, with its folder `code`.",
        )
