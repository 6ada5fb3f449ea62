"""What a child process is asked to do."""

from __future__ import annotations

from pathlib import Path

from modelkiln.contracts.report import Frozen, Report
from modelkiln.contracts.spec import Spec


class Examination(Frozen):
    """The report of a failed conversion, and the bounds of each search for more about it."""

    report: Report
    seconds: float
    memory: int


class Request(Frozen):
    model: Path
    folder: Path
    """Empty at the start. Artifacts are left at its top."""
    spec: Spec = Spec()
    inspect_only: bool = False
    machine_only: bool = False
    """Asks about the machine, and touches no model."""
    samples: Path | None = None
    sidecars: bool = False
    """Whether an ONNX file may read external data from beside it."""
    gpu_lock: Path | None = None
    examination: Examination | None = None
    """If given, the folder is as the failed conversion left it."""
