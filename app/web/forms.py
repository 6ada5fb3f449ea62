"""Reads a form as it arrives, with its files going straight to the data directory.

Starlette's own reader would spool a model to the system's temporary folder, and would apply no
limit until it had taken all of it.
"""

from __future__ import annotations

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, asynccontextmanager
from dataclasses import dataclass
from pathlib import PureWindowsPath
from typing import Self
from urllib.parse import parse_qsl

from anyio import to_thread
from fastapi import Request
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header

from app.storage.backend import Backend
from app.storage.blobs import Staged, Staging
from app.web import bodies
from app.web.problems import ApiError, invalid

FILE_FIELDS = ("model", "samples")
_BATCH_BYTES = 1024**2
_FRAMING_BYTES = 64 * 1024
_MOST_FIELDS = 10_000


@dataclass(frozen=True)
class Received:
    filename: str
    staged: Staged

    @property
    def sha256(self) -> str:
        return self.staged.sha256


class FormReader(ABC):
    """A subclass says what to do with the text."""

    def __init__(self, backend: Backend, fields: Collection[str]) -> None:
        self._scratch, self._fields, self._cleanup = backend.scratch.path, fields, ExitStack()
        self._file_fields = [name for name in FILE_FIELDS if name in fields]
        self._limit = int(backend.settings.max_upload)
        self._spec_limits = backend.settings.spec_limits
        self.files: dict[str, Received] = {}
        self._seen: set[str] = set()
        self._header, self._text = bytearray(), bytearray()
        self._name = self._filename = ""
        self._staging: Staging | None = None
        self._ended = False

    def _admit(self, name: str, *, is_file: bool) -> None:
        """Raises if the field that is about to begin is unwanted."""
        if name in self._seen:
            raise invalid(name, "is given twice")
        if len(self._seen) >= _MOST_FIELDS:
            raise ApiError(400, f"Too many fields. Maximum number of fields is {_MOST_FIELDS}.")
        self._seen.add(name)

    @abstractmethod
    def _check_length(self, name: str, length: int) -> None:
        """Raises if the text that has come so far is too long."""

    @abstractmethod
    def _take_text(self, name: str, text: bytes) -> None: ...

    @asynccontextmanager
    async def read(self, request: Request) -> AsyncIterator[Self]:
        """Reads the whole form. Its files are removed at the end of the block."""
        kind, options = parse_options_header(request.headers.get("content-type"))
        with self._cleanup:
            if kind == b"multipart/form-data" and b"boundary" in options:
                await self._read_multipart(request, options[b"boundary"])
            elif kind == b"application/x-www-form-urlencoded":
                await to_thread.run_sync(self._read_encoded, await request.body())
            elif kind:
                fields = ", ".join(self._fields)
                raise ApiError(415, f"Send multipart/form-data with the fields {fields}.")
            yield self

    def _read_encoded(self, body: bytes) -> None:
        # Latin-1 keeps each byte, so that a spec in UTF-16 arrives whole.
        for name, value in parse_qsl(body.decode("latin-1"), True, encoding="latin-1"):
            self._admit(name, is_file=False)
            self._take_text(name, value.encode("latin-1"))

    async def _read_multipart(self, request: Request, boundary: bytes) -> None:
        most = len(self._file_fields) * self._limit + self._spec_limits.bytes + _FRAMING_BYTES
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
            # One batch is hashed and written while the next arrives.
            with ThreadPoolExecutor(1) as thread:
                parsing = thread.submit(int)
                async for chunk in request.stream():
                    batch += chunk
                    if (total := total + len(chunk)) > most:
                        raise self._too_large("request")
                    if len(batch) >= _BATCH_BYTES or not chunk:
                        await asyncio.wrap_future(parsing)
                        parsing = thread.submit(parser.write, bytes(batch))
                        batch.clear()
                await asyncio.wrap_future(parsing)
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
        if self._filename and self._name in self._file_fields:
            self._staging = Staging(self._scratch)
            self._cleanup.callback(self._staging.discard)

    def _on_data(self, data: bytes, start: int, end: int) -> None:
        if self._staging is None:
            self._text += data[start:end]
            self._check_length(self._name, len(self._text))
        elif self._staging.size + end - start > self._limit:
            raise self._too_large(self._name)
        else:
            self._staging.write(data[start:end])

    def _on_part_end(self) -> None:
        if self._staging is None:
            self._take_text(self._name, bytes(self._text))
        else:
            printable = "".join(filter(str.isprintable, PureWindowsPath(self._filename).name))
            self.files[self._name] = Received(printable[:255], self._staging.finish())
        self._name, self._filename, self._staging = "", "", None
        self._text.clear()

    def _on_end(self) -> None:
        self._ended = True

    def _too_large(self, what: str) -> ApiError:
        limit = f"{self._limit:,} bytes a file (MODELKILN_MAX_UPLOAD)"
        return ApiError(413, f"The {what} is past the limit of {limit}.")
