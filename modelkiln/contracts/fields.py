"""What the parts of a spec are made of."""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterable
from itertools import islice
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    StrictBool,
    StrictInt,
    model_validator,
)
from pydantic_core import PydanticCustomError

from modelkiln.contracts import notation
from modelkiln.contracts.notation import MAX_AXES

_MOST_COMPARED, _COMPARED_CHARACTERS = 1024, 40


def printable(text: str) -> str:
    if any(ord(character) < 32 or ord(character) == 127 for character in text):
        raise ValueError("must not contain control characters")
    return text


Name = Annotated[str, Field(min_length=1, max_length=255), AfterValidator(printable)]
Text = Annotated[str, Field(max_length=1024), AfterValidator(printable)]
Shape = Annotated[
    list[Annotated[StrictInt, Field(ge=0)]], Field(max_length=MAX_AXES, fail_fast=True)
]
Number = Annotated[float, Field(strict=True, allow_inf_nan=False)]
Switch = Annotated[StrictBool, BeforeValidator(notation.switch)]


def matching(pattern: str, rule: str) -> tuple[Any, ...]:
    """Gives the annotations of a text that must match. Its error states `rule`, not the pattern."""

    def check(text: Any) -> Any:
        if isinstance(text, str) and not re.fullmatch(pattern, text):
            raise ValueError(rule)
        return text

    return Field(pattern=f"^{pattern}$"), BeforeValidator(check)


def field_error(field: str, message: str) -> PydanticCustomError:
    """An error from a check of several fields, laid at the one that the user should change."""
    return PydanticCustomError("spec", "{message}", {"field": field, "message": message})


def nearest(name: str, names: Iterable[str]) -> str | None:
    """Compares only the ends of long names, since difflib's time grows with their length cubed."""
    by_end = {each[-_COMPARED_CHARACTERS:]: each for each in islice(names, _MOST_COMPARED)}
    found = difflib.get_close_matches(name[-_COMPARED_CHARACTERS:], by_end, n=1, cutoff=0)
    return by_end[found[0]] if found else None


class Closed(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _name_unknown_fields(cls, data: Any) -> Any:
        for key in data if isinstance(data, dict) else ():
            if key not in cls.model_fields:
                guess = nearest(str(key), cls.model_fields)
                raise field_error(str(key), f"unknown field; did you mean '{guess}'?")
        return data
