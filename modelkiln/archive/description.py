"""Describes a TorchScript file without loading it, so also one that does not load."""

from __future__ import annotations

from pathlib import Path

from modelkiln.archive import loaders, traits, writers
from modelkiln.archive.kind import kind_of
from modelkiln.contracts.report import ArchiveInfo


def describe_archive(path: Path) -> ArchiveInfo | None:
    """None for a file of another kind."""
    if path.is_dir() or kind_of(path) != "torchscript":
        return None
    found = traits.read(path)
    evidence = writers.evidence(found)
    return ArchiveInfo(
        container=found.container,
        format_version=found.format_version,
        written_by=writers.common_range(evidence),
        evidence=evidence,
        frozen=found.frozen,
        mobile_optimized=found.mobile_optimized,
        lite_interpreter=found.lite,
        bytecode_version=found.bytecode_version,
        rejected_by=loaders.rejections(found),
    )
