"""Reads the marks that torch leaves in a TorchScript file. Nothing is unpickled or compiled."""

from __future__ import annotations

import pickletools
import re
import struct
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import BinaryIO, Literal

from modelkiln.archive.kind import ZIP_DAMAGE, is_flatbuffer, is_legacy, members
from modelkiln.archive.torchscript import STRING_LITERAL, is_code

UNNUMBERED_BYTECODE = 3
"""What torch calls the bytecode that it wrote before it wrote the number."""

_HEAD_BYTES = 4096
_MOST_CODE_BYTES = 64 * 1024**2
_PREPACKED = "ops.prepacked."


@dataclass(frozen=True)
class Traits:
    """None is what the file does not show, or shows only in a part that cannot be read."""

    container: Literal["zip", "legacy-zip", "flatbuffer"]
    lite: bool = False
    format_version: int | None = None
    bytecode_version: int | None = None
    records: frozenset[str] = frozenset()
    string_table: bool | None = None
    """Whether the debug records keep their strings in a table."""
    code: str = ""
    """All of it, with the string literals emptied."""
    frozen: bool | None = None
    mobile_optimized: bool | None = None

    @property
    def is_prepacked(self) -> bool:
        return _PREPACKED in self.code

    @property
    def names_none_type(self) -> bool:
        return bool(re.search(r"\bNoneType\b", self.code))


def read(path: Path) -> Traits:
    """`path` must have been identified as TorchScript."""
    with path.open("rb") as file:
        if is_flatbuffer(file.read(8)):
            return Traits("flatbuffer", lite=True, bytecode_version=_flatbuffer_version(file))
    with zipfile.ZipFile(path) as archive:
        return _Zip(archive).traits()


@dataclass(frozen=True)
class _Class:
    module: str
    body: str

    def has(self, attribute: str) -> bool:
        return f"\n  {attribute} : " in self.body


class _Zip:
    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive, self._members = archive, members(archive)

    def traits(self) -> Traits:
        if is_legacy(self._members):
            return Traits("legacy-zip", format_version=self._format_version())
        files, string_table = self._code(), self._has_string_table()
        code, root = "\n".join(files.values()), self._root_class(files)
        frozen = _is_frozen(root, code)
        mobile = _is_mobile(root, code)
        if mobile is False and frozen is not False and not string_table:
            mobile = None  # torch 1.6 sets no attribute, and a model may have nothing to pack
        return Traits(
            "zip",
            lite="bytecode.pkl" in self._members,
            format_version=self._format_version(),
            bytecode_version=self._bytecode_version(),
            records=frozenset(self._members),
            string_table=string_table,
            code=code,
            frozen=frozen,
            mobile_optimized=mobile,
        )

    def _read(self, name: str, most: int = _HEAD_BYTES) -> bytes:
        """Empty if it is missing or damaged."""
        try:
            with self._archive.open(self._members[name]) as member:
                return member.read(most)
        except (KeyError, *ZIP_DAMAGE):
            return b""

    def _opcodes(self, name: str) -> Iterator[tuple[str, object]]:
        """The first few of a pickle, after the protocol."""
        try:
            for opcode, argument, _ in islice(pickletools.genops(self._read(name)), 1, 8):
                yield opcode.name, argument
        except ValueError:
            return

    def _format_version(self) -> int | None:
        text = (self._read(".data/version") or self._read("version")).strip()
        return int(text) if text.isdigit() and len(text) < 10 else None

    def _bytecode_version(self) -> int | None:
        for opcode, argument in self._opcodes("bytecode.pkl"):
            if opcode.startswith("BININT") and isinstance(argument, int):
                return argument
            if opcode == "BINUNICODE":  # the first method's name
                return UNNUMBERED_BYTECODE
        return None

    def _has_string_table(self) -> bool | None:
        for name in self._members:
            if name.endswith(".debug_pkl") and (head := self._read(name, 64)):
                return b"FORMAT_WITH_STRING_TABLE" in head
        return None

    def _code(self) -> dict[str, str]:
        files, left = {}, _MOST_CODE_BYTES
        for name in filter(is_code, self._members):
            if (size := self._members[name].file_size) <= left:
                left -= size
                text = self._read(name, size).decode(errors="replace")
                files[name] = re.sub(STRING_LITERAL, '""', text)
        return files

    def _root_class(self, files: dict[str, str]) -> _Class | None:
        opcode, argument = next(self._opcodes("data.pkl"), (None, None))
        if opcode != "GLOBAL":
            return None
        module, _, name = str(argument).partition(" ")
        code = files.get(f"code/{module.replace('.', '/')}.py", "")
        body = re.search(rf"^class {re.escape(name)}\(Module\):(\n(?: .*\n)*)", code, re.MULTILINE)
        return _Class(module, body[1]) if body else None


def _is_frozen(root: _Class | None, code: str) -> bool | None:
    """Freezing sets no flag, but takes away the one that every module has, unless told to keep it.

    It also leaves a single module with no parameters, under a mangled name.
    """
    if root is None:
        return None
    if not root.has("training"):
        return True
    is_bare = code.count("(Module):\n") == 1 and "__parameters__ = []" in root.body
    return None if is_bare and "___torch_mangle_" in root.module else False


def _is_mobile(root: _Class | None, code: str) -> bool | None:
    return _PREPACKED in code or (root.has("mobile_optimized") if root else None)


def _flatbuffer_version(file: BinaryIO) -> int | None:
    """The first field of the root table."""

    def number(form: str, offset: int) -> int:
        file.seek(offset)
        return int(struct.unpack(form, file.read(struct.calcsize(form)))[0])

    try:
        table = number("<I", 0)
        field = number("<H", table - number("<i", table) + 4)
        return number("<I", table + field) if field else None
    except (struct.error, OSError):
        return None
