"""From a file to a job: the upload, what it is, and the form for its spec."""

from __future__ import annotations

import secrets
import shutil
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, get_args

from anyio import to_thread
from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse

from app.dashboard import access, example, snippets
from app.dashboard.access import TheJob, TheViewer
from app.dashboard.posted_spec import Posted, PostedSpec
from app.dashboard.replies import go_to, render
from app.dashboard.spec_form import SpecForm
from app.jobs import service
from app.keys.callers import Caller
from app.pools.offer import Offer
from app.storage.backend import Backend
from app.storage.blobs import Staged
from app.storage.tables import Job, Upload
from app.uploads import service as uploads
from app.web import specs
from app.web.api_form import Form
from app.web.dependencies import TheBackend
from app.web.forms import Received
from app.web.problems import ApiError
from modelkiln.contracts.inputs import DType
from modelkiln.contracts.report import Inspection, Report
from modelkiln.contracts.spec import BundleName, Spec
from modelkiln.contracts.targets import TARGET_FACTS, Precision
from modelkiln.render.domain import KINDS
from modelkiln.sandbox.folders import work_folder

router = APIRouter()

_INSPECTION_SECONDS = 2


@dataclass(frozen=True)
class _Subject:
    """What a form makes a job of."""

    upload: Upload
    found: Inspection
    offer: Offer
    earlier: Job | None = None
    base: dict[str, Any] = field(default_factory=dict)
    """The spec that is being edited."""


@router.get("/new")
def choose_file(request: Request, backend: TheBackend) -> Response:
    return _file_page(request, backend)


@router.post("/uploads")
async def take_file(
    request: Request, backend: TheBackend, viewer: TheViewer, csrf: str = ""
) -> Response:
    access.check_csrf(viewer.token, csrf)  # in the address, to be checked before gigabytes arrive
    caller = viewer.caller
    by_script = request.headers.get("accept") == "application/json"
    try:
        await to_thread.run_sync(uploads.admit, backend, caller, caller.project)
        async with Form(backend, ["model"]).read(request) as form:
            if "model" not in form.files:
                raise ApiError(422, "Choose a file.")
            upload = await to_thread.run_sync(_store, backend, caller, form.files["model"])
    except ApiError as error:
        if by_script:
            raise
        reason = "Choose a file." if error.status == 422 else error.detail
        return _file_page(request, backend, error.status, reason)
    page = f"/uploads/{upload.id}"
    return Response(status_code=201, headers={"Location": page}) if by_script else go_to(page)


@router.post("/example", dependencies=[access.CONFIRMED])
def take_example(backend: TheBackend, viewer: TheViewer) -> Response:
    with work_folder(backend.scratch.path) as folder:  # the store would link our own file
        copy = Path(shutil.copyfile(example.MODEL, folder / example.MODEL.name))
        upload = _store(backend, viewer.caller, Received(copy.name, Staged.from_file(copy)))
    return go_to(f"/uploads/{upload.id}")


@router.get("/uploads/{upload_id}")
async def describe_upload(
    request: Request, upload_id: str, backend: TheBackend, viewer: TheViewer
) -> Response:
    anyway = "anyway" in request.query_params
    seconds = 0 if anyway else _INSPECTION_SECONDS
    upload = await uploads.wait_for_inspection(backend, upload_id, viewer.caller, seconds)
    if upload.inspection is None and not anyway:
        return render(request, "inspecting.html", upload=upload)
    subject = await to_thread.run_sync(_of_upload, backend, upload)
    suggested: dict[str, Any] = dict(subject.found.suggested_spec or {})
    unknown, axes = suggested.pop("constants", {}), suggested.pop("axes", {})
    form = SpecForm.of(example.SPEC if upload.sha256 == example.SHA256 else suggested)
    form.rows["constants"] += [{"key": name, "value": ""} for name in unknown]
    form.offer_axes(axes)
    return _first_form(request, subject, form)


@router.get("/jobs/{job_id}/retry")
def edit_spec(request: Request, job: TheJob, backend: TheBackend) -> Response:
    subject = _of_job(backend, job)
    goes_by_name = job.spec.get("axes") or _is_pretrained(subject)
    inputs = job.spec.get("inputs") or ([] if goes_by_name else (job.report or {}).get("inputs"))
    if not (inputs or goes_by_name) and subject.found.model:  # the job ended before it knew them
        tensors = [p for p in subject.found.model.signature if p.required and "Tensor" in p.type]
        inputs = [{"name": p.name if p.type == "Tensor" else f"{p.name}.0"} for p in tensors]
    return _first_form(request, subject, SpecForm.of(job.spec | {"inputs": inputs}))


@router.post("/uploads/{upload_id}")
def convert(
    request: Request, upload_id: str, backend: TheBackend, viewer: TheViewer, posted: Posted
) -> Response:
    with backend.database.reading() as session:
        upload = uploads.find(session, upload_id, viewer.caller)
    return _act(request, backend, viewer, _of_upload(backend, upload), posted)


@router.post("/jobs/{job_id}/retry")
def retry(
    request: Request, job: TheJob, backend: TheBackend, viewer: TheViewer, posted: Posted
) -> Response:
    return _act(request, backend, viewer, _of_job(backend, job), posted)


def _store(backend: Backend, caller: Caller, model: Received) -> Upload:
    return uploads.create(backend, caller.project, model, caller, standalone=False)


def _of_upload(backend: Backend, upload: Upload) -> _Subject:
    with backend.database.reading() as session:
        offer = Offer(session)
    return _Subject(upload, Inspection.model_validate(upload.inspection or {}), offer)


def _of_job(backend: Backend, job: Job) -> _Subject:
    with backend.database.reading() as session:
        upload, offer = uploads.find(session, job.upload_id), Offer(session)
    report = Report.model_validate(job.report or {})
    found = Inspection(model=report.model, archive=report.archive, failure=report.failure)
    return _Subject(upload, found, offer, job, job.spec)


def _act(
    request: Request, backend: Backend, viewer: access.Viewer, subject: _Subject, posted: PostedSpec
) -> Response:
    """Does what the pressed button says."""
    form, action = SpecForm.typed(posted.texts), posted.texts.get("action", "convert")
    chosen = posted.files.get("samples")
    samples = chosen.filename if chosen else None
    if action not in ("convert", "curl"):
        return _form_page(request, subject, form, samples, focus=form.edit(action))
    if action == "curl":
        return PlainTextResponse(_curl(request, subject, form, samples))
    if (spec := _spec(subject, form, samples)) is None:
        return _form_page(request, subject, form, samples, 422)
    upload, earlier = subject.upload, subject.earlier
    if earlier:
        spec = specs.with_callback_of(earlier, spec.model_dump(mode="json", exclude_unset=True))
    submission = service.Submission(
        upload.project,
        upload.id,
        spec,
        chosen or (earlier.samples if earlier else None),
        retry_of=earlier.id if earlier else None,
        delivery_id=earlier.delivery_id if earlier else None,
        caller=viewer.caller,
    )
    # A double click makes one job, and the same form sent with other values makes another.
    once = f"form:{(posted.texts.get('once') or secrets.token_hex())[:64]}:{submission.digest()}"
    try:
        job = service.submit(backend, replace(submission, idempotency_key=once))
    except ApiError as error:
        faults = (fault for fault in error.errors or () if fault.field in form.values)
        form.errors = {fault.field: fault.message for fault in faults}
        if not form.errors:
            raise
        return _form_page(request, subject, form, samples, error.status)
    return go_to(f"/jobs/{job.id}")


def _spec(subject: _Subject, form: SpecForm, samples: str | None) -> Spec | None:
    return form.spec(subject.base, has_samples=bool(_samples_name(subject, samples)))


def _samples_name(subject: _Subject, chosen: str | None) -> str | None:
    return chosen or ("samples.npz" if subject.earlier and subject.earlier.samples else None)


def _curl(request: Request, subject: _Subject, form: SpecForm, samples: str | None) -> str:
    trial = replace(form)  # its errors are not to be shown at the fields yet
    if (spec := _spec(subject, trial, samples)) is None:
        faults = (f"# {name}: {message}" for name, message in trial.errors.items())
        return "\n".join(["# The command appears once the form is complete.", *faults])
    fields = spec.model_dump(mode="json", exclude_unset=True)
    file, service_url = subject.upload.filename, str(request.base_url)
    return snippets.curl(service_url, file, fields, _samples_name(subject, samples))


def _first_form(request: Request, subject: _Subject, form: SpecForm) -> Response:
    if subject.found.model and not (form.rows["axes"] or _is_pretrained(subject)):
        form.offer_arguments(subject.found.model.signature)
    return _form_page(request, subject, form, None)


def _is_pretrained(subject: _Subject) -> bool:
    return bool(subject.found.model and subject.found.model.kind == "huggingface")


def _form_page(
    request: Request,
    subject: _Subject,
    form: SpecForm,
    lost_samples: str | None,
    status: int = 200,
    focus: str | None = None,
) -> Response:
    offer = subject.offer
    return render(
        request,
        "spec.html",
        status,
        upload=subject.upload,
        found=subject.found,
        earlier=subject.earlier,
        form=form,
        focus=focus,
        lost_samples=lost_samples,
        curl=_curl(request, subject, form, None),
        once=secrets.token_hex(16),
        dtypes=get_args(DType),
        kinds=KINDS,
        targets=TARGET_FACTS.values(),
        unserved=[t for t in TARGET_FACTS if all(offer.lacks(pool, t) for pool in offer.pools)],
        precisions=get_args(Precision),
        bundles=get_args(BundleName),
        pools=offer.pools,
    )


def _file_page(request: Request, backend: Backend, status: int = 200, error: str = "") -> Response:
    limit = int(backend.settings.max_upload)
    return render(request, "new.html", status, max_upload=limit, error=error)
