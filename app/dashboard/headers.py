"""The headers that keep a browser from running, framing or caching what it should not."""

from __future__ import annotations

from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from app.web.prefix import own_path

POLICY = {
    "default-src": "'none'",
    "script-src": "'self'",
    "style-src": "'self'",
    "img-src": "'self'",
    "connect-src": "'self'",
    "frame-src": "'self'",
    "form-action": "'self'",
    "base-uri": "'none'",
    "frame-ancestors": "'none'",
}
"""Allows only the service's own files, and no inline script or style. `pages/graph.py` relaxes it
for Netron's page alone."""


def policy_header(policy: dict[str, str]) -> dict[str, str]:
    return {"Content-Security-Policy": "; ".join(f"{k} {v}" for k, v in policy.items())}


_DEFAULTS = policy_header(POLICY) | {
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
}


class SecurityHeaders:
    """Adds them to every reply outside the API, unless the reply has its own."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or own_path(scope).startswith("/v1/"):
            await self._app(scope, receive, send)
            return
        # Nothing of a job outlives the session in a cache. Our own files are only revalidated.
        caching = "no-cache" if own_path(scope).startswith(("/static/", "/netron/")) else "no-store"

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                for name, value in (_DEFAULTS | {"Cache-Control": caching}).items():
                    headers.setdefault(name, value)
            await send(message)

        await self._app(scope, receive, send_with_headers)
