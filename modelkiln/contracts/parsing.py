"""Reads a spec from text, with errors that name the field."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError

from modelkiln.contracts.spec import Spec

MAX_SPEC_BYTES = 1024 * 1024


class FieldError(BaseModel):
    """What is wrong with one field."""

    model_config = ConfigDict(frozen=True)

    field: str
    message: str


class SpecError(ValueError):
    def __init__(self, errors: Sequence[FieldError]) -> None:
        super().__init__("; ".join(f"{error.field}: {error.message}" for error in errors))
        self.errors = list(errors)


def parse_spec(text: str | bytes) -> Spec:
    return validate_spec(read_fields(text))


def read_fields(text: str | bytes) -> dict[str, Any]:
    """The JSON object in `text`, before its fields are checked."""
    try:
        if len(text) > MAX_SPEC_BYTES:
            raise ValueError(f"it is past the limit of {MAX_SPEC_BYTES:,} bytes")
        fields = json.loads(text, object_pairs_hook=_unique_keys)
        # Finds NaN and lone surrogates, which Python's parser takes and no database does.
        json.dumps(fields, allow_nan=False, ensure_ascii=False).encode()
    except RecursionError:
        raise _whole_spec("is nested too deeply") from None
    except ValueError as error:
        raise _whole_spec(f"cannot be read as JSON: {error}") from None
    if not isinstance(fields, dict):
        raise _whole_spec('must be a JSON object, such as {"inputs": [...]}')
    return fields


def validate_spec(fields: Mapping[str, Any]) -> Spec:
    try:
        return Spec.model_validate(fields)
    except ValidationError as error:
        raise SpecError(field_errors(error.errors())) from None


def field_errors(errors: Sequence[Mapping[str, Any]]) -> list[FieldError]:
    """Pydantic's errors, one a field. The input is left out, since it may hold a secret."""
    messages: dict[str, str] = {}
    for error in errors:
        # A union's members appear in the location as if they were fields.
        parts = [part for part in error["loc"] if part not in ("int", "float", "[key]")]
        if error["type"] == "spec":
            parts.append(error["ctx"]["field"])
        path = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in parts)
        message = error["msg"].removeprefix("Value error, ").removeprefix("Input ")
        if error.get("input") == -1 and "shape" in path:
            message = "-1 is not a size; give the usual size, with min_shape and max_shape"
        messages[path.removeprefix(".")[:200] or "spec"] = message
    return [FieldError(field=field, message=message) for field, message in messages.items()]


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, value in pairs:
        if key in fields:
            raise ValueError(f"the key {key!r} appears twice")
        fields[key] = value
    return fields


def _whole_spec(message: str) -> SpecError:
    return SpecError([FieldError(field="spec", message=message)])
