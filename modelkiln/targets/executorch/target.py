"""The `executorch` target. Nothing here imports ExecuTorch until a job needs it."""

from __future__ import annotations

from contextlib import AbstractContextManager
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

from modelkiln.contracts.codes import Code
from modelkiln.contracts.complaint import Complaint
from modelkiln.contracts.refusal import Refusal, gist
from modelkiln.runners.onnx_runtime import Runner
from modelkiln.targets.base import BuildOrder, Built, Target, TargetRefusal

_INSTALL = "Install the extra modelkiln[executorch] on the worker, or choose another target."


class ExecuTorchTarget(Target):
    title = "ExecuTorch"

    def __init__(self) -> None:
        if find_spec("executorch") is None:
            raise Refusal(Code.TARGET_MISSING, "ExecuTorch is not installed.", _INSTALL)

    def complaints(self, onnx: Path) -> list[Complaint]:
        _load()
        from modelkiln.targets.executorch import builder

        try:
            builder.read(onnx)
        except TargetRefusal as refused:
            return list(refused.complaints)
        return []

    def build(self, order: BuildOrder) -> Built:
        _load()
        from modelkiln.targets.executorch import builder

        return builder.build(order)

    def runner(self, built: Built) -> AbstractContextManager[Runner]:
        from modelkiln.targets.executorch.builder import BuiltPte

        assert isinstance(built, BuiltPte)
        return built.runner()


def _load() -> None:
    try:
        import_module("modelkiln.targets.executorch.lowering")
    except (ImportError, OSError) as error:
        cause = f"ExecuTorch is installed, but does not load: {gist(error)}"
        raise Refusal(Code.TARGET_MISSING, cause, _INSTALL, detail=error) from error


TARGET = ExecuTorchTarget
