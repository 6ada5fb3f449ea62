"""Does `validate` again for a downloaded job. Runs only inside a child of the warm parent.

The results to compare with come from checks.npz, or from its copy in device.zip. An fp32 job may
have neither. New inputs are then drawn at the shapes that it verified, and model.onnx stands for
the model. No cure is tried here, but a rebuilt engine has those that the job found.
"""

from __future__ import annotations

import logging
import os
import zipfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnx_ir as ir

from modelkiln.contracts import origin_table
from modelkiln.contracts.codes import Caution, Code
from modelkiln.contracts.dimensions import ShapeRange
from modelkiln.contracts.events import Message
from modelkiln.contracts.inputs import Input
from modelkiln.contracts.refusal import Refusal, caution
from modelkiln.contracts.report import Failure, Report
from modelkiln.contracts.requests import ValidateRequest
from modelkiln.graph import graphs
from modelkiln.pipeline.journal import Journal, StageFailed
from modelkiln.results.downloaded import report_in
from modelkiln.runners.gpu import holding_the_gpu
from modelkiln.targets import TARGETS
from modelkiln.targets.base import BuildOrder, Built, Target
from modelkiln.targets.repair_trials import outputs_of
from modelkiln.validate import stored
from modelkiln.validate.drawn_references import drawn_from_onnx
from modelkiln.validate.rounds import Round, rounds_of
from modelkiln.validate.validation import NotLoaded, Validation, WrongResults

log = logging.getLogger(__name__)

_OF_A_MACHINE = {Caution.ENGINE_NOT_RUN, Caution.NOT_CONFINED}
_REBUILD = (
    "An engine loads only in the TensorRT and on the kind of GPU that it was built for. With "
    "`--rebuild FILE`, one is built for this machine and checked."
)
_CURE = (
    "Convert the model on this machine: a job that can run its engine tries to cure a wrong one."
)


def validate(request: ValidateRequest, emit: Callable[[Message], None]) -> Report:
    job = report_in(request.downloaded)
    journal = Journal(emit, _before_validating(job))
    try:
        with journal.stage("validate"):
            _Again(request, request.downloaded, job, journal).run()
    except StageFailed as stopped:
        return journal.report.failed(stopped.failure)
    return journal.report.model_copy(update={"status": "succeeded"})


def _before_validating(job: Report) -> Report:
    """Nothing that another machine found may pass for this one's."""
    changes = {
        "status": "failed",
        "checks": [check for check in job.checks if check.stage != "validate"],
        "warnings": [found for found in job.warnings if found.code not in _OF_A_MACHINE],
        "engine": job.engine and job.engine.model_copy(update={"executed": False}),
        "measurements": None,
    }
    return job.model_copy(update=changes).with_stage("validate", seconds=0, dumps=[])


def _with_axes_of(model: ir.Model, job: Report) -> list[Input]:
    """A report with no `domain` does not name the axes that are one dimension. Its graph does."""
    declared = {value.name: value.shape or () for value in model.graph.inputs}
    return [
        item.model_copy(update={"axes": [getattr(n, "value", None) for n in declared[item.name]]})
        if not job.domain and item.name in declared
        else item
        for item in job.inputs
    ]


@dataclass
class _Again:
    request: ValidateRequest
    folder: Path
    job: Report
    journal: Journal

    def run(self) -> None:
        try:
            target = TARGETS["tensorrt"]()
        except Refusal as missing:
            return self._skip(" ".join([missing.cause, *missing.hints[:1]]))
        if reason := target.why_not_runnable():
            return self._skip(reason)
        order, rounds = self._checks()
        if not rounds:
            return self._skip(
                "The job has no results to compare with. A job in a lower precision stores them "
                "only with an engine or a device bundle, and a job that was not verified has none."
            )
        is_new = self.request.rebuild or self.job.engine is None
        with holding_the_gpu(self.request.gpu_lock):
            built = target.build(order) if is_new else self._own_engine(target, order)
            self.journal.warn(built.findings)
            try:
                passed = Validation(target, built, order, self._keep, self._origins(order)).run(
                    rounds
                )
            except NotLoaded as refusal:
                refusal.hints = refusal.hints if is_new else (_REBUILD, *refusal.hints)
                raise
            except WrongResults as refusal:
                refusal.hints = (_CURE, *refusal.hints)
                raise
        assert built.engine is not None
        if self.request.rebuild:
            built.file.rename(self.request.folder / built.file.name)
        self.journal.warn(passed.warnings)
        return self.journal.record(
            engine=built.engine.model_copy(update={"executed": True}),
            checks=[*self.journal.report.checks, *passed.checks],
            measurements=passed.measurements,
        )

    def _keep(self, failure: Failure) -> None:
        self.journal.record(failure=failure)
        self.journal.save()

    def _skip(self, reason: str) -> None:
        self.journal.skip(reason)
        self.journal.warn([caution(Caution.ENGINE_NOT_RUN, f"No engine was run. {reason}")])

    def _origins(self, order: BuildOrder) -> list[origin_table.Row]:
        files = [file for file in origin_table.files_in(self.folder) if os.access(file, os.R_OK)]
        texts = (file.read_text(encoding="utf-8", errors="replace") for file in files)
        return origin_table.rows_for(order.onnx.stat().st_size, texts)

    def _own_engine(self, target: Target, order: BuildOrder) -> Built:
        built = target.adopt(self.folder / "model.engine", order)
        return replace(built, engine=self.job.engine)

    def _checks(self) -> tuple[BuildOrder, list[Round]]:
        onnx = self.folder / "model.onnx"
        (scratch := self.request.folder / "scratch").mkdir()
        model = ir.load(onnx)
        shapes = ShapeRange(_with_axes_of(model, self.job), self.job.domain)
        depends = graphs.depends_on_sizes(model)
        order = BuildOrder(onnx, shapes, outputs_of(model), [], depends, scratch, self.journal.dump)
        if file := self._stored(scratch):
            plan, rounds = stored.load(file)
            # A profile's bounds on values come from samples, and its first is the usual one.
            bounds = [{n: np.array(v[end]) for n, v in plan.values.items()} for end in (1, 0, 2)]
            options = plan.options.model_copy(update={"timing_cache": False})  # none is kept here
            return replace(order, options=options, samples=bounds), rounds
        verified = next((c for c in self.job.checks if c.stage == "verify"), None)
        if self.job.lowering or not (verified and verified.tolerance):
            return order, []
        log.info(
            "The job stores no results, so the engine is compared with its verified ONNX file."
        )
        checker = drawn_from_onnx(model, order, self.job, verified)
        if not checker.references:
            raise Refusal(
                Code.MODEL_REJECTS_INPUT,
                "model.onnx takes none of the random inputs that were tried.",
                'Convert again with `samples`, or with "bundles": ["device"].',
            )
        return order, [replace(each, against_onnx=True) for each in rounds_of(checker, order)]

    def _stored(self, scratch: Path) -> Path | None:
        listed = {artifact.name for artifact in self.job.artifacts}
        if stored.NAME in listed:
            return self.folder / stored.NAME
        if "device.zip" in listed:
            with zipfile.ZipFile(self.folder / "device.zip") as bundle:
                if stored.NAME in bundle.namelist():
                    return Path(bundle.extract(stored.NAME, scratch))
        return None
