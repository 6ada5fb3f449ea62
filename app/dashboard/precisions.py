"""What a lower precision cost: by layer within a job, and between the jobs of one model."""

from __future__ import annotations

import math
from dataclasses import dataclass

from sqlalchemy import select
from sqlalchemy.orm import Session

from app.storage.tables import Job, Upload
from modelkiln.contracts.precision import Layer, Lowering
from modelkiln.contracts.report import Report
from modelkiln.contracts.targets import TARGET_FACTS

_MOST_DECADES = 6
_RECENT_JOBS = 50
_NOT_OF_THE_PRECISION = ("inputs", "constants", "method")


@dataclass(frozen=True)
class Point:
    layer: Layer
    x: float
    y: float
    """Both in percent, from the top left."""


@dataclass(frozen=True)
class Chart:
    points: list[Point]
    ticks: list[tuple[float, str]]


def chart(lowering: Lowering) -> Chart | None:
    """The layers in running order, on a logarithmic axis."""
    errors = [layer.error for layer in lowering.layers if layer.error]
    if not errors:
        return None
    top = math.ceil(math.log10(max(errors)))
    decades = min(max(top - math.floor(math.log10(min(errors))), 2), _MOST_DECADES)

    def depth(error: float) -> float:
        return round(100 * min((top - math.log10(error)) / decades, 1), 2) if error else 100

    return Chart(
        [
            Point(layer, round(100 * (index + 0.5) / len(lowering.layers), 2), depth(layer.error))
            for index, layer in enumerate(lowering.layers)
            if layer.error is not None
        ],
        [(depth(10.0**p), f"{100 * 10.0**p:g}%") for p in range(top - decades, top + 1)],
    )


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
            jobs.setdefault(other.spec.get("precision", "fp32"), other)
    found = [_variant(precision, other) for precision, other in jobs.items()]
    if "fp32" not in jobs and report.lowering and not report.lowering.own_scales:
        found.append(Variant("fp32", None, report.lowering.float32_bytes))
    return sorted(found, key=lambda variant: -variant.onnx_bytes) if len(found) > 1 else []


def _variant(precision: str, job: Job) -> Variant:
    report = Report.model_validate(job.report)
    sizes = {artifact.name: artifact.bytes for artifact in report.artifacts}
    built = {facts.artifact for facts in TARGET_FACTS.values()} - {"model.onnx"}
    profiles = report.measurements.profiles if report.measurements else []
    usual = (t.p50_ms for profile in profiles for t in profile.timings if "usual" in t.label)
    return Variant(
        precision,
        job,
        sum(size for name, size in sizes.items() if name.startswith("model.onnx")),
        next((size for name, size in sizes.items() if name in built), None),
        sum(stage.seconds for stage in report.stages),
        next(usual, None),
    )
