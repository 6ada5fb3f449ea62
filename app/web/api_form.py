"""The API's forms: a model or the id of its upload, a spec and samples."""

from __future__ import annotations

import re

from app.web import specs
from app.web.forms import FILE_FIELDS, FormReader
from app.web.problems import invalid
from modelkiln.contracts.parsing import read_fields, read_file
from modelkiln.contracts.spec import Spec

_ENCODED = re.compile(rb"[\w.%+-]+=")
_JOINED_AFTER_COMMENT = re.compile(rb"(?!(?:\xef\xbb\xbf)?\s*\{)[^\r\n#]*#[^\r\n]*")


class Form(FormReader):
    """Refuses any field but those that it is made with."""

    spec: Spec | None = None
    upload: str | None = None

    def _admit(self, name: str, *, is_file: bool) -> None:
        if name not in self._fields:
            raise invalid(name[:200], f"unknown field; the fields are {', '.join(self._fields)}")
        super()._admit(name, is_file=is_file)
        if name in FILE_FIELDS and not is_file:
            raise invalid(name, f"must be a file; with curl, write -F {name}=@PATH")

    def _check_length(self, name: str, length: int) -> None:
        if length > (most := self._spec_limits.bytes):
            raise invalid(name, f"is past the limit of {most:,} bytes (MODELKILN_MAX_SPEC)")

    def _take_text(self, name: str, text: bytes) -> None:
        if name == "upload":
            self.upload = text.decode(errors="replace").strip() or None
        elif self._filename:  # unlike a field that was left blank, an empty file is a mistake
            self.spec = specs.validate(read_file(self._filename[:255], text, self._spec_limits))
        elif text.strip():
            self.spec = specs.validate(read_fields(text, self._spec_limits))

    def _read_encoded(self, body: bytes) -> None:
        """curl labels any body as a form, so one that has no field is taken as the spec."""
        if _ENCODED.match(body) or not body.strip():
            super()._read_encoded(body)
            return
        self._admit("spec", is_file=False)
        if _JOINED_AFTER_COMMENT.fullmatch(body):
            raise invalid(
                "spec",
                "is one line with a comment in it. curl -d removes line breaks, which would "
                "hide the rest of the spec; use --data-binary",
            )
        self._take_text("spec", body)
