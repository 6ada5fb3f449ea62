"""Keeps what a server or a model says from acting on a terminal."""

from __future__ import annotations


def line(text: object) -> str:
    """Controls, bidi ones too, are spelt out."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in str(text))


def lines(text: object) -> str:
    return "\n".join(map(line, str(text).split("\n")))
