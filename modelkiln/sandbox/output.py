"""Turns the bytes that a child prints into whole lines of bounded text."""

from __future__ import annotations

import codecs
import re
from collections import Counter

MAX_LOG_CHARACTERS = 4 * 1024**2
_LONGEST_LINE = 64 * 1024
_TAIL_CHARACTERS = 3000
_UNWANTED = re.compile(r"\0|\x1b\[[0-9;]*m")


class OutputLines:
    def __init__(self) -> None:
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
        room = MAX_LOG_CHARACTERS - self._kept[stage]
        if not text or room < 0:
            return ""
        self._kept[stage] += len(text)
        if len(text) > room:
            return f"{text[:room]}\n[cut: the log passed {MAX_LOG_CHARACTERS:,} characters]\n"
        return text if text.endswith("\n") else f"{text}\n"
