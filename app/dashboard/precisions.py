"""The jobs of one model side by side, to show what a lower precision saved."""

from __future__ import annotations

from dataclasses import dataclass

from sqlalchemy import select
from sqlalchemy.orm import Session

from app.histories import figures
from app.storage.tables import Job, Upload
from modelkiln.contracts.report import Report
from modelkiln.contracts.targets import TARGET_FACTS

_RECENT_JOBS = 50
_NOT_OF_THE_PRECISION = ("inputs", "constants", "method")


@dataclass(frozen=True)
class Variant:
    precision: str
    job: Job | None
    """None for the float32 graph that a lowered job began with."""
    onnx_bytes: int
    built_bytes: int | None = None
    seconds: float | None = None
    milliseconds: float | None = None
    """The median on a GPU, at the first profile's usual shape."""


def variants(session: Session, job: Job, report: Report) -> list[Variant]:
    """The newest success of this model, target and inputs in each precision, if there are two."""
    if job.status != "succeeded":
        return []
    model = select(Upload.sha256).where(Upload.id == job.upload_id).scalar_subquery()
    alike = select(Job).join(Upload, Upload.id == Job.upload_id).where(Upload.sha256 == model)
    alike = alike.where(Job.project == job.project, Job.target == job.target, Job.pool == job.pool)
    recent = alike.where(Job.status == "succeeded").order_by(Job.id.desc()).limit(_RECENT_JOBS)
    jobs: dict[str, Job] = {}
    for other in (job, *session.scalars(recent)):
        if all(other.spec.get(field) == job.spec.get(field) for field in _NOT_OF_THE_PRECISION):
            jobs.setdefault(other.precision, other)
    found = [_variant(precision, other) for precision, other in jobs.items()]
    if "fp32" not in jobs and report.lowering and not report.lowering.own_scales:
        found.append(Variant("fp32", None, report.lowering.float32_bytes))
    return sorted(found, key=lambda variant: -variant.onnx_bytes) if len(found) > 1 else []


def _variant(precision: str, job: Job) -> Variant:
    report = Report.model_validate(job.report)
    built = TARGET_FACTS[job.target].artifact
    return Variant(
        precision,
        job,
        figures.size(report, "model.onnx") or 0,
        None if built == "model.onnx" else figures.size(report, built),
        sum(stage.seconds for stage in report.stages),
        figures.latency_ms(report),
    )
