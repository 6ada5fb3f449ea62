"""Chooses what to look into, from the failure's stage and code."""

from __future__ import annotations

import logging
import shutil
import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress

import numpy as np

from modelkiln.contracts.codes import IN_THE_GRAPH, Code
from modelkiln.contracts.events import Message
from modelkiln.contracts.report import Report
from modelkiln.contracts.requests import ExamineRequest
from modelkiln.diagnose import (
    build_blockers,
    divergence,
    export_blockers,
    model_aborts,
    runtime_errors,
    wider_repairs,
)
from modelkiln.diagnose.case import Case
from modelkiln.diagnose.experiments import Budget, BudgetSpent
from modelkiln.graph import stripping
from modelkiln.runners import driver
from modelkiln.runners.gpu import holding_the_gpu
from modelkiln.sandbox import stopwatch
from modelkiln.verify import evidence

log = logging.getLogger(__name__)


def examine(request: ExamineRequest, emit: Callable[[Message], None]) -> Report:
    folder = request.folder / "examination"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    limits = request.limits
    with stopwatch.allowing(limits.diagnosis_gpu_seconds if driver.is_installed() else 0):
        case = Case(
            request, request.report, emit, Budget(limits.diagnosis_seconds, limits.memory), folder
        )
        try:
            _look_into(case)
        except BudgetSpent:
            log.info("Diagnosis stopped at its limit of time or memory.")
        except Exception:
            said = traceback.format_exc().rstrip()
            log.info("Diagnosis stopped on an error of its own:\n%s", said)
    return case.report


def _look_into(case: Case) -> None:
    code, stage = case.failure.code, case.failure.stage
    if stage == "build":
        with _holding_the_gpu(case):
            with suppress(BudgetSpent):
                # With a location, a rule kept the graph from the builder.
                if case.failure.location is None and case.examiner:
                    build_blockers.examine(case, case.examiner)
            wider_repairs.examine(case)
    elif code in IN_THE_GRAPH:
        export_blockers.examine(case)
    elif stage == "verify":
        _look_into_verifying(case)
    elif stage == "inspect" and code == Code.CRASHED and case.report.inputs:
        model_aborts.examine(case)


def _look_into_verifying(case: Case) -> None:
    folder = evidence.failed(case.request.folder)
    model = stripping.load(folder / "model.onnx")
    feed = evidence.feed_in(folder, [item.name for item in case.shapes.inputs])
    is_sample = feed is not None and any(
        all(np.array_equal(feed[name], array, equal_nan=True) for name, array in sample.items())
        for sample in case.samples
    )
    with suppress(BudgetSpent):
        if feed is not None and case.failure.code != Code.RUN_FAILED:
            wanted = evidence.wanted_in(folder)
            divergence.examine(case, model, feed, wanted, is_sample=is_sample)
        elif case.failure.code not in (Code.SHAPE_MISMATCH, Code.VALUE_MISMATCH):
            feeds = case.feeds if feed is None else [feed]
            runtime_errors.examine(case, model.clone(), feeds, is_sample=is_sample)
    if case.examiner:
        with _holding_the_gpu(case):
            case.budget = case.budget.renewed()
            model = wider_repairs.as_repaired(case, folder / "model.onnx")
            build_blockers.Search(case, case.examiner, model).rest()


def _holding_the_gpu(case: Case) -> AbstractContextManager[None]:
    """Takes the lock once for all experiments, or each might wait for another job's whole build."""
    return holding_the_gpu(case.request.gpu_lock if case.examiner else None)
