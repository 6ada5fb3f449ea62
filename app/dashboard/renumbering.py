"""Tells a change in a graph's text from another numbering of the same graph."""

from __future__ import annotations

import re
from functools import lru_cache
from typing import NamedTuple

_POSITION = re.compile(r"\s*\d+ \|")
_OF_THE_SOURCE = re.compile(r"___torch_mangle_\d+\.| # \S+:\d+:\d+$|(?<=\.py):\d+(?= in )")
_BETWEEN_ATTRIBUTES = re.compile(r", (?=\w+=)")
# In ONNX and TorchScript a value's name has a sign. In Python, and in comments, it may be any word.
_SIGNED = re.compile(r"""(%"[^"]*"|%[\w.]+|unk__\d+|name='[^']*')""")
_WORD = re.compile(r'(?<!=")\b([A-Za-z_][\w./]*)')
_SERIAL = re.compile(
    r'(?:(?<=%")t?|(?<=^_)|\.)\d+(?="?$)'  # as in t3, _3 and input.3
    r"""|(?<!_)_++\d++(?=["'/]|_output_|$)"""
)
_DEFINES = re.compile(" ⬅️ | = ")


class Statement(NamedTuple):
    outline: str
    """The line without what the numbering decides."""
    defines: tuple[str, ...]
    reads: tuple[str, ...]


def statement(line: str) -> Statement:
    line = _plain(line)
    names = _SIGNED if "%" in line else _WORD
    parts = names.split(line)
    found = tuple(parts[1::2])
    parts[1::2] = map(_without_serial, found)
    if line.lstrip().startswith(("#", "def ")):
        return Statement("".join(parts), found, ())
    sign = _DEFINES.search(line)
    defined = len(names.findall(line, 0, sign.start())) if sign else 0
    return Statement("".join(parts), found[:defined], found[defined:])


def _plain(line: str) -> str:
    """Leaves out the node's position and its place in the source, and sorts its attributes."""
    line = line[position.end() :] if (position := _POSITION.match(line)) else line
    if "#" in line or "mangle" in line:
        line = _OF_THE_SOURCE.sub("", line)
    head, opening, attributes = (line := line.removesuffix(",")).rpartition(") {")
    if not (opening and attributes.endswith("}")):
        return line
    return head + opening + ", ".join(sorted(_BETWEEN_ATTRIBUTES.split(attributes[:-1]))) + "}"


@lru_cache(1024)
def _without_serial(name: str) -> str:
    if name[0] == "%" and name[1] != '"':  # after a variable or a number, as TorchScript has it
        return "%"
    is_attribute = "." in name and "/" not in name and name[-1] not in "\"'"
    return name if is_attribute else _SERIAL.sub("", name)  # the user named self.head_2


class Wiring:
    """Follows which value of one text is which of the other, through the lines that are alike."""

    def __init__(self) -> None:
        self._forward: dict[str, str] = {}
        self._backward: dict[str, str] = {}

    def is_kept(self, left: Statement, right: Statement) -> bool:
        """Whether two lines with one outline also read the same values."""
        forward, backward, is_kept = self._forward, self._backward, True
        for ours, theirs in zip(left.reads, right.reads, strict=False):
            if ours not in forward and theirs not in backward:
                forward[ours], backward[theirs] = theirs, ours
            elif forward.get(ours) != theirs or backward.get(theirs) != ours:
                is_kept = False
        for ours, theirs in zip(left.defines, right.defines, strict=False):
            forward[ours], backward[theirs] = theirs, ours
        return is_kept
