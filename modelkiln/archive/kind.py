"""Tells the kinds of model file apart by their content."""

from __future__ import annotations

import lzma
import zipfile
import zlib
from collections.abc import Collection, Container
from pathlib import Path
from typing import BinaryIO

from modelkiln.archive.protobuf import LENGTH_DELIMITED, VARINT, fields
from modelkiln.contracts.report import ModelKind

ZIP_MAGIC = (b"PK\x03\x04", b"PK\x05\x06")
ZIP_DAMAGE = (
    zipfile.BadZipFile,
    zlib.error,
    lzma.LZMAError,
    EOFError,
    OSError,
    RuntimeError,
    ValueError,
)
"""What zipfile raises for damage, depending on where it is."""

ONNX_FIELDS = {
    **dict.fromkeys((1, 5), VARINT),
    **dict.fromkeys((2, 3, 4, 6, 7, 8, 14, 20, 25, 26), LENGTH_DELIMITED),
}
"""The wire type of each field of a ModelProto."""

_IR_VERSION, _GRAPH = 1, 7


def kind_of(path: Path) -> ModelKind | None:
    """None for any other file; `wrong` says what that is."""
    with path.open("rb") as file:
        start = file.read(8)
        if start.startswith(ZIP_MAGIC):
            return _kind_of_zip(path)
        if is_flatbuffer(start):
            return "torchscript"
        return "onnx" if _is_onnx(file, path.stat().st_size) else None


def is_flatbuffer(start: bytes) -> bool:
    """The lite interpreter's second format, which is no zip."""
    return start[4:8] == b"PTMF"


def is_legacy(names: Container[str]) -> bool:
    """The layout of torch 1.2 and earlier."""
    return "model.json" in names and "version" in names and "data.pkl" not in names


def is_compiled_package(names: Collection[str]) -> bool:
    """AOTInductor's .pt2, which need not hold the program that it was compiled from."""
    folders = {name.rpartition("/")[0] for name in names}
    return "models" not in folders and any(f.startswith("data/aotinductor") for f in folders)


def is_first_torch_format(head: bytes) -> bool:
    """torch.save once wrote a tar, and the first pretrained weights are still in one."""
    return any(head.startswith(b"sys_info\0", block) for block in (0, 1024))


def members(archive: zipfile.ZipFile) -> dict[str, zipfile.ZipInfo]:
    """Members by their path below the one folder that torch puts them in."""
    return {info.filename.split("/", 1)[-1]: info for info in archive.infolist()}


def _kind_of_zip(path: Path) -> ModelKind | None:
    try:
        with zipfile.ZipFile(path) as archive:
            names = members(archive)
    except ZIP_DAMAGE:
        return None
    if "archive_format" in names or "serialized_exported_program.json" in names:
        return None if is_compiled_package(names) else "pt2"
    if ("data.pkl" in names and "constants.pkl" in names) or is_legacy(names):
        return "torchscript"
    return None


def _is_onnx(file: BinaryIO, size: int) -> bool:
    """ONNX has no magic number, so this skims the top-level fields of a ModelProto."""
    found = list(fields(file, 0, size))
    return (
        {_IR_VERSION, _GRAPH} <= {field.number for field in found}
        and all(ONNX_FIELDS.get(f.number, f.wire_type) == f.wire_type for f in found)
        and found[-1].end == size
    )
