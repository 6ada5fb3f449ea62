"""The library's entry point. It imports no torch: models are touched only in child processes."""

from __future__ import annotations

import os
import tempfile
import threading
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Self

from modelkiln.archive import note
from modelkiln.contracts.events import Event, Finished, Logged, StageEnded
from modelkiln.contracts.machine import Machine
from modelkiln.contracts.report import Inspection, Report
from modelkiln.contracts.requests import Examination, Request
from modelkiln.contracts.spec import Spec
from modelkiln.diagnose.codes import EXAMINED, Code
from modelkiln.sandbox.launcher import Launcher, WarmParentError
from modelkiln.sandbox.limits import Limits
from modelkiln.sandbox.supervision import CutShort, Supervision

__all__ = ["ARTIFACT_NAMES", "Converter", "Limits", "check_destination"]

ARTIFACT_NAMES = ("model.onnx", "model.onnx.data", "model.engine", "state.npz", "reproducer.zip")
# Each search keeps to its own time. This many of them are the bound on a child that hangs.
_SEARCHES = 4
_PROBE_SECONDS = 120


class Converter:
    """Owns one warm parent, which takes seconds to start. Keep it, and share it between threads."""

    def __init__(self, limits: Limits | None = None, gpu_lock: Path | None = None) -> None:
        self._limits, self._gpu_lock = limits or Limits(), gpu_lock
        self._launcher = Launcher()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._launcher.close()

    def wait_until_warm(self) -> None:
        self._launcher.wait_until_warm()

    def machine(self) -> Machine:
        """Asks a child, which is confined as a job's would be. Raises WarmParentError."""
        with tempfile.TemporaryDirectory(prefix="modelkiln-") as folder:
            request = Request(model=Path(os.devnull), folder=Path(folder), machine_only=True)
            ending = self._run(request, lambda event: None, None, Limits(seconds=_PROBE_SECONDS))
        if isinstance(ending, CutShort):
            raise WarmParentError(f"The machine could not be examined. {ending.refusal}")
        assert ending.machine is not None
        return ending.machine

    def convert(
        self,
        model: Path | str,
        out: Path | str,
        spec: Spec | None = None,
        *,
        samples: Path | str | None = None,
        on_event: Callable[[Event], None] = lambda event: None,
        cancel: threading.Event | None = None,
        limits: Limits | None = None,
        sidecars: bool = True,
    ) -> Report:
        """Leaves in `out` the artifacts that the report lists, and none from an earlier run.

        Whatever the model does, this returns a report. `sidecars` lets an ONNX file read its
        external data from beside it.
        """
        model, out = _existing(model), Path(out).absolute()
        samples = None if samples is None else _existing(samples)
        check_destination(model, out)
        out.mkdir(parents=True, exist_ok=True)
        for name in ARTIFACT_NAMES:
            (out / name).unlink(missing_ok=True)
        with tempfile.TemporaryDirectory(prefix=".work-", dir=out) as folder:
            request = Request(
                model=model,
                folder=Path(folder),
                spec=spec or Spec(),
                samples=samples,
                sidecars=sidecars,
                gpu_lock=self._gpu_lock,
            )
            ending = self._run(request, on_event, cancel, limits)
            report = ending.result if isinstance(ending, Finished) else _salvage(ending, on_event)
            assert report is not None
            report = self._examined(report, request, on_event, cancel, limits or self._limits)
            for name in {artifact.name for artifact in report.artifacts} & set(ARTIFACT_NAMES):
                (request.folder / name).rename(out / name)
        return report

    def inspect(
        self,
        model: Path | str,
        *,
        method: str = "forward",
        cancel: threading.Event | None = None,
        sidecars: bool = True,
    ) -> Inspection:
        """What the file is, its signature and a spec to edit. The model is loaded, not run."""
        with tempfile.TemporaryDirectory(prefix="modelkiln-") as folder:
            request = Request(
                model=_existing(model),
                folder=Path(folder),
                spec=Spec(method=method),
                inspect_only=True,
                sidecars=sidecars,
            )
            ending = self._run(request, lambda event: None, cancel, None)
        if isinstance(ending, Finished):
            return ending.inspection or Inspection()
        failure = ending.refusal.at("inspect") if ending.refusal else None
        return Inspection(archive=ending.draft.archive, failure=failure)

    def _examined(
        self,
        report: Report,
        request: Request,
        on_event: Callable[[Event], None],
        cancel: threading.Event | None,
        limits: Limits,
    ) -> Report:
        """A second child looks into a failure. However it ends, what it has found stands."""
        failure, seconds = report.failure, limits.diagnosis_seconds
        if failure is None or failure.code not in EXAMINED or not seconds:
            return report

        def pass_on(event: Event) -> None:
            if isinstance(event, Logged):
                where = {"stage": failure.stage, "round": max(len(report.attempts), 1)}
                on_event(event.model_copy(update=where))

        examination = Examination(report=report, seconds=seconds, memory=limits.memory)
        request = request.model_copy(update={"examination": examination})
        ending = self._run(request, pass_on, cancel, replace(limits, seconds=_SEARCHES * seconds))
        found = ending.result if isinstance(ending, Finished) else ending.draft
        return found if found and found.failure else report

    def _run(
        self,
        request: Request,
        on_event: Callable[[Event], None],
        cancel: threading.Event | None,
        limits: Limits | None,
    ) -> Finished | CutShort:
        with closing(self._launcher.fork()) as child:
            cancel = cancel or threading.Event()
            ending = Supervision(child, limits or self._limits, on_event, cancel).run(request)
        if isinstance(ending, CutShort) and ending.draft.archive is None:
            archive = note.find(request.folder)
            return replace(ending, draft=ending.draft.model_copy(update={"archive": archive}))
        return ending


def check_destination(model: Path, out: Path) -> None:
    if any(model.resolve() == (out / name).resolve() for name in ARTIFACT_NAMES):
        raise ValueError(f"the results would overwrite {model}; choose another folder")
    if model.resolve().parent == out.resolve() and (weights := out / "model.onnx.data").exists():
        raise ValueError(f"{weights} may be this model's weights; choose another folder")


def _existing(path: Path | str) -> Path:
    if not Path(path).is_file():
        raise FileNotFoundError(f"{path} is not a file")
    return Path(path).absolute()


def _salvage(ending: CutShort, on_event: Callable[[Event], None]) -> Report:
    stage, seconds = ending.stage, ending.seconds
    report = ending.draft.with_stage(stage, seconds=ending.draft.stage(stage).seconds + seconds)
    if ending.refusal is None:
        report = report.cancelled(during=stage)
    else:
        failure = ending.refusal.at(stage)
        if failure.code == Code.CRASHED and (earlier := report.failure):  # of the first route
            report = report.with_stage(stage, status="failed").rewound_to(earlier.stage)
            report = report.with_last_attempt(lost=f"{failure.code}: {failure.cause}").failed(
                earlier
            )
        else:
            report = report.failed(failure)
        on_event(Logged(stage=stage, round=ending.round, text=f"{failure.code}: {failure.cause}\n"))
    ended = report.stage(stage)
    on_event(
        StageEnded(
            stage=stage,
            round=ending.round,
            status=ended.status,
            seconds=seconds,
            reason=ended.reason,
        )
    )
    return report
