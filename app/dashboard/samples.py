"""The samples of the spec's form. A browser forgets a chosen file, so it is stored at once."""

from __future__ import annotations

from app.dashboard.spec_form import SpecForm
from app.dashboard.subjects import Subject
from app.jobs.service import StoredSamples
from app.keys.callers import Caller
from app.storage.backend import Backend
from app.storage.tables import Upload
from app.uploads import service as uploads
from app.web.forms import Received

FIELD = "kept_samples"
"""Holds the id of their upload, `EARLIER` for the earlier job's, or nothing."""
EARLIER = "earlier"


def keep(
    backend: Backend, caller: Caller, subject: Subject, form: SpecForm, file: Received
) -> None:
    """Stores the file as an upload, which is removed after a day if no job uses it."""
    upload = uploads.create(backend, subject.upload.project, file, caller, standalone=False)
    form.values[FIELD] = upload.id


def kept(backend: Backend, subject: Subject, form: SpecForm) -> StoredSamples | None:
    if (named := form.shown(FIELD)) in (EARLIER, ""):
        return StoredSamples.of(subject.earlier) if named and subject.earlier else None
    with backend.database.reading() as session:
        upload = session.get(Upload, named)
    if upload and upload.project == subject.upload.project and upload.sha256:
        return StoredSamples(upload.sha256, upload.filename)
    form.values[FIELD] = ""
    form.errors["samples"] = "the samples that you chose are no longer kept. Choose them again"
    return None
