"""The forms of hooks and subscriptions, whose secrets are never sent back to the browser."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Annotated, Any

from fastapi import Depends
from pydantic import ValidationError

from app.dashboard import access
from app.web.problems import ApiError, invalid
from app.web.signatures import Rotation
from modelkiln.contracts.parsing import SpecError, field_errors, read_fields

OVERLAPS = {"86400": "for a day", "3600": "for an hour", "604800": "for a week", "0": "no longer"}
_SECRET_FIELDS = ("secret", "token")
_MAY_HOLD_A_SECRET = re.compile("secret|token|callback|key|[?@]", re.IGNORECASE)


@dataclass
class Typed:
    values: dict[str, str] = field(default_factory=dict)
    errors: dict[str, str] = field(default_factory=dict)

    def given(self, *names: str) -> dict[str, Any]:
        return {name: text for name in names if (text := self.values.get(name, "").strip())}

    def document(self, name: str) -> dict[str, Any]:
        """The JSON or YAML in a text area."""
        try:
            return read_fields(self.values[name]) if self.given(name) else {}
        except SpecError as error:
            raise invalid(name, error.errors[0].message) from None

    def shown(self, name: str) -> str:
        text = self.values.get(name, "")
        plain = name in ("name", "pattern")
        return (
            ""
            if name in _SECRET_FIELDS or (not plain and _MAY_HOLD_A_SECRET.search(text))
            else text
        )

    def rotation(self) -> Rotation:
        return Rotation.model_validate(self.given("secret", "overlap_seconds"))

    @contextmanager
    def checked(self, fields: Collection[str], otherwise: str) -> Iterator[None]:
        """Keeps what is wrong in `errors`, at one of the form's `fields`."""
        try:
            yield
            return
        except ValidationError as error:
            faults = field_errors(error.errors())
        except ApiError as error:
            if not error.errors:
                raise
            faults = list(error.errors)
        for fault in faults:
            head = re.split(r"[.\[]", fault.field)[0]
            where = head if head in fields else otherwise
            text = fault.message if where == fault.field else f"at {fault.field}: {fault.message}"
            self.errors.setdefault(where, text)


async def _posted(values: Annotated[dict[str, str], access.CONFIRMED]) -> Typed:
    return Typed(values)


Posted = Annotated[Typed, Depends(_posted)]
