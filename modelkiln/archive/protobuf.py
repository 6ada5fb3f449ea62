"""Skims the fields of a protobuf message, with no schema and without reading their content."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

VARINT, LENGTH_DELIMITED = 0, 2
_MOST_FIELDS = 100_000
_OPSET_IMPORT, _DOMAIN = 8, 1


@dataclass(frozen=True)
class Field:
    number: int
    wire_type: int
    value: int
    """A varint, or the length of the content."""
    end: int
    """Past the end of the message, if that is cut short."""

    @property
    def start(self) -> int:
        return self.end - self.value if self.wire_type == LENGTH_DELIMITED else self.end


def fields(file: BinaryIO, start: int, end: int) -> Iterator[Field]:
    """Stops at the first thing that is no varint or length-delimited field."""
    for _ in range(_MOST_FIELDS):
        if start >= end:
            return
        file.seek(start)
        tag, value = _varint(file), _varint(file)
        if not tag or value is None or tag & 7 not in (VARINT, LENGTH_DELIMITED):
            return
        start = file.tell() + (value if tag & 7 == LENGTH_DELIMITED else 0)
        yield Field(tag >> 3, tag & 7, value, start)


def domains_of(onnx: Path) -> set[str]:
    """Of the opsets that an ONNX file imports, without a look at its graph."""
    found = set()
    with onnx.open("rb") as file:
        for opset in fields(file, 0, onnx.stat().st_size):
            parts = fields(file, opset.start, opset.end) if opset.number == _OPSET_IMPORT else ()
            for domain in (part for part in parts if part.number == _DOMAIN):
                found.add(
                    os.pread(file.fileno(), domain.value, domain.start).decode(errors="replace")
                )
    return found


def _varint(file: BinaryIO) -> int | None:
    value = 0
    for shift in range(0, 70, 7):
        if not (byte := file.read(1)):
            return None
        value |= (byte[0] & 127) << shift
        if byte[0] < 128:
            return value
    return None
