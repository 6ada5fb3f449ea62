"""One job: its page, its events, its files, and what can be done to it."""

from __future__ import annotations

import json
from contextlib import suppress
from typing import Annotated

from fastapi import APIRouter, Header, Query, Request, Response
from fastapi.responses import PlainTextResponse

from app.callbacks import service as callbacks
from app.dashboard import dumps, precisions, snippets, timeline
from app.dashboard.access import TheJob, TheViewer
from app.dashboard.forms import Posted
from app.dashboard.highlighter import highlighted
from app.dashboard.listing import LONGEST_LINE
from app.dashboard.once import Done, once
from app.dashboard.replies import go_to, render
from app.histories import service as histories
from app.jobs import outputs, service, streams
from app.jobs.watcher import TheWatcher
from app.keys import sessions
from app.keys.gate import TheKeyring
from app.pools import service as pools
from app.storage.tables import Job
from app.uploads import service as uploads
from app.web.dependencies import TheBackend
from app.web.problems import ApiError
from modelkiln.contracts.report import Report
from modelkiln.contracts.targets import TARGET_FACTS
from modelkiln.render import markdown

router = APIRouter(prefix="/jobs/{job_id}")


@router.get("")
def show_job(request: Request, job: TheJob, backend: TheBackend) -> Response:
    report = Report.model_validate(job.report) if job.report else None
    with backend.database.reading() as session:
        upload = uploads.find(session, job.upload_id)
        steps, names = timeline.steps(session, job, report), dumps.dumps_of(session, job)
        has_callbacks = callbacks.exist_for(session, job)
        waiting = pools.why_waiting(session, [job]).get(job.id)
        variants = precisions.variants(session, job, report) if report else []
        shared = histories.shared_by(session, job)
    loaders = snippets.loaders(report) if report else {}
    return render(
        request,
        "job.html",
        job=job,
        report=report,
        upload=upload,
        steps=steps,
        waiting=waiting,
        dumps=names,
        last_step=dumps.last_step(names),
        variants=variants,
        histories=shared,
        downloads=_downloads(job, report) if report else [],
        has_callbacks=has_callbacks,
        loaders={name: highlighted(code, "python") for name, code in loaders.items()},
        spec=json.dumps(job.spec, ensure_ascii=False),
        tail_lines=timeline.TAIL_LINES,
        longest_line=LONGEST_LINE,
    )


@router.get("/events")
def follow_job(
    job: TheJob,
    backend: TheBackend,
    watcher: TheWatcher,
    keyring: TheKeyring,
    viewer: TheViewer,
    after: Annotated[int, Query(ge=0, lt=2**31)] = 0,
    last: Annotated[int, Header(alias="Last-Event-ID", ge=0, lt=2**31)] = 0,
) -> Response:
    def signed_in() -> bool:
        return sessions.caller_of(backend.database, keyring, viewer.token) is not None

    return streams.reply(backend, watcher, job, max(after, last), signed_in)


@router.get("/artifacts/{name}")
def download(request: Request, job: TheJob, name: str, backend: TheBackend) -> Response:
    return outputs.get_artifact(job, name, request, backend)


@router.get("/report.json")
def download_report(job: TheJob) -> Response:
    return Response(_report(job).model_dump_json(indent=2), media_type="application/json")


@router.get("/report.md")
def download_markdown(job: TheJob) -> Response:
    return PlainTextResponse(markdown.render(_report(job)))


@router.post("/cancel")
def cancel(
    request: Request, job: TheJob, backend: TheBackend, viewer: TheViewer, _: Posted
) -> Response:
    with suppress(ApiError):  # it has just ended, and its page says how
        service.cancel(backend, job.id, viewer.caller)
    return go_to(request, f"/jobs/{job.id}")


@router.get("/delete")
def confirm_deletion(request: Request, job: TheJob) -> Response:
    return render(request, "delete.html", job=job)


@router.post("/delete")
def delete(
    request: Request, job_id: str, backend: TheBackend, viewer: TheViewer, form: Posted
) -> Response:
    def act() -> Done:
        service.delete(backend, job_id, viewer.caller)
        return Done("/jobs", "The job has been deleted.")

    return once(request, form, act)


def _downloads(job: Job, report: Report) -> list[str]:
    """Gives the files that the job was for, with the main one first."""
    names = [artifact.name for artifact in report.artifacts]
    bundles = [f"{bundle}.zip" for bundle in job.spec.get("bundles", ())]
    built = TARGET_FACTS[job.target].artifact
    first = bundles if job.spec.get("tensorrt_release") else []
    wanted = [*first, built, "model.onnx", "model.onnx.data", "state.npz", *bundles]
    return [name for name in dict.fromkeys(wanted) if name in names]


def _report(job: Job) -> Report:
    if job.report is None:
        raise ApiError(404, "The job has no report until it ends.")
    return Report.model_validate(job.report)
