"""Tells a change in a graph's text from another numbering of the same graph."""

from __future__ import annotations

import re

_NOT_COMPARED = re.compile(
    r"^\s*\d+ \|"  # a node's position
    r"|___torch_mangle_\d+\."
    r"| # \S+:\d+:\d+$"  # where it is in the source
    r"|(?<=\.py):\d+(?= in )"
    r"|,$"
)
_BETWEEN_ATTRIBUTES = re.compile(r", (?=\w+=)")
_NAME = re.compile(r'%"[^"]*"|%[\w.]+|\b[A-Za-z_][\w./]*')
_SERIAL = re.compile(
    r'(?:(?<=%")t?|(?<=^_)|\.)\d+(?="?$)'  # as in t3, _3 and input.3
    r'|(?<!_)_++\d++(?=["/]|_output_|$)'
)
_OF_TORCHSCRIPT = re.compile(r"^%[\w.]+$")
_DEFINES = re.compile(" ⬅️ | = ")


def outline(line: str) -> str:
    """Gives the line without what the numbering decides."""
    return _NAME.sub(_without_serial, _plain(line))


def _plain(line: str) -> str:
    line = _NOT_COMPARED.sub("", line)
    head, opening, attributes = line.rpartition(") {")
    if not (opening and attributes.endswith("}")):
        return line
    return head + opening + ", ".join(sorted(_BETWEEN_ATTRIBUTES.split(attributes[:-1]))) + "}"


def _without_serial(name: re.Match[str]) -> str:
    """TorchScript names a value after a variable or a number, whichever it happens to have."""
    is_attribute = "." in name[0] and "/" not in name[0] and name[0][0] != "%"
    if is_attribute or name.string.endswith('="', 0, name.start()):
        return name[0]  # the user named it, as in self.head_2
    return "%" if _OF_TORCHSCRIPT.match(name[0]) else _SERIAL.sub("", name[0])


class Wiring:
    """Follows which value of one text is which of the other, through the lines that are alike."""

    def __init__(self) -> None:
        self._forward: dict[str, str] = {}
        self._backward: dict[str, str] = {}

    def is_kept(self, left: str, right: str) -> bool:
        """Whether two lines with one outline also read the same values."""
        (defined, read), (their_defined, their_read) = _names(left), _names(right)
        is_kept = True
        for ours, theirs in zip(read, their_read, strict=False):
            if ours not in self._forward and theirs not in self._backward:
                self._pair(ours, theirs)
            is_kept &= (self._forward.get(ours), self._backward.get(theirs)) == (theirs, ours)
        for ours, theirs in zip(defined, their_defined, strict=False):
            self._pair(ours, theirs)
        return is_kept

    def _pair(self, ours: str, theirs: str) -> None:
        self._forward[ours], self._backward[theirs] = theirs, ours


def _names(line: str) -> tuple[list[str], list[str]]:
    """Gives the values that a line defines, and those that it reads."""
    *head, rest = _DEFINES.split(_plain(line), maxsplit=1)
    defined, read = (_NAME.findall(part) for part in ("".join(head), rest))
    if "%" in line:  # there, a name without that sign is an operator's or a node's
        defined, read = ([name for name in names if name[0] == "%"] for names in (defined, read))
    return (read, []) if line.lstrip().startswith(("#", "def ")) else (defined, read)
