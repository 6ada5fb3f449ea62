"""The list of jobs. Its address holds its whole state."""

from __future__ import annotations

from typing import get_args

from fastapi import APIRouter, Request, Response
from pydantic import ValidationError

from app.dashboard.access import TheViewer
from app.dashboard.replies import link, render
from app.jobs import service
from app.jobs.schemas import JobFilter
from app.storage.tables import Job, Status
from app.web.dependencies import TheBackend
from modelkiln.contracts.parsing import field_errors
from modelkiln.contracts.targets import TARGET_FACTS

router = APIRouter()

_FILTERS = ("name", "status", "target", "failure_code", "label", "project", "pool")
_LISTS = ("status", "label")


@router.get("/")
@router.get("/jobs")
def list_jobs(request: Request, backend: TheBackend, viewer: TheViewer) -> Response:
    typed = {name: request.query_params.get(name, "").strip() for name in _FILTERS}
    cursor = request.query_params.get("cursor") or None
    given = {name: [text] if name in _LISTS else text for name, text in typed.items() if text}
    jobs: list[Job] = []
    errors, older, newer = {}, None, None
    try:
        wanted = JobFilter.model_validate({**given, "cursor": cursor})
    except ValidationError as error:
        errors = {e.field.partition("[")[0]: e.message for e in field_errors(error.errors())}
    else:
        jobs, last = service.page(backend, wanted, viewer.caller)
        older = last and link("/jobs", typed, cursor=last)
        if cursor:
            before = service.cursor_before(backend, wanted, viewer.caller)
            newer = link("/jobs", typed, cursor=before)
    return render(
        request,
        "jobs.html",
        422 if errors else 200,
        jobs=jobs,
        typed=typed,
        errors=errors,
        older=older,
        newer=newer,
        is_empty=not (jobs or given or cursor) and viewer.caller.may("submit"),
        statuses=get_args(Status),
        targets=list(TARGET_FACTS),
        max_upload=int(backend.settings.max_upload),
    )
