"""Styled lines of text, of which no part can steer a terminal."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from typing import TextIO

from rich.color import ColorSystem
from rich.style import Style

Part = str | tuple[str, str]
"""Text, alone or with a style."""
Line = Sequence[Part]


def printable(text: str) -> str:
    """Names and source lines come from the model. Controls, bidi ones too, are spelt out."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def takes_colour(stream: TextIO) -> bool:
    return stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def joined(lines: Iterable[Line], colour: bool = False) -> str:
    return "".join("".join(_part(part, colour) for part in line).rstrip() + "\n" for line in lines)


def _part(part: Part, colour: bool) -> str:
    text, style = (part, "") if isinstance(part, str) else part
    if colour and style:
        return Style.parse(style).render(printable(text), color_system=ColorSystem.STANDARD)
    return printable(text)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
