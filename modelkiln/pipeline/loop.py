"""The six stages, in order. Runs only inside a child of the warm parent."""

from __future__ import annotations

import gc
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from importlib.metadata import version

import onnx
import onnxruntime
import torch

from modelkiln import bundles
from modelkiln.contracts.events import Message, StageStarted
from modelkiln.contracts.recipe import Recipe
from modelkiln.contracts.report import Report
from modelkiln.contracts.requests import Request
from modelkiln.pipeline import recipes
from modelkiln.pipeline.building_ahead import Ahead
from modelkiln.pipeline.engine_making import EngineMaker
from modelkiln.pipeline.inspection import Inspected, inspect_model
from modelkiln.pipeline.journal import Journal, StageFailed
from modelkiln.pipeline.onnx_making import OnnxMaker
from modelkiln.sandbox.threads import SHARE
from modelkiln.validate.stage import Outcome, validate

_VERSIONS = {library.__name__: str(library.__version__) for library in (torch, onnx, onnxruntime)}
_VERSIONS["modelkiln"] = version("modelkiln")
# A second process pays past either: the time to load a model and run it once, or its size.
_SECONDS_FOR_A_FORK, _WEIGHTS_FOR_A_FORK = 0.1, 1_000_000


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
    with ExitStack() as gpu, closing(Ahead(request)) as ahead:
        outline, maker = _verified(request, journal, ahead)
        gc.collect()  # a graph is full of cycles, which would hold the weights through the build
        made = maker.make(gpu, ahead)
        with journal.stage("validate"):
            outcome = Outcome(request, journal, maker.order, maker.delivery.checker, made)
            validate(outcome)
            bundles.make(outcome)
    journal.record(recipe=maker.recipe(outline))


def _verified(request: Request, journal: Journal, ahead: Ahead) -> tuple[str, EngineMaker]:
    """The first four stages. The model and its graphs are freed on return."""
    (scratch := request.folder / "scratch").mkdir()
    started = time.monotonic()

    def recipe() -> Recipe | None:
        outline = recipes.outline_of(journal.report, request.spec)
        return recipes.fitting(request.recipes, outline) if request.spec.cache else None

    def build_ahead(early: Inspected) -> None:
        weights = journal.report.model.parameters if journal.report.model else 0
        is_slow = time.monotonic() - started > _SECONDS_FOR_A_FORK
        if is_slow or weights > _WEIGHTS_FOR_A_FORK or recipe():
            guesser = OnnxMaker(request, Journal(lambda _: None), early)
            ahead.start(partial(guesser.guess, recipe()), 4 * weights)

    with journal.stage("inspect"):
        inspected = inspect_model(request, request.spec, scratch, journal, build_ahead)
    outline = recipes.outline_of(journal.report, request.spec)
    maker = OnnxMaker(request, journal, inspected).make(recipe())
    inspected.source.release()
    return outline, maker
