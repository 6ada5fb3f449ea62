"""The form of a spec, which may come with one large file."""

from __future__ import annotations

from collections.abc import AsyncIterator
from typing import Annotated

from fastapi import Depends, Request
from starlette.datastructures import FormData
from starlette.formparsers import MultiPartException, MultiPartParser

from app.dashboard import access
from app.dashboard.access import TheViewer
from app.web import bodies
from app.web.dependencies import TheBackend
from app.web.problems import ApiError

_MOST_FIELDS = 10_000


class _BoundedText(MultiPartParser):
    """Starlette limits each field, and would hold any number of them in memory."""

    _text_bytes = 0

    def on_part_data(self, data: bytes, start: int, end: int) -> None:
        self._text_bytes += end - start if self._current_part.file is None else 0
        if self._text_bytes > self.max_part_size:
            limit = f"{self.max_part_size:,} bytes (MODELKILN_MAX_SPEC)"
            raise ApiError(413, f"The spec is past the limit of {limit}.")
        super().on_part_data(data, start, end)


async def _read(request: Request, upload_bytes: int, text_bytes: int) -> FormData:
    if not request.headers.get("content-type", "").startswith("multipart/form-data"):
        return await request.form(max_fields=_MOST_FIELDS)
    if "content-length" not in request.headers:
        raise ApiError(411, "The form must state its length.")
    if int(request.headers["content-length"]) > upload_bytes + text_bytes:
        limit = f"{upload_bytes:,} bytes (MODELKILN_MAX_UPLOAD)"
        raise ApiError(413, f"The form is past the limit of {limit}.")
    bodies.take_files(request)
    limits = {"max_files": 1, "max_fields": _MOST_FIELDS, "max_part_size": text_bytes}
    try:
        return await _BoundedText(request.headers, request.stream(), **limits).parse()
    except MultiPartException as error:
        raise ApiError(400, error.message) from None


async def _posted(
    request: Request, backend: TheBackend, viewer: TheViewer
) -> AsyncIterator[FormData]:
    settings = backend.settings
    posted = await _read(request, int(settings.max_upload), settings.spec_limits.bytes)
    try:
        access.check_csrf(viewer.token, posted.get("csrf"))
        yield posted
    finally:
        await posted.close()


Posted = Annotated[FormData, Depends(_posted)]
