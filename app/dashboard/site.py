"""Puts the dashboard into the application."""

from __future__ import annotations

from pathlib import Path

from fastapi import Depends, FastAPI
from fastapi.staticfiles import StaticFiles

from app.dashboard import access
from app.dashboard.headers import SecurityHeaders
from app.dashboard.pages import (
    audit,
    callbacks,
    compare,
    graph,
    history,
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
from app.keys.gate import Needs

PUBLIC = (sign_in, reference)
PRIVATE = {
    **dict.fromkeys(
        (job_list, job, texts, graph, compare, history, workers), Needs("read", "submit")
    ),
    new_job: Needs("submit", "submit"),
    **dict.fromkeys((hooks, callbacks), Needs("read", "admin")),
    **dict.fromkeys((keys, audit), Needs("admin", "admin")),
}
"""For each module of pages, the role that is needed to look, and the one to change something."""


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
