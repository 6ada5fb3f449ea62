"""Writes a bundle, with a manifest of its hashes, the versions and the checks that ran."""

from __future__ import annotations

import hashlib
import io
import json
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from modelkiln.contracts.report import Finding, Report
from modelkiln.contracts.spec import Spec
from modelkiln.targets.base import BuildOrder, Built, Target

_OF_THE_REPORT = {"versions", "engine", "inputs", "outputs", "overflow", "checks", "measurements"}
_PIECE = 1 << 20


@dataclass(frozen=True)
class Outcome:
    """What a job has made and checked."""

    spec: Spec
    folder: Path
    """Holds the report's artifacts."""
    report: Report
    order: BuildOrder
    made: tuple[Target, Built] | None
    """None if the ONNX file is the whole result."""


@dataclass(frozen=True)
class Contents:
    members: Mapping[str, Path | str]
    """A file or a text, by its path in the archive."""
    facts: Mapping[str, object] = field(default_factory=dict)
    """For the manifest."""
    has_engine: bool = False
    """Whether it holds the job's engine. If not, the manifest claims none of that one's checks."""
    warnings: Sequence[Finding] = ()


def published(outcome: Outcome, *names: str) -> dict[str, Path]:
    """Those of them that the job has made."""
    made = {artifact.name for artifact in outcome.report.artifacts}
    return {name: outcome.folder / name for name in names if name in made}


def pack(file: Path, contents: Contents, outcome: Outcome) -> Path:
    report = outcome.report
    if not contents.has_engine:
        checks = [check for check in report.checks if check.stage != "validate"]
        report = report.model_copy(update={"engine": None, "measurements": None, "checks": checks})
    members = {**contents.members, **published(outcome, "state.npz")}
    codes = dict.fromkeys(found.code for found in (*report.warnings, *contents.warnings))
    with zipfile.ZipFile(file, "w") as archive:
        manifest = {
            "files": [_add(archive, name, member) for name, member in members.items()],
            "precision": outcome.spec.precision,
            **contents.facts,
            **report.model_dump(mode="json", include=_OF_THE_REPORT),
            # A summary may quote the user's paths, code and error messages.
            "warnings": [{"code": code} for code in codes],
        }
        _add(archive, "manifest.json", json.dumps(manifest, indent=2) + "\n")
    return file


def _add(archive: zipfile.ZipFile, name: str, member: Path | str) -> dict[str, object]:
    """Weights hardly compress, so nothing is."""
    entry, digest = zipfile.ZipInfo(name), hashlib.sha256()
    entry.external_attr = (0o100755 if name.endswith(".sh") else 0o100644) << 16
    with io.BytesIO(member.encode()) if isinstance(member, str) else member.open("rb") as source:
        entry.file_size = size = source.seek(0, io.SEEK_END)  # which decides on Zip64
        source.seek(0)
        with archive.open(entry, "w") as packed:
            while piece := source.read(_PIECE):
                digest.update(piece)
                packed.write(piece)
    return {"path": name, "bytes": size, "sha256": digest.hexdigest()}
