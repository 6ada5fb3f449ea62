"""/v1/jobs/{id}/…: what a job leaves, readable while it runs."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable, Sequence
from typing import Annotated

import anyio
from fastapi import APIRouter, Header, Query, Request, Response
from fastapi.responses import FileResponse, PlainTextResponse, StreamingResponse
from starlette.responses import MalformedRangeHeader, RangeNotSatisfiable

from app import waiting
from app.backend import Backend
from app.dependencies import TheBackend
from app.jobs import history, service
from app.jobs.schemas import UNFINISHED, DumpEntry
from app.openapi import FILE, reply_of
from app.problems import ApiError, documented
from app.tables import Job, JobEvent
from modelkiln.contracts.report import StageName

router = APIRouter(prefix="/jobs/{job_id}", tags=["jobs"], responses=documented(404))

Attempt = Annotated[int | None, Query(ge=1, description="Default: the latest attempt.")]
Round = Annotated[int | None, Query(alias="round", ge=1, description="Default: the last round.")]
_KEEP_ALIVE_SECONDS = 15
_BINARY = "application/octet-stream"
_EVENTS = "text/event-stream"


class _Download(FileResponse):
    chunk_size = 1024**2


@router.head("/artifacts/{name}", include_in_schema=False)
@router.get("/artifacts/{name}", response_class=Response, responses={200: reply_of(_BINARY, FILE)})
def get_artifact(job_id: str, name: str, request: Request, backend: TheBackend) -> Response:
    """One file. Its ETag is its SHA-256, and Range requests are served."""
    artifact = service.artifact(backend, job_id, name)
    headers = {"ETag": f'"{artifact.sha256}"'}
    if headers["ETag"] in request.headers.get("if-none-match", ""):
        return Response(status_code=304, headers=headers)
    path = backend.blobs.path(artifact.sha256)
    if wanted := request.headers.get("range"):
        _check_range(wanted, path.stat().st_size)
    return _Download(path, headers=headers, media_type=_BINARY, filename=artifact.name)


@router.get("/stages/{stage}/log", response_class=PlainTextResponse)
def get_log(job_id: str, stage: StageName, backend: TheBackend, attempt: Attempt = None) -> str:
    """All that the stage has printed so far, native code included."""
    with backend.database.reading() as session:
        job = service.find(session, job_id)
        return history.log_of(session, job, stage, _chosen(job, attempt))


@router.get("/stages/{stage}/dumps")
def list_dumps(
    job_id: str, stage: StageName, backend: TheBackend, attempt: Attempt = None
) -> list[DumpEntry]:
    """The dumps that the stage has made so far."""
    with backend.database.reading() as session:
        job = service.find(session, job_id)
        dumps = history.dumps_of(session, job, stage, _chosen(job, attempt))
        return [DumpEntry(name=dump.name, round=dump.round) for dump in dumps]


@router.get("/stages/{stage}/dumps/{name}", response_class=PlainTextResponse)
def get_dump(
    job_id: str,
    stage: StageName,
    name: str,
    backend: TheBackend,
    attempt: Attempt = None,
    of_round: Round = None,
) -> str:
    """One IR dump, with the weights left out."""
    with backend.database.reading() as session:
        job = service.find(session, job_id)
        dumps = history.dumps_of(session, job, stage, _chosen(job, attempt))
        for dump in reversed(dumps):
            if dump.name == name and of_round in (None, dump.round):
                return dump.text
    has = ", ".join(f"{dump.name} (round {dump.round})" for dump in dumps) or "none"
    raise ApiError(404, f"The stage has no such dump. It has: {has}.")


@router.get(
    "/events",
    response_class=Response,
    responses={
        200: reply_of(_EVENTS, {"type": "string"}),
        204: {"description": "The job has ended, and there is nothing after Last-Event-ID."},
    },
)
def follow_job(
    job_id: str,
    backend: TheBackend,
    last: Annotated[int, Header(alias="Last-Event-ID", ge=0, lt=2**31)] = 0,
) -> Response:
    """Server-sent events of the types status, stage, log and dump, until the job ends."""
    return event_stream(backend, service.get(backend, job_id), last)


def event_stream(
    backend: Backend, job: Job, last: int, still_allowed: Callable[[], bool] | None = None
) -> Response:
    if job.status not in UNFINISHED and last >= job.last_event:
        return Response(status_code=204)  # the only reply that stops a browser from reconnecting
    headers = {"Cache-Control": "no-store", "X-Accel-Buffering": "no"}
    stream = _stream(backend, job.id, last)
    if still_allowed:
        stream = _while(still_allowed, stream)
    return StreamingResponse(stream, headers=headers, media_type=_EVENTS)


async def _while(allowed: Callable[[], bool], stream: AsyncIterator[str]) -> AsyncIterator[str]:
    async for text in stream:
        if not await anyio.to_thread.run_sync(allowed):
            return
        yield text


async def _stream(backend: Backend, job_id: str, last: int) -> AsyncIterator[str]:
    quiet_since = spoke_at = anyio.current_time()
    while True:
        events, ended = await anyio.to_thread.run_sync(_look, backend, job_id, last)
        if events:
            yield "".join(f"id: {e.number}\nevent: {e.type}\ndata: {e.data}\n\n" for e in events)
            last = events[-1].number
            quiet_since = spoke_at = anyio.current_time()
            continue
        if ended:
            return
        if anyio.current_time() - spoke_at > _KEEP_ALIVE_SECONDS:
            yield ": still here\n\n"
            spoke_at = anyio.current_time()
        await waiting.pause(quiet_since)


def _look(backend: Backend, job_id: str, last: int) -> tuple[Sequence[JobEvent], bool]:
    with backend.database.reading() as session:
        if (job := session.get(Job, job_id)) is None:
            return [], True
        return history.events_after(session, job, last), job.status not in UNFINISHED


def _check_range(header: str, size: int) -> None:
    """Starlette would answer a bad range in plain text, and not with a problem document."""
    try:
        _Download._parse_range_header(header, size)
    except (MalformedRangeHeader, RangeNotSatisfiable):
        headers = {"Content-Range": f"bytes */{size}"}
        raise ApiError(416, f"The range is not within the {size} bytes.", headers=headers) from None


def _chosen(job: Job, attempt: int | None) -> int:
    if attempt is not None and attempt > job.attempt:
        raise ApiError(404, f"The job has had {job.attempt} attempts.")
    return attempt or job.attempt
