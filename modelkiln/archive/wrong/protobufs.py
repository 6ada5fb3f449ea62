"""Protobuf files that are no whole ONNX model. None has a magic number, so their fields tell."""

from __future__ import annotations

import re
from typing import BinaryIO

from modelkiln.archive.kind import ONNX_FIELDS
from modelkiln.archive.protobuf import LENGTH_DELIMITED, VARINT, Field, fields
from modelkiln.archive.wrong import tensorflow
from modelkiln.archive.wrong.advice import FROM_THE_SOURCE, damaged
from modelkiln.archive.wrong.suspect import Suspect
from modelkiln.contracts.codes import Code
from modelkiln.contracts.refusal import Refusal

_MOST_IR_VERSION = 64
_FIRST_CORE_ML_MODEL = 200
_TENSORFLOW_NODE = re.compile(rb"\x12(?:\x0bPlaceholder|\x05Const)[\x22\x2a]")
_NAME, _OP, _INPUT = 1, 2, 3
_NO_RESULT = ("Const", "NoOp", "Assert", "Placeholder")
_MOST_NAME_BYTES = 256
_MOST_TENSORS = 8


def recognise(suspect: Suspect) -> Refusal | None:
    with suspect.path.open("rb") as file:
        found = list(fields(file, 0, suspect.size))
        if not found:
            return None
        first = found[0]
        if first.wire_type == LENGTH_DELIMITED and _TENSORFLOW_NODE.search(suspect.head):
            return tensorflow.frozen_graph(suspect, *_ends(file, found, suspect.size))
    has_version = (first.number, first.wire_type) == (1, VARINT) and first.value < _MOST_IR_VERSION
    if not has_version or len(found) < 2:
        return None
    if found[-1].number >= _FIRST_CORE_ML_MODEL and found[-1].end == suspect.size:
        cause = f"{suspect.subject} is a Core ML model."
        return Refusal(Code.FOREIGN_MODEL, cause, FROM_THE_SOURCE)
    # Where ONNX has the producer's name, a SavedModel has a message.
    if (first.value, found[1].number) == (1, 2) and suspect.head[found[1].start :][:1] == b"\n":
        return tensorflow.saved_model(suspect)
    if not all(ONNX_FIELDS.get(field.number) == field.wire_type for field in found[:3]):
        return None
    if found[-1].end > suspect.size and found[-1].number in ONNX_FIELDS:
        return damaged(
            suspect,
            f"starts as an ONNX model, but is cut short: it has {suspect.size:,} bytes of at "
            f"least {found[-1].end:,}.",
        )
    return damaged(suspect, "starts as an ONNX model, but is cut short or damaged.")


def _ends(file: BinaryIO, graph: list[Field], size: int) -> tuple[list[str], list[str]]:
    """A GraphDef's placeholders, and the nodes that no other reads."""
    ops, read = {}, set()
    for node in (field for field in graph if field.number == 1 and field.end <= size):
        texts: dict[int, str] = {}
        for part in fields(file, node.start, node.end):
            if part.number in (_NAME, _OP, _INPUT) and part.value <= _MOST_NAME_BYTES:
                file.seek(part.start)
                texts[part.number] = file.read(part.value).decode(errors="replace")
                if part.number == _INPUT:
                    read.add(texts[_INPUT].removeprefix("^").partition(":")[0])
        ops[texts.get(_NAME, "")] = texts.get(_OP)
    inputs = [name for name, op in ops.items() if op == "Placeholder"]
    outputs = [name for name, op in ops.items() if name not in read and op not in _NO_RESULT]
    return inputs[:_MOST_TENSORS], outputs[:_MOST_TENSORS]
