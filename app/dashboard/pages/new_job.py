"""From a file to a job: the upload, what it is, and the form for its spec."""

from __future__ import annotations

import shutil
from dataclasses import replace
from pathlib import Path
from typing import get_args

from anyio import to_thread
from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse

from app.dashboard import access, example, samples, snippets
from app.dashboard.access import TheJob, TheViewer
from app.dashboard.forms import Posted
from app.dashboard.once import REPEATED, Done, once
from app.dashboard.posted_spec import PostedSpec, ThePostedSpec
from app.dashboard.replies import go_to, is_scripted, render
from app.dashboard.spec_form import SpecForm
from app.dashboard.spec_words import LABELS, in_form_words
from app.dashboard.subjects import Subject
from app.jobs import service
from app.jobs.service import StoredSamples
from app.keys.callers import Caller
from app.storage.backend import Backend
from app.storage.blobs import Staged
from app.storage.clock import now
from app.storage.tables import Upload
from app.uploads import service as uploads
from app.web import specs
from app.web.api_form import Form
from app.web.dependencies import TheBackend, base_url
from app.web.forms import Received
from app.web.problems import ApiError
from modelkiln.contracts.inputs import DType
from modelkiln.contracts.spec import BundleName, Spec
from modelkiln.contracts.targets import TARGET_FACTS, Precision
from modelkiln.render.domain import KINDS
from modelkiln.sandbox.folders import work_folder

router = APIRouter()

_INSPECTION_SECONDS = 2


@router.get("/new")
def choose_file(request: Request, backend: TheBackend) -> Response:
    return _file_page(request, backend)


@router.post("/uploads")
async def take_file(
    request: Request, backend: TheBackend, viewer: TheViewer, csrf: str = ""
) -> Response:
    access.check_csrf(viewer.token, csrf)  # in the address, to be checked before gigabytes arrive
    caller = viewer.caller
    try:
        await to_thread.run_sync(uploads.admit, backend, caller, caller.project)
        async with Form(backend, ["model"]).read(request) as form:
            if "model" not in form.files:
                raise ApiError(422, "Choose a file.")
            upload = await to_thread.run_sync(_store, backend, caller, form.files["model"])
    except ApiError as error:
        if is_scripted(request):
            raise
        reason = "Choose a file." if error.status == 422 else error.detail
        return _file_page(request, backend, error.status, reason)
    return go_to(request, f"/uploads/{upload.id}")


@router.post("/example")
def take_example(
    request: Request, backend: TheBackend, viewer: TheViewer, form: Posted
) -> Response:
    def store() -> Done:
        with work_folder(backend.scratch.path) as folder:  # the store would link our own file
            copy = Path(shutil.copyfile(example.MODEL, folder / example.MODEL.name))
            upload = _store(backend, viewer.caller, Received(copy.name, Staged.from_file(copy)))
        return Done(f"/uploads/{upload.id}")

    return once(request, form, store)


@router.get("/uploads/{upload_id}")
async def describe_upload(
    request: Request, upload_id: str, backend: TheBackend, viewer: TheViewer
) -> Response:
    anyway = "anyway" in request.query_params
    seconds = 0 if anyway else _INSPECTION_SECONDS
    upload = await uploads.wait_for_inspection(backend, upload_id, viewer.caller, seconds)
    if upload.inspection is None and not anyway:
        return render(request, "inspecting.html", upload=upload)
    subject = await to_thread.run_sync(Subject.of_upload, backend, upload)
    return _form_page(request, subject, subject.first_form(), None)


@router.get("/jobs/{job_id}/retry")
def edit_spec(request: Request, job: TheJob, backend: TheBackend) -> Response:
    form = (subject := Subject.of_job(backend, job)).first_form()
    form.values[samples.FIELD] = samples.EARLIER
    if "again" in request.query_params:
        form.values["again"] = "on"
    return _form_page(request, subject, form, StoredSamples.of(job))


@router.post("/uploads/{upload_id}")
def convert(
    request: Request, upload_id: str, backend: TheBackend, viewer: TheViewer, posted: ThePostedSpec
) -> Response:
    with backend.database.reading() as session:
        upload = uploads.find(session, upload_id, viewer.caller)
    return _act(request, backend, viewer.caller, Subject.of_upload(backend, upload), posted)


@router.post("/jobs/{job_id}/retry")
def retry(
    request: Request, job: TheJob, backend: TheBackend, viewer: TheViewer, posted: ThePostedSpec
) -> Response:
    return _act(request, backend, viewer.caller, Subject.of_job(backend, job), posted)


def _store(backend: Backend, caller: Caller, model: Received) -> Upload:
    """Stores the model. It is removed with its last job, or after a day if it gets none."""
    return uploads.create(backend, caller.project, model, caller, standalone=False)


def _act(
    request: Request, backend: Backend, caller: Caller, subject: Subject, posted: PostedSpec
) -> Response:
    """Does what the pressed button says."""
    form, action = SpecForm.typed(posted.texts), posted.texts.get("action", "convert")
    form.values[samples.FIELD] = posted.texts.get(samples.FIELD, samples.EARLIER)
    if action == "remove:samples":
        form.values[samples.FIELD] = ""
    elif file := posted.files.get("samples"):
        with form.checked([]):
            samples.keep(backend, caller, subject, form, file)
    kept = samples.kept(backend, subject, form)
    if action == "curl":
        return PlainTextResponse(_curl(request, subject, form, kept))
    if action != "convert":
        focus = "samples" if action == "remove:samples" else form.edit(action)
        return _form_page(request, subject, form, kept, focus)
    if spec := form.spec(subject.offered, has_samples=bool(kept)):
        with form.checked([], "more"):
            submission = _submission(caller, subject, spec, kept)
            # A double click makes one job, and the same form with other values makes another.
            key, start = f"form:{form.once[:64]}:{submission.digest()}", now()
            job = service.submit(backend, replace(submission, idempotency_key=key))
            return go_to(request, f"/jobs/{job.id}", REPEATED if job.created_at < start else "")
    return _form_page(request, subject, form, kept)


def _submission(
    caller: Caller, subject: Subject, spec: Spec, kept: StoredSamples | None
) -> service.Submission:
    submission = service.Submission(
        subject.upload.project, subject.upload.id, spec, kept, caller=caller
    )
    if (earlier := subject.earlier) is None:
        return submission
    spec = specs.with_callback_of(earlier, spec.model_dump(mode="json", exclude_unset=True))
    return replace(submission, spec=spec, retry_of=earlier.id, delivery_id=earlier.delivery_id)


def _curl(request: Request, subject: Subject, form: SpecForm, kept: StoredSamples | None) -> str:
    trial = replace(form, errors={})  # its errors are not to be shown at the fields yet
    if (spec := trial.spec(subject.offered, has_samples=bool(kept))) is None:
        return "# The command appears once the form is complete and has no mistake."
    fields = spec.model_dump(mode="json", exclude_unset=True)
    name = (kept.filename or "samples.npz") if kept else None
    return snippets.curl(base_url(request), subject.upload.filename, fields, name)


def _form_page(
    request: Request,
    subject: Subject,
    form: SpecForm,
    kept: StoredSamples | None,
    focus: str | None = None,
) -> Response:
    offer, warnings = subject.offer, subject.found.warnings
    return render(
        request,
        "spec.html",
        form.status,
        upload=subject.upload,
        found=subject.found,
        warnings=[w.model_copy(update={"summary": in_form_words(w.summary)}) for w in warnings],
        earlier=subject.earlier,
        form=form,
        focus=focus,
        samples=kept,
        curl=_curl(request, subject, form, kept),
        labels=LABELS,
        dtypes=get_args(DType),
        kinds=KINDS,
        targets=TARGET_FACTS.values(),
        unserved=[t for t in TARGET_FACTS if all(offer.lacks(pool, t) for pool in offer.pools)],
        precisions=get_args(Precision),
        bundles=get_args(BundleName),
        pools=offer.pools,
        max_upload=int(request.app.state.backend.settings.max_upload),
    )


def _file_page(request: Request, backend: Backend, status: int = 200, error: str = "") -> Response:
    limit = int(backend.settings.max_upload)
    return render(request, "new.html", status, max_upload=limit, error=error)
