"""/v1/jobs: the jobs themselves."""

from __future__ import annotations

from contextlib import suppress
from typing import Annotated, TypeVar

from anyio import to_thread
from fastapi import APIRouter, Header, Query, Request, Response

from app.jobs import service
from app.jobs.access import TheJob
from app.jobs.schemas import UNFINISHED, Job, JobFilter, JobPage, JobSummary
from app.jobs.watcher import TheWatcher
from app.keys.gate import TheCaller, TheKeyring, check_again
from app.pools import service as pools
from app.storage import tables
from app.storage.backend import Backend
from app.storage.outages import OUTAGES
from app.web import specs
from app.web.api_form import Form
from app.web.dependencies import TheBackend, Wait
from app.web.openapi import FILE, MODEL_FILE, multipart_body
from app.web.problems import documented, invalid, unavailable
from modelkiln.contracts.parsing import SpecLimits, read_fields
from modelkiln.contracts.spec import Spec

router = APIRouter(prefix="/jobs", tags=["jobs"])

_Form = TypeVar("_Form", bound=JobSummary)
IdempotencyKey = Annotated[
    str | None,
    Header(
        alias="Idempotency-Key",
        min_length=1,
        max_length=255,
        description="Repeating the request with the same key gives the same job, for as long as "
        "that job exists. The same key with another model or spec gets 422.",
    ),
]
_FORM = {
    "model": MODEL_FILE,
    "upload": {"type": "string", "description": "The id of an upload, in place of `model`."},
    "spec": {
        "type": "string",
        "description": "A `JobSpec` in JSON or YAML, as text or as a file. If you send it before "
        "the model, it is checked before the model is stored.",
    },
    "samples": FILE
    | {"description": "Real inputs to test with, as `.npz`, `.npy` or from `torch.save`."},
}
_OPTIONAL_SPEC = {
    "requestBody": {
        "required": False,
        "content": {"application/json": {"schema": {"$ref": "#/components/schemas/JobSpec"}}},
    }
}


@router.post(
    "",
    status_code=202,
    responses=documented(400, 413, 415, 503),
    openapi_extra=multipart_body(_FORM),
)
async def create_job(
    request: Request,
    response: Response,
    backend: TheBackend,
    caller: TheCaller,
    key: IdempotencyKey = None,
) -> Job:
    """Queues a job that converts a model.

    Send either `model` or `upload`. A spec gets 422 if its pool is unknown, or if none of the
    pool's workers has its target. If the pool has no live worker, the job is accepted and waits.
    """
    await to_thread.run_sync(service.admit, backend, caller, key)
    async with Form(backend, _FORM).read(request) as form:
        model = form.files.get("model") or form.upload
        if model is None or (form.upload and "model" in form.files):
            raise invalid("model", "send either a `model` file or the id of an `upload`")
        spec, samples = form.spec or Spec(), form.files.get("samples")
        submission = service.Submission(caller.project, model, spec, samples, key, caller=caller)
        job = await to_thread.run_sync(service.submit, backend, submission)
    return await to_thread.run_sync(_accepted, backend, job, response)


@router.get("")
def list_jobs(
    wanted: Annotated[JobFilter, Query()], backend: TheBackend, caller: TheCaller
) -> JobPage:
    """Lists jobs without their reports, newest first."""
    jobs, cursor = service.page(backend, wanted, caller)
    return JobPage(items=_shown(backend, JobSummary, *jobs), next=cursor)


@router.get("/{job_id}", responses=documented(404))
async def get_job(
    job_id: str,
    backend: TheBackend,
    caller: TheCaller,
    keyring: TheKeyring,
    watcher: TheWatcher,
    wait: Wait = 0,
) -> Job:
    """Returns a job, with its report once it has ended."""

    def look() -> Job:
        return _shown(backend, Job, service.get(backend, job_id, caller))[0]

    job = await to_thread.run_sync(look)
    if wait and job.status in UNFINISHED:
        await watcher.wait(job_id, wait)
        if watcher.closed:
            raise unavailable("The service is stopping. The job is kept.")
        job = await to_thread.run_sync(look)
    if wait:
        await check_again(keyring, caller)
    return job


@router.post("/{job_id}/cancel", responses=documented(404, 409))
def cancel_job(job_id: str, backend: TheBackend, caller: TheCaller) -> Job:
    """Cancels a job. A queued job ends at once, and a running one within seconds.

    A job that has already succeeded or failed gets 409.
    """
    return Job.model_validate(service.cancel(backend, job_id, caller))


@router.post(
    "/{job_id}/retry", status_code=202, responses=documented(404, 413), openapi_extra=_OPTIONAL_SPEC
)
async def retry_job(
    old: TheJob,
    caller: TheCaller,
    request: Request,
    response: Response,
    backend: TheBackend,
    key: IdempotencyKey = None,
) -> Job:
    """Queues a new job with the same upload and samples.

    A spec in the body replaces the old one. Without one, the new job keeps the old spec and its
    callback. If a hook's download had failed, the model is downloaded again.
    """
    spec = await _new_spec(request, backend)
    job = await to_thread.run_sync(service.retry, backend, caller, old, spec, key)
    return await to_thread.run_sync(_accepted, backend, job, response)


@router.delete("/{job_id}", status_code=204, responses=documented(404))
def delete_job(job_id: str, backend: TheBackend, caller: TheCaller) -> None:
    """Deletes a job with its logs, dumps and artifacts. A running job is stopped."""
    service.delete(backend, job_id, caller)


async def _new_spec(request: Request, backend: Backend) -> Spec | None:
    """The body itself, or its field `spec` as when submitting."""
    if "form" in request.headers.get("content-type", ""):
        async with Form(backend, ["spec"]).read(request) as form:
            return form.spec
    return await to_thread.run_sync(_spec_in, await request.body(), backend.settings.spec_limits)


def _spec_in(body: bytes, limits: SpecLimits) -> Spec | None:
    fields = read_fields(body, limits) if body.strip() else {}
    if fields.keys() == {"spec"}:
        inner = fields["spec"]
        fields = read_fields(inner, limits) if isinstance(inner, str) else inner
    return specs.validate(fields) if fields else None


def _accepted(backend: Backend, job: tables.Job, response: Response) -> Job:
    response.headers["Location"] = f"{backend.settings.path_prefix}/v1/jobs/{job.id}"
    return _shown(backend, Job, job)[0]


def _shown(backend: Backend, form: type[_Form], *jobs: tables.Job) -> list[_Form]:
    reasons = {}
    # A job that has been accepted is never answered with a 503.
    with suppress(*OUTAGES), backend.database.reading() as session:
        reasons = pools.why_waiting(session, jobs)
    return [form.model_validate(j).model_copy(update={"waiting": reasons.get(j.id)}) for j in jobs]
