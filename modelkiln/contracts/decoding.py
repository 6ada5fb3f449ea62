"""Turns a spec's bytes into text, however an editor or a shell saved them."""

from __future__ import annotations

import json
import re

UNDECODED = "\N{REPLACEMENT CHARACTER}"
"""Stands for a byte that is not UTF-8. No code page is guessed, but in a comment none is needed."""


def decoded(data: str | bytes) -> str:
    if isinstance(data, bytes):
        data = data.decode(json.detect_encoding(data), errors="replace")
    return re.sub(r"\r\r?\n|\r", "\n", data.lstrip("\ufeff").rstrip("\x1a"))
