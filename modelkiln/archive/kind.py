"""Tells the kinds of model file apart by their content."""

from __future__ import annotations

import zipfile
import zlib
from collections.abc import Container
from pathlib import Path
from typing import BinaryIO

from modelkiln.contracts.report import ModelKind
from modelkiln.diagnose.codes import Code
from modelkiln.diagnose.refusal import Refusal

ZIP_DAMAGE = (
    zipfile.BadZipFile,
    zlib.error,
    EOFError,
    OSError,
    RuntimeError,
    ValueError,
)
"""What zipfile raises for damage, depending on where it is."""

_WHAT_WORKS = (
    "Upload TorchScript, from torch.jit.script(model).save(path) or "
    "torch.jit.trace(model, example).save(path); an exported program, from "
    "torch.export.save(torch.export.export(model, example), path); or an ONNX file."
)
_IR_VERSION, _GRAPH = 1, 7
_VARINT, _LENGTH_DELIMITED = 0, 2
_MOST_TOP_LEVEL_FIELDS = 100_000


def identify(path: Path) -> ModelKind:
    with path.open("rb") as file:
        start = file.read(8)
        if not start:
            raise _unrecognised("The file is empty.")
        if start.startswith(b"PK\x03\x04"):
            return _kind_of_zip(path)
        if is_flatbuffer(start):
            return "torchscript"
        file.seek(0)
        if _is_onnx(file, path.stat().st_size):
            return "onnx"
    raise _unrecognised("The file is not TorchScript, an exported program or a whole ONNX model.")


def is_flatbuffer(start: bytes) -> bool:
    """The lite interpreter's second format, which is no zip."""
    return start[4:8] == b"PTMF"


def is_legacy(names: Container[str]) -> bool:
    """The layout of torch 1.2 and earlier."""
    return "model.json" in names and "version" in names and "data.pkl" not in names


def members(archive: zipfile.ZipFile) -> dict[str, zipfile.ZipInfo]:
    """Members by their path below the one folder that torch puts them in."""
    return {info.filename.split("/", 1)[-1]: info for info in archive.infolist()}


def _kind_of_zip(path: Path) -> ModelKind:
    try:
        with zipfile.ZipFile(path) as archive:
            names = members(archive)
    except ZIP_DAMAGE as error:
        raise _unrecognised(
            "The file starts as a zip archive but is cut short or damaged."
        ) from error
    if "archive_format" in names or "serialized_exported_program.json" in names:
        return "pt2"
    if ("data.pkl" in names and "constants.pkl" in names) or is_legacy(names):
        return "torchscript"
    if "data.pkl" in names:
        raise _unrecognised(
            "The file was written by torch.save. It holds weights or a pickled object, "
            "but not the model's code."
        )
    raise _unrecognised("The file is a zip archive, but not one that torch wrote.")


def _is_onnx(file: BinaryIO, size: int) -> bool:
    """ONNX has no magic number, so this skims the top-level fields of a ModelProto."""
    seen = set()
    for _ in range(_MOST_TOP_LEVEL_FIELDS):
        if file.tell() >= size:
            break
        tag, value = _varint(file), _varint(file)
        if tag is None or value is None or tag & 7 not in (_VARINT, _LENGTH_DELIMITED):
            return False
        if tag & 7 == _LENGTH_DELIMITED:
            file.seek(min(value, size), 1)
        seen.add((tag >> 3, tag & 7))
    return file.tell() == size and {(_IR_VERSION, _VARINT), (_GRAPH, _LENGTH_DELIMITED)} <= seen


def _varint(file: BinaryIO) -> int | None:
    value = 0
    for shift in range(0, 70, 7):
        if not (byte := file.read(1)):
            return None
        value |= (byte[0] & 127) << shift
        if byte[0] < 128:
            return value
    return None


def _unrecognised(cause: str) -> Refusal:
    return Refusal(Code.UNRECOGNISED_FILE, cause, _WHAT_WORKS)
