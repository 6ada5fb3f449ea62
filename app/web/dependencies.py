"""What every endpoint is handed."""

from __future__ import annotations

from typing import Annotated

from fastapi import Depends, Request

from app.storage.backend import Backend


async def _backend(request: Request) -> Backend:
    backend: Backend = request.app.state.backend
    return backend


TheBackend = Annotated[Backend, Depends(_backend)]


async def _base_url(request: Request, backend: TheBackend) -> str:
    return backend.settings.public_url or str(request.base_url).rstrip("/")


BaseUrl = Annotated[str, Depends(_base_url)]
