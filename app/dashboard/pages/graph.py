"""The ONNX graph in Netron, which is served from its installed package with its telemetry off."""

from __future__ import annotations

import re
from functools import cache
from importlib.metadata import distribution
from pathlib import Path

from fastapi import APIRouter, Request, Response
from fastapi.responses import FileResponse, HTMLResponse
from jinja2.utils import htmlsafe_json_dumps

from app.dashboard.access import TheJob, root_of
from app.dashboard.headers import POLICY, policy_header
from app.dashboard.replies import render
from app.jobs import history, service
from app.storage.backend import Backend
from app.storage.tables import Job
from app.web.dependencies import TheBackend
from app.web.problems import ApiError
from modelkiln.contracts import origin_table
from modelkiln.contracts.frames import locate
from modelkiln.contracts.places import Location

router = APIRouter()

# Netron takes the whole file into the tab's memory, so a large one waits to be asked for.
_OPENS_AT_ONCE_BYTES = 300 * 1000**2
# Netron needs inline styles, and its page is the only one that may use them.
_POLICY = POLICY | {
    "style-src": "'self' 'unsafe-inline'",
    "img-src": "'self' data: blob:",
    "frame-src": "'none'",
    "frame-ancestors": "'self'",
}
_SERVED = (".css", ".ico", ".js", ".json", ".png")


@router.get("/jobs/{job_id}/graph")
def show_graph(request: Request, job: TheJob, backend: TheBackend, load: bool = False) -> Response:
    size = _size(backend, job)
    opens = load or size <= _OPENS_AT_ONCE_BYTES
    about = {"size": size, "opens": opens, "opens_up_to": _OPENS_AT_ONCE_BYTES}
    return render(request, "graph.html", 200, job=job, **about)


@router.get("/netron/{job_id}.html")
def show_viewer(request: Request, job: TheJob, backend: TheBackend) -> Response:
    """Serves Netron's page for the job's model.onnx.

    As version 0.0.0, Netron sends no telemetry. With no date, it does not lock itself when old.
    """
    ours = (
        '<meta name="version" content="0.0.0">'
        f'<meta name="file" content="../jobs/{job.id}/artifacts/model.onnx">'
        f'<script type="application/json" id="origins">{_origins(backend, job)}</script>'
        '<script type="module" src="../static/origins.js"></script>'
    )
    page = (_folder() / "index.html").read_text(encoding="utf-8")
    page = re.sub(r'<meta name="(?:version|date)"[^>]*>', "", page)
    headers = policy_header(_POLICY) | {"Cache-Control": "no-store"}
    response = HTMLResponse(page.replace("</head>", f"{ours}</head>", 1), headers=headers)
    # Without it, Netron asks another host where the user is, to know whether to ask for consent.
    response.set_cookie("consent", "1", path=f"{root_of(request)}/netron/", samesite="strict")
    return response


@router.get("/netron/{name}")
def get_viewer_file(name: str) -> Response:
    if name not in _files():
        raise ApiError(404, "The viewer has no such file.")
    return FileResponse(_folder() / name)


def _size(backend: Backend, job: Job) -> int:
    return backend.blobs.size(service.artifact(backend, job, "model.onnx").sha256)


def _origins(backend: Backend, job: Job) -> str:
    """What the sidebar adds to each node, as JSON that is safe inside a script element."""
    size = _size(backend, job)
    with backend.database.reading() as session:
        dumps = history.dumps_of(session, job, origin_table.STAGE, job.attempt)
        texts = (dump.text for dump in reversed(dumps) if dump.name == origin_table.NAME)
        rows = origin_table.rows_for(size, texts)
    return htmlsafe_json_dumps(
        [
            {"shared": _lines(row), "nodes": [n.model_dump(exclude_none=True) for n in row.nodes]}
            for row in rows
        ]
    )


def _lines(row: origin_table.Row) -> dict[str, str]:
    place = locate(row.stack) or Location()
    calls = " → ".join(f"{call.file}:{call.line}" for call in place.calls)
    shown = {"line": str(place), "source": place.source, "calls": calls}
    return {name: text for name, text in shown.items() if text}


@cache
def _folder() -> Path:
    return Path(str(distribution("netron").locate_file("netron")))


@cache
def _files() -> set[str]:
    return {file.name for file in _folder().iterdir() if file.suffix in _SERVED}
