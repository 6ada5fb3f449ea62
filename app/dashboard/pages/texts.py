"""A job's logs and dumps, and two dumps as a diff."""

from __future__ import annotations

from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import PlainTextResponse
from pydantic import BaseModel, Field

from app.dashboard import diffs, dumps, listing
from app.dashboard.access import TheJob, TheViewer
from app.dashboard.highlighter import Language, language_of
from app.dashboard.replies import render
from app.jobs import outputs, service
from app.web.dependencies import TheBackend
from app.web.problems import ApiError
from modelkiln.contracts.report import StageName

router = APIRouter()


class View(BaseModel):
    """Which text, and which part of it."""

    attempt: int | None = Field(None, ge=1)
    round: int | None = Field(None, ge=1)
    line: int = Field(1, ge=1)
    q: str = Field("", max_length=1024)
    raw: bool = False


TheView = Annotated[View, Query()]


@router.get("/jobs/{job_id}/stages/{stage}/log")
def show_log(
    request: Request, job: TheJob, stage: StageName, view: TheView, backend: TheBackend
) -> Response:
    text = outputs.get_log(job, stage, backend, view.attempt)
    return _show(request, text, "log", view, job=job, title=f"{stage}: log", dump=None)


@router.get("/jobs/{job_id}/stages/{stage}/dumps/{name}")
def show_dump(
    request: Request, job: TheJob, stage: StageName, name: str, view: TheView, backend: TheBackend
) -> Response:
    text = outputs.get_dump(job, stage, name, backend, view.attempt, view.round)
    with backend.database.reading() as session:
        names = dumps.dumps_of(session, job)
    alike = (d for d in reversed(names) if (d.stage, d.name) == (stage, name))
    dump = next((d for d in alike if view.round in (None, d.round)), None)
    return _show(
        request,
        text,
        language_of(name),
        view,
        job=job,
        title=str(dump or f"{stage}: {name}"),
        dump=dump,
        dumps=names,
        step=dump and dumps.step_at(dump, names),
    )


def _show(request: Request, text: str, language: Language, view: View, **about: object) -> Response:
    if view.raw:
        return PlainTextResponse(text)
    lines = listing.split(text)
    if view.q:
        shown = listing.search(lines, view.q, view.line)
    else:
        shown = listing.around(lines, view.line, language)
    which = view.model_dump(include={"attempt", "round"}, exclude_none=True)
    about |= {"page_lines": listing.PAGE_LINES, "longest_line": listing.LONGEST_LINE}
    return render(request, "text.html", 200, shown=shown, q=view.q, which=which, **about)


@router.get("/diff")
def show_diff(
    request: Request,
    backend: TheBackend,
    viewer: TheViewer,
    left: str,
    right: str,
    page: Annotated[int, Query(ge=1)] = 1,
) -> Response:
    with backend.database.reading() as session:
        ids = dict.fromkeys(key.partition("/")[0] for key in (left, right))
        jobs = [service.find(session, job_id, viewer.caller) for job_id in ids]
        choices = [(job, dumps.dumps_of(session, job)) for job in jobs]
    by_key = {dump.key: dump for _, names in choices for dump in names}
    if left not in by_key or right not in by_key:
        raise ApiError(404, "The job has no such dump.")
    pair, by_id = (by_key[left], by_key[right]), {job.id: job for job in jobs}
    before, after = (
        outputs.get_dump(by_id[d.job_id], d.stage, d.name, backend, None, d.round) for d in pair
    )
    return render(
        request,
        "diff.html",
        jobs=jobs,
        choices=choices,
        left=pair[0],
        right=pair[1],
        diff=diffs.diff(before, after, page),
        most_lines=diffs.MOST_LINES,
    )
