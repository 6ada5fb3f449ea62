"""The spec's form as a browser posts it: many short fields, and perhaps a file of samples."""

from __future__ import annotations

from collections.abc import AsyncIterator
from typing import Annotated

from fastapi import Depends, Request

from app.dashboard import access
from app.dashboard.access import TheViewer
from app.storage.backend import Backend
from app.web.dependencies import TheBackend
from app.web.forms import FormReader
from app.web.problems import ApiError


class PostedSpec(FormReader):
    def __init__(self, backend: Backend) -> None:
        super().__init__(backend, ["samples"])
        self.texts: dict[str, str] = {}
        self._taken = 0

    def _check_length(self, name: str, length: int) -> None:
        if self._taken + length > (most := self._spec_limits.bytes):
            limit = f"{most:,} bytes (MODELKILN_MAX_SPEC)"
            raise ApiError(413, f"The spec is past the limit of {limit}.")

    def _take_text(self, name: str, text: bytes) -> None:
        self.texts[name] = text.decode(errors="replace")
        self._taken += len(text)


async def _posted(
    request: Request, backend: TheBackend, viewer: TheViewer
) -> AsyncIterator[PostedSpec]:
    async with PostedSpec(backend).read(request) as posted:
        access.check_csrf(viewer.token, posted.texts.get("csrf"))
        yield posted


ThePostedSpec = Annotated[PostedSpec, Depends(_posted)]
