"""Bounds the body of every request, before anything has read it or checked its key.

Starlette's own limit answers in plain text, in place of the problem that names the setting.
"""

from __future__ import annotations

from fastapi import HTTPException, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_LIFTED = "modelkiln.takes_files"


def take_files(request: Request) -> None:
    """Lifts the bound, for a route that has checked its caller and limits its files itself."""
    request.scope[_LIFTED].append(True)


class SmallBodies:
    def __init__(self, app: ASGIApp, most: int) -> None:
        self._app, self._most = app, most

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        total, lifted = 0, scope.setdefault(_LIFTED, [])

        async def counted() -> Message:
            nonlocal total
            message = await receive()
            total += len(message.get("body", b""))
            if total > self._most and not lifted:
                limit = f"{self._most:,} bytes (MODELKILN_MAX_SPEC)"
                raise HTTPException(413, f"The body is past the limit of {limit}.")
            return message

        await self._app(scope, counted, send)
