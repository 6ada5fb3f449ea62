"""Turns the bytes that a child prints into whole lines of bounded text."""

from __future__ import annotations

import codecs
import re
from collections import Counter

_LONGEST_LINE = 64 * 1024
_TAIL_CHARACTERS = 3000
_UNWANTED = re.compile(r"\0|\x1b\[[0-9;]*m")


def cut_dump(text: str, most: int) -> str:
    if len(text) <= most:
        return text
    return f"{text[:most]}\n[cut: {len(text) - most:,} more characters]\n"


class OutputLines:
    def __init__(self, most: int) -> None:
        self._most = most
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._pending = ""
        self._kept: Counter[str] = Counter()
        self.tail = ""
        """The last of the output, even past the cap: a crash explains itself there."""

    def add(self, data: bytes) -> None:
        text = _UNWANTED.sub("", self._decoder.decode(data))
        self._pending += text
        self.tail = (self.tail + text)[-_TAIL_CHARACTERS:]

    def take(self, stage: str, *, everything: bool) -> str:
        """The lines since the last call, up to the stage's cap."""
        end = self._pending.rfind("\n") + 1
        if everything or len(self._pending) - end > _LONGEST_LINE:
            end = len(self._pending)
        text, self._pending = self._pending[:end], self._pending[end:]
        room = self._most - self._kept[stage]
        if not text or room < 0:
            return ""
        self._kept[stage] += len(text)
        if len(text) > room:
            return f"{text[:room]}\n[cut: the log passed {self._most:,} characters]\n"
        return text if text.endswith("\n") else f"{text}\n"
