"""What every endpoint is handed."""

from __future__ import annotations

from typing import Annotated, Any

from fastapi import Depends, Query, Request

from app.storage.backend import Backend


def from_state(name: str) -> Any:
    """A dependency on what `create_app` has put in the application's state."""

    async def find(request: Request) -> Any:
        return getattr(request.app.state, name)

    return Depends(find)


TheBackend = Annotated[Backend, from_state("backend")]


def base_url(request: Request) -> str:
    backend: Backend = request.app.state.backend
    return backend.settings.public_url or str(request.base_url).rstrip("/")


BaseUrl = Annotated[str, Depends(base_url)]
Wait = Annotated[
    float,
    Query(
        ge=0,
        le=3600,
        description="Hold the reply until the work has ended, for up to this many seconds. The "
        "most is 3600.",
    ),
]
