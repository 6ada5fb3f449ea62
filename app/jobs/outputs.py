"""/v1/jobs/{id}/…: what a job leaves, readable while it runs."""

from __future__ import annotations

from typing import Annotated

from fastapi import APIRouter, Header, Query, Request, Response
from fastapi.responses import PlainTextResponse

from app.jobs import files, history, service, streams
from app.jobs.access import TheJob
from app.jobs.schemas import DumpEntry
from app.jobs.watcher import TheWatcher
from app.keys.gate import TheCaller, TheKeyring
from app.storage.tables import Job
from app.web.dependencies import TheBackend
from app.web.openapi import FILE, reply_of
from app.web.problems import ApiError, documented
from modelkiln.contracts.report import StageName

router = APIRouter(prefix="/jobs/{job_id}", tags=["jobs"], responses=documented(404))

Attempt = Annotated[
    int | None, Query(ge=1, description="Which of the job's attempts to read. Default: the latest.")
]
Round = Annotated[
    int | None, Query(alias="round", ge=1, description="Which round's dump. Default: the last.")
]
LastEvent = Annotated[
    int,
    Header(
        alias="Last-Event-ID", ge=0, lt=2**31, description="Start after the event with this id."
    ),
]


@router.head("/artifacts/{name}", include_in_schema=False)
@router.get(
    "/artifacts/{name}",
    response_class=Response,
    responses={200: reply_of(files.BINARY, FILE), **documented(410, 416)},
)
def get_artifact(job: TheJob, name: str, request: Request, backend: TheBackend) -> Response:
    """Downloads one of the files that the job's report lists.

    Its `ETag` is its SHA-256. `If-None-Match` works, and so does a `Range` of one part.
    """
    artifact = service.artifact(backend, job, name)
    return files.reply(backend, request, artifact.sha256, artifact.name)


@router.get("/stages/{stage}/log", response_class=PlainTextResponse)
def get_log(job: TheJob, stage: StageName, backend: TheBackend, attempt: Attempt = None) -> str:
    """Returns what the stage has printed so far, including the output of native code."""
    with backend.database.reading() as session:
        return history.log_of(session, job, stage, _chosen(job, attempt))


@router.get("/stages/{stage}/dumps")
def list_dumps(
    job: TheJob, stage: StageName, backend: TheBackend, attempt: Attempt = None
) -> list[DumpEntry]:
    """Lists the IR dumps that the stage has made so far."""
    with backend.database.reading() as session:
        dumps = history.dumps_of(session, job, stage, _chosen(job, attempt))
        return [DumpEntry(name=dump.name, round=dump.round) for dump in dumps]


@router.get("/stages/{stage}/dumps/{name}", response_class=PlainTextResponse)
def get_dump(
    job: TheJob,
    stage: StageName,
    name: str,
    backend: TheBackend,
    attempt: Attempt = None,
    of_round: Round = None,
) -> str:
    """Returns one IR dump, with the weights left out."""
    with backend.database.reading() as session:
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
        200: reply_of(streams.EVENTS, {"type": "string"}),
        204: {"description": "The job has ended, and there is nothing after Last-Event-ID."},
    },
)
def follow_job(
    job: TheJob,
    backend: TheBackend,
    watcher: TheWatcher,
    caller: TheCaller,
    keyring: TheKeyring,
    last: LastEvent = 0,
) -> Response:
    """Follows a job as a stream of server-sent events, from its start until it ends.

    Each event has an `id`, the type `status`, `stage`, `log` or `dump`, and an `EventData` as its
    data. Reconnecting after the last event gets 204.
    """
    return streams.reply(backend, watcher, job, last, lambda: bool(keyring.find(caller.key_digest)))


def _chosen(job: Job, attempt: int | None) -> int:
    if attempt is not None and attempt > job.attempt:
        raise ApiError(404, f"The job has had {job.attempt} attempts.")
    return attempt or job.attempt
