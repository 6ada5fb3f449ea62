"""A downloaded job: its report, and files that are what the report says. Imports no numpy."""

from __future__ import annotations

from pathlib import Path

from pydantic import ValidationError

from modelkiln.contracts.report import Artifact, Report
from modelkiln.contracts.targets import TARGET_FACTS
from modelkiln.results.ownership import REPORT
from modelkiln.sandbox.artifacts import ARTIFACT_NAMES
from modelkiln.sandbox.messages import MOST_REPORT_BYTES

_NOT_FOR_A_GPU = {facts.artifact for facts in TARGET_FACTS.values() if not facts.takes_bundles}


class NotAJob(ValueError):
    """The folder holds nothing that could be checked on a GPU."""


class DamagedJob(ValueError):
    """A file is missing, or is not the one that the job made."""


def report_in(folder: Path) -> Report:
    file = folder / REPORT
    try:
        if not file.is_file():
            raise NotAJob(f"there is no {file}; name the folder that a job was downloaded to")
        if file.stat().st_size > 4 * MOST_REPORT_BYTES:  # it is saved with indents
            raise NotAJob(f"{file} is too large to be a job's report")
        return Report.model_validate_json(file.read_bytes())
    except OSError as error:
        raise NotAJob(f"cannot read {file}: {error.strerror}") from None
    except ValidationError as error:
        first = error.errors()[0]
        fault = " ".join([*map(str, first["loc"]), first["msg"]])
        raise NotAJob(f"{file} is not a job's report: {fault}") from None


def intact_job(folder: Path) -> Report:
    report = report_in(folder)
    names = [artifact.name for artifact in report.artifacts]
    if report.status != "succeeded" or "model.onnx" not in names:
        raise NotAJob(f"{folder / REPORT} is not of a job that succeeded")
    if strange := sorted(set(names) - set(ARTIFACT_NAMES)):
        raise NotAJob(f"{folder / REPORT} lists {strange[0]!r}, which no job makes")
    if faults := [fault for item in report.artifacts if (fault := _fault(item, folder))]:
        raise DamagedJob(f"{'; '.join(faults)}. Download the job again")
    if other := _NOT_FOR_A_GPU.intersection(names):
        raise NotAJob(f"the files are whole, but {other.pop()} does not run on an NVIDIA GPU")
    return report


def _fault(listed: Artifact, folder: Path) -> str | None:
    if not (file := folder / listed.name).is_file():
        return f"{listed.name} is missing"
    try:
        found = Artifact.of(file)
    except OSError as error:
        return f"{listed.name} cannot be read: {error.strerror}"
    if found.bytes != listed.bytes:
        return f"{listed.name} has {found.bytes:,} bytes, and the report gives {listed.bytes:,}"
    return None if found == listed else f"{listed.name} has another SHA-256 than the report gives"
