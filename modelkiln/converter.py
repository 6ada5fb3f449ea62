"""The library's entry point. It imports no torch: models are touched only in child processes."""

from __future__ import annotations

import os
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Self

from modelkiln.contracts import identity
from modelkiln.contracts.codes import EXAMINED, Caution, Code
from modelkiln.contracts.events import Event, Logged
from modelkiln.contracts.limits import Limits
from modelkiln.contracts.machine import Machine
from modelkiln.contracts.plugins import Library
from modelkiln.contracts.recipe import Recipe
from modelkiln.contracts.refusal import Refusal, caution
from modelkiln.contracts.report import Finding, Inspection, Report
from modelkiln.contracts.requests import (
    ConvertRequest,
    ExamineRequest,
    InspectRequest,
    LibraryRequest,
    MachineRequest,
    Request,
    Result,
    Upload,
    ValidateRequest,
)
from modelkiln.contracts.spec import Spec
from modelkiln.contracts.targets import TARGET_FACTS
from modelkiln.results.destination import Destination, InTheWay
from modelkiln.results.downloaded import intact_job
from modelkiln.results.ownership import REPORT
from modelkiln.runners import driver
from modelkiln.sandbox import artifacts, confinement, landlock
from modelkiln.sandbox.artifacts import ARTIFACT_NAMES
from modelkiln.sandbox.disk import DiskFull, naming_the_disk
from modelkiln.sandbox.folders import work_folder
from modelkiln.sandbox.launcher import Launcher, WarmParentError
from modelkiln.sandbox.libraries import Libraries
from modelkiln.sandbox.salvage import salvaged
from modelkiln.sandbox.supervision import CutShort, Supervision
from modelkiln.sandbox.timing_caches import Loan

__all__ = ["ARTIFACT_NAMES", "Converter", "DiskFull", "InTheWay", "Limits"]

_ENTRY = "modelkiln.pipeline.entry"
# Each search keeps to its own time. This many of them are the bound on a child that hangs.
_SEARCHES = 4
_PROBE_SECONDS = 120
"""For describing the machine, and for loading one library of plugins."""
_ABOUT_ARTIFACTS = ("engine", "measurements", "pte", "dlc", "reproducer")
_NOT_FROM_A_CHILD: dict[str, object] = {"cached_from": None, "attachments": []}


class Converter:
    """Converts, inspects and validates models, each in a confined child process.

    A converter starts one process that imports torch and ONNX, the warm parent, and forks a child
    from it for each job. That start takes seconds, so keep one converter for many models. Threads
    may share it, and jobs that run at the same time share the cores evenly. Use it in a `with`
    block, or call `close`.

    Its arguments take the place of the `MODELKILN_` settings, which the library does not read.
    Every method that needs a child raises `WarmParentError`, a `RuntimeError`, if the warm parent
    does not start.
    """

    def __init__(
        self,
        limits: Limits | None = None,
        gpu_lock: Path | None = None,
        *,
        confine: bool = True,
        private: Iterable[Path] = (),
        plugins: Iterable[Path | str] = (),
        timing_cache: Path | str | None = None,
    ) -> None:
        """Creating a converter starts the process that it forks jobs from, in the background.

        Args:
            limits: The time, memory and sizes that each job may use. The default is `Limits()`. Its
                fields, such as `seconds` and `memory`, match the service's settings.
            gpu_lock: A file that a job locks while it builds or runs an engine on the GPU. Jobs
                that share the file use the GPU one at a time, even across processes.
            confine: Whether jobs are confined with Landlock and seccomp. If this is false, or the
                machine cannot confine them, each result has the warning `not-confined`.
            private: Folders that a confined job may not read, even if they lie inside the Python
                installation.
            plugins: Shared libraries, Python modules or folders of them, which register TensorRT
                plugins or custom operators of torch. They load in this order.
            timing_cache: A folder in which TensorRT's timing cache is kept between jobs. By
                default none is kept.
        """
        self._libraries = Libraries(plugins)
        self._timing_cache = None if timing_cache is None else Path(timing_cache).absolute()
        self._limits, self._gpu_lock = limits or Limits(), gpu_lock and gpu_lock.absolute()
        self._private = tuple(folder.absolute() for folder in private)
        self._obstacle = confinement.obstacle() if confine else "Confinement was switched off."
        self._landlock = None if self._obstacle else landlock.version()
        self._launcher = Launcher(_ENTRY)
        self._other_launchers: dict[tuple[str, ...], Launcher] = {}
        self._lock = threading.Lock()
        self._running: set[int] = set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Ends the warm parent, and any job that is still running."""
        for launcher in (self._launcher, *self._other_launchers.values()):
            launcher.close()

    def wait_until_warm(self) -> None:
        """Waits until the warm parent has finished its imports. A job waits for that by itself."""
        self._launcher.wait_until_warm()

    def machine(self) -> Machine:
        """Describes what a job can do on this machine, as seen from a confined child.

        Returns:
            The GPU and its driver, the TensorRT, the targets that build here and why others do
            not, the plugins, and whether jobs are confined.

        Raises:
            WarmParentError: A job's process does not start on this machine.
        """
        with _job_folder() as folder:
            ending = self._run(MachineRequest(folder=folder, limits=Limits(seconds=_PROBE_SECONDS)))
        if isinstance(ending, CutShort):
            said = ending.refusal and (ending.refusal.detail or ending.refusal.cause)
            raise WarmParentError(f"A job's process does not start on this machine: {said}")
        facts = {"confined": self._obstacle is None, "not_confined_because": self._obstacle}
        return ending.model_copy(update=facts)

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
        recipes: Iterable[Recipe] = (),
        project: str = "",
    ) -> Report:
        """Converts one model, and saves the artifacts and `report.json` in a folder.

        The new result replaces an earlier one only once it is complete, so an exception or a
        cancellation leaves the earlier result as it was. Your own files in the folder stay.

        Args:
            model: The model's file, or the folder of a Hugging Face model.
            out: The folder for the result. It is made if it does not exist.
            spec: The inputs, the target, the precision and the other options. The default is
                `Spec()`, which takes the inputs from the samples or from the model's file.
            samples: A file of real inputs: an `.npz`, an `.npy` or one from `torch.save`.
            on_event: Is called in this thread with each `StageStarted`, `StageEnded`, `Logged`
                and `Dumped` event. The library saves no logs or dumps, so take them from here.
            cancel: Set it from another thread to stop the job. The report's status is then
                `cancelled`.
            limits: Replaces the converter's limits for this job.
            sidecars: Whether an ONNX file may read its external data from files beside it.
            recipes: The `recipe` of each of some earlier reports. A new checkpoint of one of
                their models starts from the choices that worked then.
            project: The subfolder of the timing cache to use, so that each project has its own.

        Returns:
            The report. A model that cannot be converted, crashes or passes a limit raises
            nothing: the report's `status` is `failed`, and its `failure` says why.

        Raises:
            FileNotFoundError: `model` or `samples` does not exist.
            InTheWay: The result would overwrite a file that is yours, or one that the job reads.
                It is a `ValueError`.
            DiskFull: The disk ran out of space. It is an `OSError`.
        """
        model, out = _model_at(model), Path(out).absolute()
        samples = None if samples is None else _existing(samples)
        request = ConvertRequest(
            model=model,
            folder=out,
            limits=limits or self._limits,
            spec=spec or Spec(),
            samples=samples,
            recipes=tuple(recipes),
            sidecars=sidecars,
            gpu_lock=self._gpu_lock,
        )
        destination = Destination(out, model, request.spec, samples, sidecars=sidecars)
        with destination.staging() as staged:
            report = self._converted(request, staged, on_event, cancel, project)
            report = report.model_copy(update={"warnings": self._with_own(report.warnings)})
            if report.status == "cancelled" and destination.has_report():
                return _without_artifacts(report)
            destination.deliver(staged, report)
        return report

    def _converted(
        self,
        order: ConvertRequest,
        staged: Path,
        on_event: Callable[[Event], None],
        cancel: threading.Event | None,
        project: str,
    ) -> Report:
        """Works in a folder inside `order.folder`, and leaves the artifacts in `staged`.

        A job that followed a recipe and failed starts again without it, in a new child. So the
        recipe is never to blame for a failure, even for a crash.
        """
        with _job_folder(order.folder) as folder:
            loan = self._lend_timing_cache(order.spec, folder, project)
            places = {"folder": folder, "timing_cache": loan.folder if loan else None}
            request = order.model_copy(update=places)
            report = salvaged(self._run(request, on_event, cancel), on_event)
            if loan:
                loan.settle(report)
            followed = order.recipes and report.followed_recipe
            if not (followed and report.failure and report.failure.code != Code.TIMED_OUT):
                report = self._examined(report, request, on_event, cancel)
                report = report.model_copy(update=_NOT_FROM_A_CHILD)
                return _taken(report, folder, staged, order.limits)
        text = "An earlier job's choices did not hold, so the conversion starts again.\n"
        on_event(Logged(stage="inspect", round=1, text=text))
        order = order.model_copy(update={"recipes": ()})
        return self._converted(order, staged, on_event, cancel, project)

    def identity(self) -> str:
        """Identifies this converter, for use in the key of a cache of results.

        Returns:
            A digest that is equal for converters with the same code, library versions and plugins.
        """
        libraries = self._libraries.surveyed(self._survey)
        plugins = [(path.name, identity.of_file(path)) for path in libraries]
        return identity.digest(identity.of_installation(), plugins)

    def inspect(
        self,
        model: Path | str,
        *,
        method: str = "forward",
        cancel: threading.Event | None = None,
        sidecars: bool = True,
        work_in: Path | None = None,
    ) -> Inspection:
        """Describes a model and suggests a spec for it. The model is loaded, but not run.

        Args:
            model: The model's file, or the folder of a Hugging Face model.
            method: The method of a TorchScript module to describe.
            cancel: Set it from another thread to stop the inspection.
            sidecars: Whether an ONNX file may read its external data from files beside it.
            work_in: The folder under which an archive is unpacked. The default is the system's
                temporary folder.

        Returns:
            The model's kind, signature and operators, and a spec to edit. If the file cannot be
            loaded, the result's `failure` says why.

        Raises:
            FileNotFoundError: `model` does not exist.
            DiskFull: The disk of the work folder ran out of space.
        """
        with _job_folder(work_in) as folder:
            request = InspectRequest(
                model=_model_at(model),
                folder=folder,
                limits=self._limits,
                spec=Spec(method=method),
                sidecars=sidecars,
            )
            found = self._run(request, cancel=cancel)
        if isinstance(found, CutShort):
            failure = found.refusal.at("inspect") if found.refusal else None
            found = Inspection(archive=found.draft.archive, failure=failure)
        return found.model_copy(update={"warnings": self._with_own(found.warnings)})

    def validate(
        self,
        folder: Path | str,
        *,
        rebuild: Path | str | None = None,
        on_event: Callable[[Event], None] = lambda event: None,
        cancel: threading.Event | None = None,
    ) -> Report:
        """Checks a finished job's hashes, and then runs its engine on this machine's GPU.

        The job's own files are not changed, and no cure is tried on a wrong engine. If the job
        has no engine, one is built for the check.

        Args:
            folder: The folder that `convert` wrote, or that a job was downloaded to.
            rebuild: Builds a new engine from `model.onnx` with the job's options, checks that one
                instead, and saves it under this name if it passes.
            on_event: Is called with each event, as in `convert`.
            cancel: Set it from another thread to stop the check.

        Returns:
            The job's report, with this machine's checks and measurements. Its `status` is
            `failed` if the engine does not load or disagrees. If there is no usable GPU or
            TensorRT, or nothing to compare with, the stage `validate` is `skipped` and the status
            stays `succeeded`. `engine.executed` is true only if the engine ran here and agreed.

        Raises:
            NotAJob: The folder is not that of a successful job for TensorRT or ONNX. It is a
                `ValueError`, from `modelkiln.results.downloaded`.
            DamagedJob: An artifact is missing, or does not have the hash that the report gives.
                It is a `ValueError`, from the same module.
            InTheWay: `rebuild` names a link, a folder or one of the job's own files.
            DiskFull: The disk ran out of space.
        """
        job = intact_job(folder := Path(folder).absolute())
        new = None if rebuild is None else Path(rebuild).absolute()
        if new:
            _check_replaceable(new, folder, job)
        with _job_folder(new and new.parent) as work:
            request = ValidateRequest(
                folder=work,
                limits=self._limits,
                downloaded=folder,
                rebuild=new is not None,
                gpu_lock=self._gpu_lock,
            )
            report = salvaged(self._run(request, on_event, cancel), on_event)
            if new and report.status == "succeeded" and report.engine and report.engine.executed:
                try:
                    artifacts.take(["model.engine"], work, work, self._limits.file_bytes)
                    (work / "model.engine").replace(new)
                except Refusal as refusal:
                    report = report.failed(refusal.at("validate"))
        # `engine` is then the new one, and must not pass for the job's own file.
        listed = [item for item in job.artifacts if not (new and item.name == "model.engine")]
        changes = {"artifacts": listed, "warnings": self._with_own(report.warnings)}
        return report.model_copy(update=changes)

    def _lend_timing_cache(self, spec: Spec, folder: Path, project: str) -> Loan | None:
        if self._timing_cache is None or spec.engine.timing_cache is False:
            return None
        return Loan.of(self._timing_cache / project, folder)

    def _survey(self, library: Path, earlier: Mapping[Path, Library]) -> Library | CutShort:
        limits = Limits(seconds=_PROBE_SECONDS)
        with _job_folder() as folder:
            return self._run(
                LibraryRequest(folder=folder, limits=limits, library=library, libraries={**earlier})
            )

    def _with_own(self, warnings: list[Finding]) -> list[Finding]:
        if self._obstacle is None:
            return warnings
        summary = f"The model had the files and network of the converter's user. {self._obstacle}"
        return [*warnings, caution(Caution.NOT_CONFINED, summary)]

    def _examined(
        self,
        report: Report,
        failed: ConvertRequest,
        on_event: Callable[[Event], None],
        cancel: threading.Event | None,
    ) -> Report:
        """A second child looks into a failure. However it ends, what it has found stands."""
        failure, seconds = report.failure, failed.limits.diagnosis_seconds
        if failure is None or failure.code not in EXAMINED or not seconds:
            return report

        def pass_on(event: Event) -> None:
            if isinstance(event, Logged):
                last = report.attempts[-1].round if report.attempts else 1
                on_event(event.model_copy(update={"stage": failure.stage, "round": last}))

        on_the_gpu = failed.limits.diagnosis_gpu_seconds if driver.is_installed() else 0
        request = ExamineRequest(
            **{
                name: getattr(failed, name) for name in ("folder", "gpu_lock", *Upload.model_fields)
            },
            limits=replace(failed.limits, seconds=_SEARCHES * seconds + on_the_gpu),
            report=report,
        )
        try:
            ending = self._run(request, pass_on, cancel)
        except DiskFull:
            return report
        found = ending.draft if isinstance(ending, CutShort) else ending
        return found if found.failure and found.status == report.status else report

    def _run(
        self,
        request: Request[Result],
        on_event: Callable[[Event], None] = lambda event: None,
        cancel: threading.Event | None = None,
    ) -> Result | CutShort:
        terms: dict[str, object] = {"landlock": self._landlock, "private": self._private}
        if not isinstance(request, LibraryRequest):
            terms["libraries"] = self._libraries.surveyed(self._survey)
        request, cancel = request.model_copy(update=terms), cancel or threading.Event()
        with closing(self._launcher_for(request).fork()) as child:
            self._running.add(child.pid)
            try:
                return Supervision(child, request, on_event, cancel, self._running).run()
            finally:
                self._running.discard(child.pid)

    def _launcher_for(self, request: object) -> Launcher:
        """A target's slow imports are paid once, by its first job, and by no other target's."""
        imports = isinstance(request, Upload) and TARGET_FACTS[request.spec.target].slow_imports
        if not imports:
            return self._launcher
        with self._lock:
            if imports not in self._other_launchers:
                self._other_launchers[imports] = Launcher(_ENTRY, imports)
            return self._other_launchers[imports]


@contextmanager
def _job_folder(inside: Path | None = None) -> Iterator[Path]:
    with naming_the_disk(inside or Path(tempfile.gettempdir())), work_folder(inside) as folder:
        yield folder


def _taken(report: Report, folder: Path, staged: Path, limits: Limits) -> Report:
    names = [artifact.name for artifact in report.artifacts]
    try:
        taken = artifacts.take(names, folder, staged, limits.file_bytes)
    except Refusal as refusal:
        report = _without_artifacts(report)
        return report if report.status == "cancelled" else report.failed(refusal.at("verify"))
    return report.model_copy(update={"artifacts": taken})


def _without_artifacts(report: Report) -> Report:
    changes: dict[str, object] = {"artifacts": [], "blockers": []}
    return report.model_copy(update=changes | dict.fromkeys(_ABOUT_ARTIFACTS))


def _check_replaceable(file: Path, folder: Path, job: Report) -> None:
    """The caller has named this very file, so any other plain one may be replaced."""
    names = (*ARTIFACT_NAMES, REPORT, *(item.name for item in job.attachments))
    if any(os.path.realpath(file) == os.path.realpath(folder / name) for name in names):
        raise InTheWay(f"{file} is the name of one of the job's own files; choose another")
    if file.is_symlink() or (file.exists() and not file.is_file()):
        raise InTheWay(f"{file} is not a plain file; choose another name")


def _model_at(path: Path | str) -> Path:
    return Path(path).absolute() if Path(path).is_dir() else _existing(path)


def _existing(path: Path | str) -> Path:
    if not Path(path).is_file():
        raise FileNotFoundError(f"{path} is not a file")
    return Path(path).absolute()
