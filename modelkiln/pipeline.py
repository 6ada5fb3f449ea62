"""The six stages, in order. Runs only inside a child of the warm parent."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from importlib.metadata import version

import onnx
import onnxruntime
import torch

from modelkiln import bundles, recipes
from modelkiln.contracts.events import Message, StageStarted
from modelkiln.contracts.report import Report
from modelkiln.contracts.requests import Request
from modelkiln.engine_making import EngineMaker
from modelkiln.inspection import inspect_model
from modelkiln.journal import Journal, StageFailed
from modelkiln.onnx_making import OnnxMaker
from modelkiln.sandbox.threads import SHARE
from modelkiln.validation.stage import Outcome, validate

_VERSIONS = {library.__name__: str(library.__version__) for library in (torch, onnx, onnxruntime)}
_VERSIONS["modelkiln"] = version("modelkiln")


def convert(request: Request, emit: Callable[[Message], None]) -> Report:
    def tell(message: Message) -> None:
        emit(message)
        if isinstance(message, StageStarted) and SHARE.jobs:
            SHARE.cores = SHARE.cores or torch.get_num_threads()
            torch.set_num_threads(SHARE.threads)

    journal = Journal(tell)
    journal.record(versions=_VERSIONS)
    try:
        _run(request, journal)
    except StageFailed as stopped:
        return journal.report.failed(stopped.failure)
    return journal.report.model_copy(update={"status": "succeeded"})


def _run(request: Request, journal: Journal) -> None:
    outline, maker = _verified(request, journal)
    with ExitStack() as gpu:
        made = maker.make(gpu)
        with journal.stage("validate"):
            outcome = Outcome(request, journal, maker.order, maker.delivery.checker, made)
            validate(outcome)
            bundles.make(outcome)
    journal.record(recipe=maker.recipe(outline))


def _verified(request: Request, journal: Journal) -> tuple[str, EngineMaker]:
    """The first four stages. The model and its graphs are freed when this returns."""
    (scratch := request.folder / "scratch").mkdir()
    with journal.stage("inspect"):
        inspected = inspect_model(request, request.spec, scratch, journal)
    outline = recipes.outline_of(journal.report, request.spec)
    recipe = recipes.fitting(request.recipes, outline) if request.spec.cache else None
    return outline, OnnxMaker(request, journal, inspected).make(recipe)
