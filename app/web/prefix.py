"""Serves the application under the path of the public URL."""

from __future__ import annotations

from urllib.parse import unquote

from starlette.types import ASGIApp, Receive, Scope, Send


class PathPrefix:
    """Takes a request with the prefix or without, since some proxies strip it and others do not."""

    def __init__(self, app: ASGIApp, prefix: str) -> None:
        self._app, self._prefix = app, unquote(prefix)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            path = scope["path"]
            if f"{path}/".startswith(f"{self._prefix}/"):
                path = path.removeprefix(self._prefix) or "/"
            scope.update(root_path=self._prefix, path=self._prefix + path, own_path=path)
        await self._app(scope, receive, send)


def own_path(scope: Scope) -> str:
    """Gives the request's path without the prefix."""
    return str(scope["own_path"])
