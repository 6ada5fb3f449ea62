"""Reads a form as it arrives, with its files going straight to the data directory.

Starlette's own reader would spool a model to the system's temporary folder, and would apply no
limit until it had taken all of it.
"""

from __future__ import annotations

import re
from collections.abc import AsyncIterator, Collection
from contextlib import ExitStack, asynccontextmanager
from dataclasses import dataclass, field
from pathlib import PureWindowsPath
from urllib.parse import parse_qsl

from anyio import to_thread
from fastapi import Request
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header

from app.storage.backend import Backend
from app.storage.blobs import Staged, Staging
from app.web import bodies, specs
from app.web.problems import ApiError, invalid
from modelkiln.contracts.parsing import read_fields, read_file
from modelkiln.contracts.spec import Spec

_FILE_FIELDS = ("model", "samples")
_BATCH_BYTES = 1024**2
_FRAMING_BYTES = 64 * 1024
_ENCODED = re.compile(rb"[\w.%+-]+=")
_JOINED_AFTER_COMMENT = re.compile(rb"(?!(?:\xef\xbb\xbf)?\s*\{)[^\r\n#]*#[^\r\n]*")


@dataclass(frozen=True)
class Received:
    filename: str
    staged: Staged


@dataclass
class Form:
    files: dict[str, Received] = field(default_factory=dict)
    spec: Spec | None = None
    upload: str | None = None


@asynccontextmanager
async def read_form(
    request: Request, backend: Backend, fields: Collection[str]
) -> AsyncIterator[Form]:
    """Its files are removed at the end of the block."""
    kind, options = parse_options_header(request.headers.get("content-type"))
    with ExitStack() as cleanup:
        reader = _Reader(backend, fields, cleanup)
        if kind == b"multipart/form-data" and b"boundary" in options:
            await reader.read_multipart(request, options[b"boundary"])
        elif kind == b"application/x-www-form-urlencoded":
            await to_thread.run_sync(reader.read_encoded, await request.body())
        elif kind:
            raise ApiError(415, f"Send multipart/form-data with the fields {', '.join(fields)}.")
        yield reader.form


class _Reader:
    def __init__(self, backend: Backend, fields: Collection[str], cleanup: ExitStack) -> None:
        self._backend, self._fields, self._cleanup = backend, fields, cleanup
        self._limit = int(backend.settings.max_upload)
        self._spec_limits = backend.settings.spec_limits
        self.form = Form()
        self._seen: set[str] = set()
        self._header = bytearray()
        self._name = self._filename = ""
        self._text = bytearray()
        self._staging: Staging | None = None
        self._ended = False

    def _take_text(self, name: str, text: bytes) -> None:
        if name == "upload":
            self.form.upload = text.decode(errors="replace").strip() or None
        elif self._filename:  # unlike a field that was left blank, an empty file is a mistake
            self.form.spec = specs.validate(
                read_file(self._filename[:255], text, self._spec_limits)
            )
        elif text.strip():
            self.form.spec = specs.validate(read_fields(text, self._spec_limits))

    def read_encoded(self, body: bytes) -> None:
        if body.strip() and not _ENCODED.match(body):  # curl labels any body as a form
            self._admit("spec", is_file=False)
            if _JOINED_AFTER_COMMENT.fullmatch(body):
                raise invalid(
                    "spec",
                    "is one line with a comment in it. curl -d removes line breaks, which would "
                    "hide the rest of the spec; use --data-binary",
                )
            self._take_text("spec", body)
            return
        # Latin-1 keeps each byte, so that a spec in UTF-16 arrives whole.
        for name, value in parse_qsl(body.decode("latin-1"), True, encoding="latin-1"):
            self._admit(name, is_file=False)
            self._take_text(name, value.encode("latin-1"))

    async def read_multipart(self, request: Request, boundary: bytes) -> None:
        files = sum(name in self._fields for name in _FILE_FIELDS)
        most = files * self._limit + self._spec_limits.bytes + _FRAMING_BYTES
        if int(request.headers.get("content-length", 0)) > most:
            raise self._too_large("request")
        bodies.take_files(request)
        batch, total = bytearray(), 0
        try:
            parser = MultipartParser(
                boundary,
                {
                    "on_header_field": self._on_header,
                    "on_header_value": self._on_header,
                    "on_header_end": self._on_header_end,
                    "on_headers_finished": self._on_part_begin,
                    "on_part_data": self._on_data,
                    "on_part_end": self._on_part_end,
                    "on_end": self._on_end,
                },
            )
            async for chunk in request.stream():
                batch += chunk
                if (total := total + len(chunk)) > most:
                    raise self._too_large("request")
                if len(batch) >= _BATCH_BYTES or not chunk:
                    await to_thread.run_sync(parser.write, bytes(batch))
                    batch.clear()
        except FormParserError as error:
            raise ApiError(400, f"The multipart body is malformed: {error}") from None
        if not self._ended:
            raise ApiError(400, "The multipart body ends before its closing boundary.")

    def _on_header(self, data: bytes, start: int, end: int) -> None:
        self._header += data[start:end]

    def _on_header_end(self) -> None:
        header, wanted = bytes(self._header), b"content-disposition"
        self._header.clear()
        if header.lower().startswith(wanted):
            options = parse_options_header(header[len(wanted) :])[1]
            self._name = options.get(b"name", b"").decode(errors="replace")
            self._filename = options.get(b"filename", b"").decode(errors="replace")

    def _on_part_begin(self) -> None:
        self._admit(self._name, is_file=bool(self._filename))
        if self._name in _FILE_FIELDS:
            self._staging = Staging(self._backend.scratch.path)
            self._cleanup.callback(self._staging.discard)

    def _admit(self, name: str, *, is_file: bool) -> None:
        if name not in self._fields:
            raise invalid(name[:200], f"unknown field; the fields are {', '.join(self._fields)}")
        if name in self._seen:
            raise invalid(name, "is given twice")
        if name in _FILE_FIELDS and not is_file:
            raise invalid(name, f"must be a file; with curl, write -F {name}=@PATH")
        self._seen.add(name)

    def _on_data(self, data: bytes, start: int, end: int) -> None:
        if self._staging is None:
            self._text += data[start:end]
            if len(self._text) > (most := self._spec_limits.bytes):
                message = f"is past the limit of {most:,} bytes (MODELKILN_MAX_SPEC)"
                raise invalid(self._name, message)
        elif self._staging.size + end - start > self._limit:
            raise self._too_large(self._name)
        else:
            self._staging.write(data[start:end])

    def _on_part_end(self) -> None:
        if self._staging is None:
            self._take_text(self._name, bytes(self._text))
        else:
            printable = "".join(filter(str.isprintable, PureWindowsPath(self._filename).name))
            self.form.files[self._name] = Received(printable[:255], self._staging.finish())
        self._name, self._filename, self._staging = "", "", None
        self._text.clear()

    def _on_end(self) -> None:
        self._ended = True

    def _too_large(self, what: str) -> ApiError:
        limit = f"{self._limit:,} bytes a file (MODELKILN_MAX_UPLOAD)"
        return ApiError(413, f"The {what} is past the limit of {limit}.")
