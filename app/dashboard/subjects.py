"""What the spec's form makes a job of: an upload, or an earlier job."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from app.dashboard import example
from app.dashboard.spec_form import Offered, SpecForm
from app.pools.offer import Offer
from app.storage.backend import Backend
from app.storage.tables import Job, Upload
from app.uploads import service as uploads
from modelkiln.contracts.codes import Caution
from modelkiln.contracts.report import Inspection, Report


@dataclass(frozen=True)
class Subject:
    upload: Upload
    found: Inspection
    offer: Offer
    earlier: Job | None = None

    @classmethod
    def of_upload(cls, backend: Backend, upload: Upload) -> Subject:
        with backend.database.reading() as session:
            return cls(upload, Inspection.model_validate(upload.inspection or {}), Offer(session))

    @classmethod
    def of_job(cls, backend: Backend, job: Job) -> Subject:
        report = Report.model_validate(job.report or {})
        fixed = [warning for warning in report.warnings if warning.code == Caution.FREE_AXIS_FIXED]
        found = Inspection(
            model=report.model, archive=report.archive, failure=report.failure, warnings=fixed
        )
        with backend.database.reading() as session:
            return cls(uploads.find(session, job.upload_id), found, Offer(session), job)

    @property
    def is_pretrained(self) -> bool:
        return bool(self.found.model and self.found.model.kind == "huggingface")

    @property
    def offered(self) -> Offered:
        if self.earlier and self.earlier.spec.get("inputs"):
            return Offered()
        fixes = any(warning.code == Caution.FREE_AXIS_FIXED for warning in self.found.warnings)
        return Offered(
            self.first_form().rows["inputs"], fixes, bool(self.earlier and self.earlier.samples)
        )

    def first_form(self) -> SpecForm:
        form = self._form_of(self.earlier) if self.earlier else self._suggested_form()
        if self.found.model and not (form.rows["axes"] or self.is_pretrained):
            form.offer_arguments(self.found.model.signature)
        return form

    def _suggested_form(self) -> SpecForm:
        suggested: dict[str, Any] = dict(self.found.suggested_spec or {})
        unknown, axes = suggested.pop("constants", {}), suggested.pop("axes", {})
        form = SpecForm.of(example.SPEC if self.upload.sha256 == example.SHA256 else suggested)
        form.rows["constants"] += [{"key": name, "value": ""} for name in unknown]
        form.offer_axes(axes)
        return form

    def _form_of(self, job: Job) -> SpecForm:
        goes_by_name, model = job.spec.get("axes") or self.is_pretrained, self.found.model
        inputs = job.spec.get("inputs") or (
            [] if goes_by_name else (job.report or {}).get("inputs")
        )
        if not (inputs or goes_by_name) and model:  # the job ended before it knew them
            tensors = [p for p in model.signature if p.required and "Tensor" in p.type]
            inputs = [{"name": p.name if p.type == "Tensor" else f"{p.name}.0"} for p in tensors]
        return SpecForm.of(job.spec | {"inputs": inputs})
