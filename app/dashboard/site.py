"""Puts the dashboard into the application."""

from __future__ import annotations

from http import HTTPStatus
from pathlib import Path
from urllib.parse import urlencode

from fastapi import Depends, FastAPI, Request, Response
from fastapi.staticfiles import StaticFiles

from app.dashboard import access
from app.dashboard.headers import SecurityHeaders
from app.dashboard.pages import (
    callbacks,
    compare,
    graph,
    hooks,
    job,
    job_list,
    keys,
    new_job,
    reference,
    sign_in,
    texts,
    workers,
)
from app.dashboard.replies import go_to, render
from app.keys.gate import Needs
from app.web.problems import ApiError

PUBLIC = (sign_in, reference)
PRIVATE = {
    **dict.fromkeys((job_list, job, texts, graph, compare, workers), Needs("read", "submit")),
    new_job: Needs("submit", "submit"),
    **dict.fromkeys((hooks, callbacks), Needs("read", "admin")),
    keys: Needs("admin", "admin"),
}


def install(app: FastAPI) -> None:
    for public in PUBLIC:
        app.include_router(
            public.router, include_in_schema=False, dependencies=[Depends(access.recognise)]
        )
    for private, needs in PRIVATE.items():
        app.include_router(
            private.router, include_in_schema=False, dependencies=[access.guard(needs)]
        )
    app.mount("/static", StaticFiles(directory=Path(__file__).with_name("static")))
    app.add_middleware(SecurityHeaders)


def error_page(request: Request, error: ApiError) -> Response | None:
    """None where the reader is a program, which gets a problem document."""
    accepted = request.headers.get("accept", "")
    ours = hasattr(request.state, "viewer")
    if request.url.path.startswith("/v1/") or accepted == "application/json":
        return None
    if not ours and "text/html" not in accepted:
        return None
    if error.status == 401:
        wanted = f"{request.url.path}?{request.url.query}".removesuffix("?")
        back = request.method == "GET" and wanted != "/"
        return go_to(f"/login?{urlencode({'next': wanted})}" if back else "/login")
    title = HTTPStatus(error.status).phrase.capitalize()
    detail = "There is no page at this address." if error.detail == "Not Found" else error.detail
    response = render(request, "error.html", error.status, title=title, detail=detail)
    response.headers.update(error.headers or {})
    return response
