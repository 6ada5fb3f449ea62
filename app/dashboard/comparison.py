"""What differs between two jobs."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from sqlalchemy.orm import Session

from app.dashboard import formats
from app.storage.tables import Job, Upload
from modelkiln.contracts.report import NOT_REACHED, STAGES, Finding, Report
from modelkiln.contracts.spec import StoredSpec

Facts = dict[str, str]
_NO_CAUSE = re.compile(r"name|labels\..*|File|SHA-256|Routes tried")


@dataclass(frozen=True)
class Side:
    job: Job
    upload: Upload
    report: Report

    @classmethod
    def of(cls, session: Session, job: Job) -> Side:
        return cls(
            job, session.get_one(Upload, job.upload_id), Report.model_validate(job.report or {})
        )

    @property
    def progress(self) -> int:
        """Counts how far the job got, in half stages."""
        if self.job.status == "succeeded":
            return 2 * len(STAGES)
        ran = [(i, s) for i, s in enumerate(self.report.stages) if s.reason != NOT_REACHED]
        done = (2 * i + 1 + (stage.status == "succeeded") for i, stage in ran)
        return max(done, default=0)


@dataclass(frozen=True)
class Row:
    name: str
    left: str | None
    right: str | None


@dataclass(frozen=True)
class Section:
    title: str
    changed: list[Row]
    same: list[Row]
    unreached: list[Row]
    """What one job has, and the other ended before it could have."""


def compare(left: Side, right: Side) -> list[Section]:
    sections = []
    for title, facts_of in _SECTIONS.items():
        ours, theirs = facts_of(left), facts_of(right)
        rows = [Row(name, ours.get(name), theirs.get(name)) for name in ours | theirs]
        is_short = _is_short(title, left, right), _is_short(title, right, left)
        section = Section(title, [], [], [])
        for row in rows:
            if (row.left is None and is_short[0]) or (row.right is None and is_short[1]):
                section.unreached.append(row)
            else:
                (section.same if row.left == row.right else section.changed).append(row)
        sections.append(section)
    return sections


def causes(left: Side, right: Side) -> dict[str, list[Row]]:
    """Gives the changes that could make a checkpoint fail, by their section."""
    found = {
        section.title: [row for row in section.changed if not _NO_CAUSE.fullmatch(row.name)]
        for section in compare(left, right)
        if section.title in ("Spec", "Model", "Operators", "Tools")
    }
    return {title: rows for title, rows in found.items() if rows}


def _is_short(title: str, side: Side, other: Side) -> bool:
    """Whether what a job lacks in a section may only be what it did not get to."""
    match title:
        case "Spec":
            return False
        case "Outcome":
            return side.job.report is None
        case "Operators":
            return side.report.model is None
        case "Model":
            return side.report.model is None or not side.report.outputs
        case "Repairs" if side.report.stage("build").reason != NOT_REACHED:
            return False
    return side.progress < other.progress


def _outcome(side: Side) -> Facts:
    facts = {"Status": side.job.status}
    if failure := side.report.failure:
        facts |= {"Failure": f"{failure.code}, at {failure.stage}", "Cause": failure.cause}
        if place := failure.location:
            facts["Place"] = f"{place}\n{place.source or ''}".strip()
    return facts


def _blockers(side: Side) -> Facts:
    others = "\n".join(f"{blocker.code}: {blocker.cause}" for blocker in side.report.blockers[1:])
    return {"Other blockers": others} if others else {}


def _spec(side: Side) -> Facts:
    job, fields = side.job, StoredSpec.model_validate(side.job.spec).model_dump(exclude_none=True)
    samples = (
        {"Samples": f"{job.samples_name or ''} ({job.samples[:12]})".lstrip()}
        if job.samples
        else {}
    )
    return dict(_flattened(fields, "")) | samples


def _flattened(value: Any, path: str) -> Iterator[tuple[str, str]]:
    if isinstance(value, dict):
        for key, part in value.items():
            yield from _flattened(part, f"{path}.{key}" if path else key)
    elif path == "inputs":
        for index, part in enumerate(value):
            yield from _flattened(part, f"inputs[{index}]")
    else:
        yield path, json.dumps(value, ensure_ascii=False)


def _model(side: Side) -> Facts:
    facts = {"File": side.upload.filename}
    if side.upload.sha256:
        facts["SHA-256"] = side.upload.sha256
    if model := side.report.model:
        arguments = ", ".join(f"{p.name}: {p.type}" for p in model.signature)
        facts["Kind"] = model.kind + (", traced" if model.traced else "")
        facts["Signature"] = f"({arguments}) -> {model.returns}"
        facts["Parameters"] = f"{model.parameters:,}"
    if archive := side.report.archive:
        facts["Written by"] = str(archive.written_by)
    for output in side.report.outputs:
        shape = "" if (sizes := output.returned_shape) is None else formats.shape(sizes)
        facts[f"Output {output.name}"] = f"{output.dtype} {shape}".strip()
    return facts


def _operators(side: Side) -> Facts:
    operators = side.report.model.operators if side.report.model else {}
    return {name: f"{count:,}" for name, count in sorted(operators.items())}


def _findings(findings: Sequence[Finding]) -> Facts:
    lines: dict[str, list[str]] = {}
    for finding in findings:
        place = f" ({finding.location})" if str(finding.location) else ""
        lines.setdefault(finding.code, []).append(finding.summary + place)
    return {code: "\n".join(texts) for code, texts in lines.items()}


def _errors(side: Side) -> Facts:
    facts = {}
    for check in (check for check in side.report.checks if check.trials):
        error = max(trial.max_error for trial in check.trials)
        used = max(trial.tolerance_used for trial in check.trials)
        facts[f"{check.stage}: largest error"] = formats.number(error)
        if check.tolerance:
            facts[f"{check.stage}: tolerance used"] = formats.share(used)
        facts[f"{check.stage}: tests"] = str(len(check.trials))
    divergence = side.report.failure and side.report.failure.divergence
    if side.report.failure and divergence and divergence.max_error is not None:
        facts[f"{side.report.failure.stage}: largest error"] = formats.number(divergence.max_error)
    return facts


def _times(side: Side) -> Facts:
    facts = {
        stage.name: "skipped" if stage.status == "skipped" else formats.duration(stage.seconds)
        for stage in side.report.stages
        if stage.reason != NOT_REACHED
    }
    return facts | {"In all": formats.elapsed(side.job) or "not started"}


def _tools(side: Side) -> Facts:
    facts = dict(side.report.versions)
    if engine := side.report.engine:
        facts |= {engine.runtime: engine.version, "GPU": engine.gpu or "none"}
    if side.report.attempts:
        facts["Routes tried"] = ", ".join(dict.fromkeys(a.route for a in side.report.attempts))
    return facts


_SECTIONS: dict[str, Callable[[Side], Facts]] = {
    "Outcome": _outcome,
    "Blockers": _blockers,
    "Spec": _spec,
    "Model": _model,
    "Operators": _operators,
    "Repairs": lambda side: _findings(side.report.repairs),
    "Warnings": lambda side: _findings(side.report.warnings),
    "Errors": _errors,
    "Times": _times,
    "Tools": _tools,
}
