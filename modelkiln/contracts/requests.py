"""What a child process is asked to do."""

from __future__ import annotations

from pathlib import Path

from modelkiln.contracts.report import Frozen
from modelkiln.contracts.spec import Spec


class Request(Frozen):
    model: Path
    folder: Path
    """Empty at the start. Artifacts are left at its top."""
    spec: Spec = Spec()
    inspect_only: bool = False
    samples: Path | None = None
    sidecars: bool = False
    """Whether an ONNX file may read external data from beside it."""
    gpu_lock: Path | None = None
