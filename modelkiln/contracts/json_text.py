"""Reads a spec's JSON, with the comments and last commas that editors allow in it.

These are blanked out, and `json` reads the rest. The libraries for JSON5 and JSONC take no `#`
comment, and each either passes over a repeated key or takes seconds on a large spec.
"""

from __future__ import annotations

import json
import re
from typing import Any, NoReturn

# An unclosed string or comment matches too, so that no text is scanned twice.
_STRING = r'"(?:[^"\\\n]|\\.)*+"?'
_COMMENT = r"(?://|#)[^\n]*+|/\*(?s:.*?)(?:\*/|\Z)"
_COMMENTS = re.compile(rf"({_STRING})|{_COMMENT}")
_LAST_COMMAS = re.compile(rf"({_STRING}|[\[{{,]\s*+,)|,(?=\s*+[\]}}])")
_BLANK = re.compile(rf"(?:\s|(?>{_COMMENT}))*+")
_START = re.compile(rf'{_BLANK.pattern}\{{{_BLANK.pattern}(?:["}}“”„]|\Z)')


def is_blank(text: str) -> bool:
    """Whether it holds nothing but white space and comments."""
    return bool(_BLANK.fullmatch(text))


def is_meant(text: str) -> bool:
    """Whether it starts as JSON does. Broken JSON is often valid YAML with another meaning."""
    return bool(_START.match(text))


def read(text: str) -> Any:
    """The value in `text`. Raises ValueError, with the line."""
    plain = _LAST_COMMAS.sub(_blanked, _COMMENTS.sub(_blanked, text))
    try:
        return json.loads(plain, object_pairs_hook=_unique_keys, parse_constant=_refuse)
    except json.JSONDecodeError as error:
        raise ValueError(f"line {error.lineno} column {error.colno}: {_cause(error)}") from None


def _blanked(match: re.Match[str]) -> str:
    """As many spaces, so that an error's line and column are those of the file."""
    return match[1] or re.sub(r".", " ", match[0])


def _cause(error: json.JSONDecodeError) -> str:
    rest = error.doc[error.pos :]
    if not rest.strip(" \t\n"):
        return "it ends before its last bracket is closed"
    if not (rest[0].isprintable() or rest[0] in "\t\n"):
        return f"remove the invisible character U+{ord(rest[0]):04X}"
    if rest[0] in "'“”„\N{LEFT SINGLE QUOTATION MARK}":
        return f'text needs straight double quotes ("), not {rest[0]}'
    if rest.startswith(("True", "False", "None")):
        return "write true, false or null, not Python's words"
    if error.msg == "Extra data":
        return "more follows the end of the object, and a spec is one object"
    return error.msg.removesuffix(" at")


def _refuse(word: str) -> NoReturn:
    raise ValueError(f"it has {word}, and a spec's numbers must be finite")


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, value in pairs:
        if key in fields:
            raise ValueError(f"the key {key[:60]!r} appears twice")
        fields[key] = value
    return fields
