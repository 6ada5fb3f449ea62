"""Reads an entry of `axes` that is a sum of other axes, such as `past + new` or `2*frames + 1`."""

from __future__ import annotations

import re
from dataclasses import dataclass

BROADCAST, AT_LEAST = " broadcast with ", " at least "
"""As in `documents broadcast with queries`: the two are equal, or either is 1."""
_TERM = re.compile(r"([+-])\s*(?:(\d{1,10})\s*\*\s*)?(\w+)\s*", re.ASCII)


@dataclass(frozen=True)
class Sum:
    terms: tuple[tuple[int, str], ...]
    """Each a factor and the name of an axis."""
    offset: int = 0


def follower(text: str) -> tuple[str, str, str]:
    """An axis's own name, how it follows another, and that one's. The last two may be empty."""
    return text.partition(BROADCAST if BROADCAST in text else AT_LEAST)


def read(text: str) -> Sum | None:
    """None for a plain name. `batch-size` is one, so a minus counts only before a number."""
    signed = f"+{text.strip()}"
    if "+" not in text and "*" not in text and not re.search(r"\s-\s", text):
        return None
    found = _TERM.findall(signed) if not _TERM.sub("", signed) else []
    terms, offset = [], 0
    for sign, factor, word in found:
        if word.isdecimal():
            offset += int(f"{sign}{factor or 1}") * int(word)
        elif sign == "-":
            return None
        else:
            terms.append((int(factor or 1), word))
    return Sum(tuple(terms), offset) if terms else None
