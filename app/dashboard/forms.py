"""What a form holds: the text of each field as it was typed, and what is wrong with it."""

from __future__ import annotations

import re
import secrets
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Annotated, Any

from fastapi import Depends, Request
from pydantic import ValidationError

from app.dashboard import access
from app.dashboard.access import TheViewer
from app.web.problems import ApiError, invalid
from modelkiln.contracts.parsing import FieldError, SpecError, field_errors, read_fields

WHOLE = ""
"""The key of an error that is no one field's."""
_SECRET_KEY = r"""(?:\bsecret|secret_access_key|session_token|^\W?["']?token)["']?\s*:\s*["']?"""
_SECRET = re.compile(rf"""(whsec_|{_SECRET_KEY})[^\s"',}}]+""", re.MULTILINE)
_OF_PYDANTIC = re.compile(r"^(?:String|Value|List|Dictionary) (?=should)")


@dataclass
class Form:
    values: dict[str, str] = field(default_factory=dict)
    errors: dict[str, str] = field(default_factory=dict)
    labels: dict[str, str] = field(default_factory=dict)
    """Filled in as the fields are rendered, for the list of errors above them."""
    refused_with: int = 422

    @classmethod
    def of_query(cls, request: Request, *names: str) -> Form:
        return cls({name: request.query_params.get(name, "").strip() for name in names})

    @property
    def status(self) -> int:
        return self.refused_with if self.errors else 200

    @property
    def once(self) -> str:
        """Gives the token that stays the same however often this form is shown or sent."""
        if not self.values.get("once"):
            self.values["once"] = secrets.token_hex(16)
        return self.values["once"]

    def shown(self, name: str) -> str:
        return self.values.get(name, "")

    def masked(self, name: str) -> str:
        """Gives a document with … for each secret. Sent back unchanged, that is refused."""
        return _SECRET.sub(r"\1…", self.shown(name))

    def label(self, name: str, text: str) -> str:
        self.labels[name] = text
        return ""

    def given(self, *names: str) -> dict[str, Any]:
        return {name: text for name in names if (text := self.values.get(name, "").strip())}

    def document(self, name: str, own_fields: Collection[str] = ()) -> dict[str, Any]:
        """Reads the JSON or YAML of a text area, which must leave `own_fields` to the form."""
        try:
            fields = read_fields(self.values[name]) if self.given(name) else {}
        except SpecError as error:
            raise invalid(name, error.errors[0].message) from None
        if twice := [key for key in fields if key in own_fields]:
            raise invalid(name, f"'{twice[0]}' has a field of its own in this form")
        return fields

    @contextmanager
    def checked(self, fields: Collection[str], otherwise: str = WHOLE) -> Iterator[None]:
        """Keeps each refusal in `errors`: at the one of `fields` that it names, or `otherwise`."""
        faults: list[FieldError] = []
        try:
            yield
        except ValidationError as error:
            faults = field_errors(error.errors())
        except SpecError as error:
            faults = error.errors
        except ApiError as error:
            faults, self.refused_with = list(error.errors or ()), error.status
            if not faults:
                self.errors[WHOLE] = error.detail
        for fault in faults:
            message = "is required" if fault.message == "Field required" else fault.message
            where, text = self._placed(
                fault.field, _OF_PYDANTIC.sub("", message), fields, otherwise
            )
            self.errors.setdefault(where, text)

    def _placed(
        self, path: str, message: str, fields: Collection[str], otherwise: str
    ) -> tuple[str, str]:
        head, _, inner = re.sub(r"\[\d+\]$", "", path).partition(".")
        if head in fields:
            return head, f"at {inner}: {message}" if inner else message
        return otherwise, message if path == otherwise else f"at {path}: {message}"


async def _posted(request: Request, viewer: TheViewer) -> Form:
    values = await access.small_form(request)
    access.check_csrf(viewer.token, values.pop("csrf", None))
    return Form(values)


Posted = Annotated[Form, Depends(_posted)]
"""A form without files, from the viewer's own page."""
