"""Reads a spec's YAML as the values that its JSON would have.

PyYAML only parses. Its own values are those of YAML 1.1, where `1e-3` is text, `no` is false,
`010` is 8 and `1:30` is 90, so the meaning of a bare word is decided here, by the field it is in.
"""

from __future__ import annotations

import re
from functools import partial
from typing import Any, Literal

import yaml

from modelkiln.contracts import notation

MOST_CHARACTERS = 256 * 1024
"""Less than for JSON: the parser is pure Python, since the native one crashes on deep nesting."""
MOST_VALUES = 100_000

_Reading = Literal["field", "text", "constant"]
_READINGS: dict[str, _Reading] = {
    **dict.fromkeys(("name", "labels", "output_names", "method", "repairs"), "text"),
    "tensorrt_release": "text",
    "constants": "constant",
}
_STANDARD = "tag:yaml.org,2002:"
_COLLECTIONS = {_STANDARD + "map", _STANDARD + "seq"}
_TYPED: dict[str, tuple[type, ...]] = {
    "int": (int,),
    "float": (float, int),
    "bool": (bool,),
    "null": (type(None),),
}
_BARE = "bare"
_NULLS = ("", "~", "null", "Null", "NULL")
_AMBIGUOUS = re.compile(
    r"yes|no|on|off|(?-i:None)|[-+]?\.?(?:inf|nan)|[-+]?infinity"
    r"|[-+]?(?:0x[0-9a-f_]+|0[ob][0-7_]+|[0-9][0-9_]*(?:[:,] ?[0-9_]+)*(?:\.[0-9_]*)?)"
    r"|\([-+0-9].*|.*[0-9]\)",
    re.IGNORECASE,
)
# In an indent or beside a colon, YAML would take one for part of the key or the value.
_NO_BREAK_SPACE = re.compile(r"^[- ]*+(?:\w++ *+(?:: *+|(?=[ \xa0]*+:)))?\xa0", re.MULTILINE)


class _Parser(yaml.BaseLoader):
    def __init__(self, text: str, depth: int) -> None:
        super().__init__(text)
        self._depth = depth

    def fetch_flow_collection_start(self, token: Any) -> None:
        """Each open bracket slows the reading of every later token."""
        if self.flow_level >= self._depth:
            raise RecursionError
        super().fetch_flow_collection_start(token)

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        if kind is yaml.ScalarNode and implicit[0]:
            return _BARE
        return super().resolve(kind, value, implicit)  # type: ignore[no-untyped-call]


def read(text: str, depth: int) -> Any:
    """The value in `text`, or None if there are only comments.

    Raises ValueError, with the line, and RecursionError past `depth` open brackets.
    """
    if len(text) > MOST_CHARACTERS:
        raise ValueError(f"it is past the limit of {MOST_CHARACTERS:,} characters; use JSON")
    if space := _NO_BREAK_SPACE.search(text):
        line = text.count("\n", 0, space.start()) + 1
        raise ValueError(f"line {line} has a no-break space (U+00A0); use a plain space")
    try:
        parser: Any = partial(_Parser, depth=depth)
        documents = list(yaml.compose_all(text, parser))
    except yaml.MarkedYAMLError as error:
        raise ValueError(_explained(error, text)) from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise ValueError(f"line {line} has the control character U+{error.character:04X}") from None
    if len(documents) > 1:
        raise _fault(documents[1], "a second document starts here, and a spec is one")
    return _Values().of(documents[0], "field") if documents else None


class _Values:
    def __init__(self) -> None:
        self._left = MOST_VALUES
        self._characters_left = 4 * MOST_CHARACTERS

    def of(self, node: yaml.Node, reading: _Reading) -> Any:
        self._count(node)
        if isinstance(node, yaml.ScalarNode):
            return _scalar(node, reading)
        if node.tag not in _COLLECTIONS:
            raise _unknown_tag(node)
        if isinstance(node, yaml.SequenceNode):
            return [self.of(item, reading) for item in node.value]
        return self._mapping(node, reading)

    def _count(self, node: yaml.Node) -> None:
        self._left -= 1
        self._characters_left -= len(node.value) if isinstance(node, yaml.ScalarNode) else 0
        if min(self._left, self._characters_left) < 0:
            raise ValueError(
                f"with its aliases written out, it is past {MOST_VALUES:,} values or 1 MiB"
            )

    def _mapping(self, node: Any, reading: _Reading) -> dict[str, Any]:
        own: dict[str, Any] = {}
        merged: dict[str, Any] | None = None
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise _fault(key, "a key must be text; is a {{ template }} not filled in?")
            self._count(key)
            merges = key.tag == _BARE and key.value == "<<"
            if key.value in own or (merges and merged is not None):
                raise _fault(key, f"the key {key.value[:60]!r} appears twice")
            if node.flow_style and value.tag == _BARE and not value.value:
                raise _fault(
                    key,
                    "a key has no value. Inside { }, a colon needs a space after it and a comma "
                    "ends a value, so write a shape as [1, 3] or 1x3",
                )
            if merges:
                merged = self._merged(value, reading)
            else:
                inner = _READINGS.get(key.value, reading) if reading == "field" else reading
                own[key.value] = self.of(value, inner)
        return (merged or {}) | own

    def _merged(self, node: yaml.Node, reading: _Reading) -> dict[str, Any]:
        value = self.of(node, reading)
        merged: dict[str, Any] = {}
        for part in reversed(value if isinstance(value, list) else [value]):
            if not isinstance(part, dict):
                raise _fault(node, "`<<` takes a mapping, or a list of them")
            merged |= part
        return merged


def _scalar(node: yaml.ScalarNode, reading: _Reading) -> Any:
    if node.tag == _BARE:
        return _bare(node, reading)
    if (tag := node.tag.removeprefix(_STANDARD)) == "str":
        return node.value
    if tag not in _TYPED:
        raise _unknown_tag(node)
    if type(value := _bare(node, "field")) not in _TYPED[tag]:
        raise _fault(node, f"the value is not a plain {tag}")
    return float(str(value)) if tag == "float" else value


def _bare(node: yaml.ScalarNode, reading: _Reading) -> Any:
    text = node.value
    if text in _NULLS:
        return None
    if text == "None" and reading == "field":  # or it would pass for the name of an axis
        raise _fault(node, "write null, not Python's None")
    if reading == "text":
        return text
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    if (number := notation.plain_number(text)) is not None:
        return number
    # A constant has no type that would tell which was meant.
    if reading == "constant" and _AMBIGUOUS.fullmatch(text):
        raise _fault(
            node,
            f"the constant {text[:60]!r} can be read in more than one way. Put it in quotes if it "
            "is text; else write true, false, null, a decimal number or a [list]",
        )
    return text


def _explained(error: yaml.MarkedYAMLError, text: str) -> str:
    mark = error.problem_mark or error.context_mark
    assert mark is not None
    problem = " ".join(filter(None, (error.context, error.problem)))
    if text[mark.index : mark.index + 1] == "\t":
        problem = "YAML takes no tab here; use spaces"
    return f"line {mark.line + 1} column {mark.column + 1}: {problem}"


def _unknown_tag(node: yaml.Node) -> ValueError:
    tag = node.tag.replace(_STANDARD, "!!")[:80]
    return _fault(node, f"the tag {tag!r} is not supported; write plain lists, numbers and text")


def _fault(node: yaml.Node, message: str) -> ValueError:
    return ValueError(f"line {node.start_mark.line + 1}: {message}")
