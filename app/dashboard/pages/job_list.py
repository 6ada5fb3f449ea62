"""The list of jobs. Its address holds its whole state."""

from __future__ import annotations

from typing import get_args

from fastapi import APIRouter, Request, Response

from app.dashboard.access import TheViewer, root_of
from app.dashboard.forms import Form
from app.dashboard.replies import link, render
from app.jobs import service
from app.jobs.schemas import JobFilter
from app.keys import service as keys
from app.storage.tables import Job, Status
from app.web.dependencies import TheBackend
from modelkiln.contracts.targets import TARGET_FACTS

router = APIRouter()

_FILTERS = ("name", "status", "target", "failure_code", "label", "project", "pool")
_LISTS = ("status", "label")


@router.get("/")
@router.get("/jobs")
def list_jobs(request: Request, backend: TheBackend, viewer: TheViewer) -> Response:
    form, cursor = Form.of_query(request, *_FILTERS), request.query_params.get("cursor") or None
    typed, address = form.given(*_FILTERS), f"{root_of(request)}/jobs"
    given = {name: [text] if name in _LISTS else text for name, text in typed.items()}
    jobs: list[Job] = []
    older = newer = None
    with form.checked([*_FILTERS, "cursor"]):
        wanted = JobFilter.model_validate({**given, "cursor": cursor})
        wanted = wanted.model_copy(update={"name": None, "search": wanted.name})
        jobs, last = service.page(backend, wanted, viewer.caller)
        older = last and link(address, typed, cursor=last)
        if cursor:
            before = service.cursor_before(backend, wanted, viewer.caller)
            newer = link(address, typed, cursor=before)
    return render(
        request,
        "jobs.html",
        form.status,
        jobs=jobs,
        typed=typed,
        form=form,
        projects=keys.projects(backend, viewer.caller),
        older=older,
        newer=newer,
        is_empty=not (jobs or given or cursor) and viewer.caller.may("submit"),
        statuses=get_args(Status),
        targets=list(TARGET_FACTS),
        max_upload=int(backend.settings.max_upload),
    )
