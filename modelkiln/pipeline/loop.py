"""The loop that takes a model through the six stages: propose a candidate, check it, repeat."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from importlib.metadata import version

import onnx
import onnxruntime
import torch

from modelkiln.contracts.events import Message, StageStarted
from modelkiln.contracts.report import Report
from modelkiln.contracts.requests import ConvertRequest
from modelkiln.pipeline import cures, recipes, steps
from modelkiln.pipeline.build import build
from modelkiln.pipeline.candidate import Candidate
from modelkiln.pipeline.early_build import EarlyBuild
from modelkiln.pipeline.inspection import inspect_model
from modelkiln.pipeline.job import Job
from modelkiln.pipeline.journal import Journal, StageFailed
from modelkiln.pipeline.publisher import publish
from modelkiln.pipeline.search import Exhausted, Proposal, Search
from modelkiln.pipeline.validation import validated, with_bundles
from modelkiln.pipeline.verification import verified
from modelkiln.sandbox.threads import SHARE

_VERSIONS = {library.__name__: str(library.__version__) for library in (torch, onnx, onnxruntime)}
_VERSIONS["modelkiln"] = version("modelkiln")


def convert(request: ConvertRequest, emit: Callable[[Message], None]) -> Report:
    journal = Journal(partial(_sharing_cores, emit), Report(versions=_VERSIONS))
    try:
        with closing(EarlyBuild(request, journal)) as early:
            with journal.stage("inspect"):
                job = Job.of(request, inspect_model(request, journal, early.start), journal)
            journal.record(recipe=recipes.of(_winner(job, journal, early), job.outline))
    except (StageFailed, Exhausted) as stopped:
        return journal.report.failed(stopped.failure)
    return journal.report.model_copy(update={"status": "succeeded"})


def _winner(job: Job, journal: Journal, early: EarlyBuild) -> Candidate:
    search = Search(job, journal)
    proposal: Proposal | None = search.start()
    while proposal:
        (candidate, step), proposal = proposal, None  # which would hold a graph that has lost
        try:
            if candidate.is_empty:
                with journal.stage("export", search.round):
                    candidate = steps.export(job, candidate)
            with journal.stage("optimize", search.round):
                candidate = search.enter(step(job, candidate))
            if candidate.graph is not None:  # else the step found nothing to change
                with journal.stage("verify", candidate.round):
                    candidate = (cures.verified if candidate.cures else verified)(job, candidate)
                    if job.is_in_its_precision(candidate) and not candidate.is_on_trial:
                        candidate = publish(job, candidate, journal)
            if proposal := search.before_build(candidate):
                continue
            with ExitStack() as gpu_lock:
                with journal.stage("build", candidate.round):
                    candidate = build(job, candidate, early.result, gpu_lock)
                    if not candidate.is_on_trial:
                        journal.report_on(candidate)
                with journal.stage("validate", candidate.round):
                    candidate = validated(job, candidate, journal, search.cures.pursuit)
                    if not candidate.is_on_trial:
                        candidate = publish(job, candidate, journal)
                        return with_bundles(job, candidate, journal)
        except StageFailed as refusal:
            proposal = search.answer(candidate, refusal)
        else:
            proposal = search.improve(candidate)
    return search.cures.conclude()


def _sharing_cores(emit: Callable[[Message], None], message: Message) -> None:
    """Sends a message. At each stage's start, torch then takes the job's share of the cores."""
    emit(message)
    if isinstance(message, StageStarted) and SHARE.jobs:
        SHARE.cores = SHARE.cores or torch.get_num_threads()
        torch.set_num_threads(SHARE.threads)
