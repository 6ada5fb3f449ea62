"""Reads a spec from JSON or YAML, with errors that name the field."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError, ValidationInfo, field_validator

from modelkiln.contracts import json_text, yaml_text
from modelkiln.contracts.places import Frozen
from modelkiln.contracts.spec import Spec

MAX_SPEC_BYTES = 1024 * 1024
MAX_ERRORS = 20
_FIELD_CHARACTERS, _MESSAGE_CHARACTERS = 200, 1000
_FENCED = re.compile(r"(\s*+)```\w*+[ ]*+(\n.*)```\s*+", re.DOTALL)


@dataclass(frozen=True)
class SpecLimits:
    bytes: int = MAX_SPEC_BYTES
    depth: int = 64


_USUAL = SpecLimits()


class FieldError(Frozen):
    """What is wrong with one field."""

    field: str
    message: str

    @field_validator("field", "message")
    @classmethod
    def _shorten(cls, text: str, info: ValidationInfo) -> str:
        """Either may quote the request."""
        return text[: _FIELD_CHARACTERS if info.field_name == "field" else _MESSAGE_CHARACTERS]


class SpecError(ValueError):
    def __init__(self, errors: Sequence[FieldError]) -> None:
        self.errors = list(errors[:MAX_ERRORS])
        said = "; ".join(f"{error.field}: {error.message}" for error in self.errors)
        super().__init__(said + ("; and more fields" if len(errors) > MAX_ERRORS else ""))


def read_fields(data: str | bytes, limits: SpecLimits = _USUAL) -> dict[str, Any]:
    """The JSON or YAML object in `data`, before its fields are checked."""
    if len(data) > limits.bytes:
        raise _whole_spec(f"is past the limit of {limits.bytes:,} bytes (MODELKILN_MAX_SPEC)")
    text = _text_of(data)
    if json_text.is_blank(text):
        raise _whole_spec(_not_an_object(None))
    is_json = json_text.is_meant(text)
    try:
        fields = json_text.read(text) if is_json else yaml_text.read(text, limits.depth)
        # Finds 1e999 and lone surrogates, which Python's parser takes and no database does.
        json.dumps(fields, allow_nan=False, ensure_ascii=False).encode()
    except RecursionError:
        raise _too_deep(limits) from None
    except ValueError as error:
        form = "JSON" if is_json else "YAML or JSON"
        raise _whole_spec(f"cannot be read as {form}: {error}") from None
    if not isinstance(fields, dict):
        raise _whole_spec(_not_an_object(fields))
    check_depth(fields, limits)
    return fields


def _text_of(data: str | bytes) -> str:
    """The spec's text, with one kind of line end and no code fence. Lines keep their numbers."""
    try:
        text = data if isinstance(data, str) else data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        message = f"line {line} is in neither UTF-8 nor UTF-16; save the file as UTF-8"
        raise _whole_spec(message) from None
    text = re.sub(r"\r\r?\n|\r", "\n", text.removeprefix("\ufeff"))
    return fenced[1] + fenced[2] if (fenced := _FENCED.fullmatch(text)) else text


def read_file(name: str, data: bytes, limits: SpecLimits = _USUAL) -> dict[str, Any]:
    """As `read_fields`, with errors that name the file."""
    try:
        return read_fields(data, limits)
    except SpecError as error:
        raise _whole_spec(f"{error.errors[0].message} (in {name!r})") from None


def check_depth(fields: Mapping[str, Any], limits: SpecLimits = _USUAL) -> None:
    level: list[Any] = [fields]
    for _ in range(limits.depth):
        inner = (v for each in level for v in (each if isinstance(each, list) else each.values()))
        if not (level := [value for value in inner if isinstance(value, dict | list)]):
            return
    raise _too_deep(limits)


def _too_deep(limits: SpecLimits) -> SpecError:
    return _whole_spec(
        f"is nested too deeply; the limit is {limits.depth} levels (MODELKILN_MAX_SPEC_DEPTH)"
    )


def validate_spec(fields: Mapping[str, Any]) -> Spec:
    try:
        return Spec.model_validate(fields)
    except ValidationError as error:
        raise SpecError(field_errors(error.errors())) from None


def field_errors(errors: Sequence[Mapping[str, Any]]) -> list[FieldError]:
    """Pydantic's errors, one a field, up to one more than a SpecError keeps.

    The input is left out, since it may hold a secret.
    """
    messages: dict[str, str] = {}
    for error in errors:
        # A union's members appear in the location as if they were fields.
        parts = [part for part in error["loc"] if part not in ("int", "float", "[key]")]
        if error["type"] == "spec":
            parts.append(error["ctx"]["field"])
        path = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in parts)
        message = error["msg"].removeprefix("Value error, ").removeprefix("Input ")
        messages[path.removeprefix(".") or "spec"] = message
        if len(messages) > MAX_ERRORS:
            break
    return [FieldError(field=field, message=message) for field, message in messages.items()]


def _not_an_object(value: Any) -> str:
    if value is None:
        return "is empty; write {} for the defaults"
    if isinstance(value, str) and value.endswith((".json", ".yaml", ".yml")):
        return "is a file's name, not its content; with curl, write -F spec=@PATH"
    return 'must be a JSON or YAML object, such as {"inputs": [...]}'


def _whole_spec(message: str) -> SpecError:
    return SpecError([FieldError(field="spec", message=message)])
