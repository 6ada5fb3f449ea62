"""Turns a spec's bytes into text, however an editor or a shell saved them."""

from __future__ import annotations

import json
import re

UNDECODED = "\N{REPLACEMENT CHARACTER}"
"""Stands for a byte that is not UTF-8. No code page is guessed, but in a comment none is needed."""

# Text from a chat or a web page comes with its code fence, and with no-break spaces.
_FENCED = re.compile(r"(\s*+)```\w*+[ ]*+(\n.*)```", re.DOTALL)
_BEFORE_A_VALUE = re.compile(r"^[- \xa0]*+(?:\w++[ \xa0]*+:[ \xa0]*+)?", re.MULTILINE)


def decoded(data: str | bytes) -> str:
    if isinstance(data, bytes):
        data = data.decode(json.detect_encoding(data), errors="replace")
    text = re.sub(r"\r\r?\n|\r", "\n", data.lstrip("\ufeff").rstrip("\x1a"))
    if fenced := _FENCED.fullmatch(text.rstrip()):
        text = fenced[1] + fenced[2]  # the lines keep their numbers
    return _BEFORE_A_VALUE.sub(lambda start: start[0].replace("\xa0", " "), text)
