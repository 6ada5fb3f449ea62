"""What the parts of a spec are made of."""

from __future__ import annotations

import difflib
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


def _printable(text: str) -> str:
    if any(ord(character) < 32 or ord(character) == 127 for character in text):
        raise ValueError("must not contain control characters")
    return text


Name = Annotated[str, Field(min_length=1, max_length=255), AfterValidator(_printable)]
Text = Annotated[str, Field(max_length=1024), AfterValidator(_printable)]
Shape = Annotated[list[Annotated[StrictInt, Field(ge=0)]], Field(max_length=32)]
Number = Annotated[float, Field(strict=True, allow_inf_nan=False)]
Switch = Annotated[StrictBool, BeforeValidator(notation.switch)]


def field_error(field: str, message: str) -> PydanticCustomError:
    """An error from a check of several fields, laid at the one that the user should change."""
    return PydanticCustomError("spec", "{message}", {"field": field, "message": message})


class Closed(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _name_unknown_fields(cls, data: Any) -> Any:
        for key in data if isinstance(data, dict) else ():
            if key not in cls.model_fields:
                nearest = difflib.get_close_matches(str(key), cls.model_fields, n=1, cutoff=0)
                raise field_error(str(key), f"unknown field; did you mean '{nearest[0]}'?")
        return data
