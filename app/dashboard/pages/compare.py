"""Two jobs side by side."""

from __future__ import annotations

from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

from app.dashboard import comparison, dumps
from app.dashboard.access import TheViewer
from app.dashboard.replies import render
from app.jobs import service
from app.jobs.schemas import JobFilter
from app.web.dependencies import TheBackend

router = APIRouter()


@router.get("/compare")
def compare_jobs(
    request: Request,
    backend: TheBackend,
    viewer: TheViewer,
    ids: Annotated[list[str], Query(alias="job", default_factory=list, max_length=100)],
) -> Response:
    with backend.database.reading() as session:
        # Ids sort by time, which puts the earlier job on the left.
        wanted = sorted({job_id.strip() for job_id in ids} - {""})
        jobs = [service.find(session, job_id, viewer.caller) for job_id in wanted]
        if len(jobs) == 2:
            left, right = (comparison.Side.of(session, job) for job in jobs)
            ours, theirs = (
                {(d.stage, d.name): d for d in dumps.dumps_of(session, j)} for j in jobs
            )
            return render(
                request,
                "compare.html",
                jobs=jobs,
                sections=comparison.compare(left, right),
                diffs=[(dump, theirs[key]) for key, dump in ours.items() if key in theirs],
            )
    recent, _ = service.page(backend, JobFilter(), viewer.caller)
    others = [job for job in recent if job.id not in wanted]
    return render(request, "choose.html", chosen=jobs, others=others)
