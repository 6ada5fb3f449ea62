"""Does what ExecuTorch runs `flatc` for, since a job may start no program.

It reads as much of the schema language as the schema of XNNPACK's graphs has: enums, unions, and
tables of scalars, strings, vectors and other tables.
"""

from __future__ import annotations

import json
import re
from functools import cache
from pathlib import Path
from typing import Any

import flatbuffers
from flatbuffers import number_types

_SCALARS = {
    "ubyte": number_types.Uint8Flags,
    "short": number_types.Int16Flags,
    "ushort": number_types.Uint16Flags,
    "int": number_types.Int32Flags,
    "uint": number_types.Uint32Flags,
    "uint64": number_types.Uint64Flags,
    "float": number_types.Float32Flags,
}


def compile_json(folder: str, schema: str, document: str) -> None:
    """Writes NAME.bin into the folder, for the document NAME.json."""
    content = _read(Path(schema).read_text()).encoded(json.loads(Path(document).read_text()))
    (Path(folder) / f"{Path(document).stem}.bin").write_bytes(content)


class _Schema:
    def __init__(self, text: str) -> None:
        text = re.sub(r"//.*", "", text)
        [self._root] = re.findall(r"root_type\s+(\w+)", text)
        [self._identifier] = re.findall(r'file_identifier\s+"(\w+)"', text)
        enums = re.findall(r"enum\s+(\w+)\s*:\s*(\w+)", text)
        self._scalars = _SCALARS | {name: _SCALARS[kind] for name, kind in enums}
        self._unions = {
            name: {alias: kind or alias for alias, kind in re.findall(r"(\w+)\s*:?\s*(\w*)", body)}
            for name, body in re.findall(r"union\s+(\w+)\s*\{(.*?)\}", text, re.DOTALL)
        }
        self._tables: dict[str, dict[str, str]] = {}
        for name, body in re.findall(r"table\s+(\w+)\s*\{(.*?)\}", text, re.DOTALL):
            fields = self._tables[name] = {}
            for field, kind in re.findall(r"(\w+)\s*:\s*([\w\[\]]+)[^;=]*;", body):
                if kind in self._unions:  # which of its members it is takes the slot before
                    fields[f"{field}_type"] = kind
                fields[field] = kind

    def encoded(self, document: dict[str, Any]) -> bytes:
        builder = flatbuffers.Builder()
        builder.Finish(self._table(builder, self._root, document), self._identifier.encode())
        return bytes(builder.Output())

    def _table(self, builder: Any, name: str, values: dict[str, Any]) -> int:
        fields, slots = self._tables[name], []
        for field, value in values.items():
            kind, slot = fields[field], list(fields).index(field)
            if value is None:
                continue
            if kind in self._unions and isinstance(value, str):
                slots.append((slot, _SCALARS["ubyte"], list(self._unions[kind]).index(value) + 1))
                continue
            kind = self._unions[kind][values[f"{field}_type"]] if kind in self._unions else kind
            slots.append((slot, self._scalars.get(kind), self._value(builder, kind, value)))
        builder.StartObject(len(fields))
        for slot, scalar, value in slots:
            if scalar:
                builder.PrependSlot(scalar, slot, value, 0)
            else:
                builder.PrependUOffsetTRelativeSlot(slot, value, 0)
        return int(builder.EndObject())

    def _value(self, builder: Any, kind: str, value: Any) -> Any:
        """A scalar as it is, and for anything else the offset at which it was written."""
        if kind in self._scalars:
            return self._scalars[kind].py_type(value)  # an infinity comes as text
        if kind == "string":
            return builder.CreateString(value)
        if not kind.startswith("["):
            return self._table(builder, kind, value)
        items = [self._value(builder, kind[1:-1], item) for item in value]
        scalar = self._scalars.get(kind[1:-1])
        width = (scalar or number_types.UOffsetTFlags).bytewidth
        builder.StartVector(width, len(items), width)
        for item in reversed(items):
            if scalar:
                builder.Prepend(scalar, item)
            else:
                builder.PrependUOffsetTRelative(item)
        return builder.EndVector()


_read = cache(_Schema)
