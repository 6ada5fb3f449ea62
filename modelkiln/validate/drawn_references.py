"""References for a job that stores none: new inputs, and what its verified ONNX file gives."""

from __future__ import annotations

import itertools
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from modelkiln.contracts.refusal import lacks_memory
from modelkiln.contracts.report import Check, Report
from modelkiln.graph.feeds import Feed
from modelkiln.sources.base import Results
from modelkiln.targets.base import BuildOrder
from modelkiln.validate.rounds import by_path
from modelkiln.verify import mask_inputs, onnx_reference, trials
from modelkiln.verify.checker import Checker
from modelkiln.verify.patterns import NOISE
from modelkiln.verify.references import Reference, with_scales

_DRAWS_FOR_A_SHAPE = 4
_MOST_OTHER_TRIALS = 32
_SECONDS_FOR_A_RUN = 120


def drawn_from_onnx(model: ir.Model, order: BuildOrder, job: Report, verified: Check) -> Checker:
    """Only at shapes at which the job compared that file with the model."""
    assert verified.tolerance is not None
    shapes, names = order.shapes, [output.name for output in job.outputs]
    references: list[Reference] = []
    checker = Checker(references, names, verified.tolerance)
    checker = checker.expecting(job.outputs, job.overflow)
    runner, rng = onnx_reference.runner_of(model, order.folder), np.random.default_rng(0)

    def run(feed: Feed) -> Results:
        return by_path(checker.padding.trimmed(runner.run(feed, _SECONDS_FOR_A_RUN)), names)

    def attempt(label: str, feed: Feed, *, is_guess: bool = True) -> bool:
        try:
            references.append(Reference(label, feed, run(feed), is_guess=is_guess))
        except Exception as error:
            if lacks_memory(error):
                raise
            return False
        return True

    ends = [trial for trial in trials.plan(shapes, 0, ()) if trial.required]
    places = zip(verified.trials[:_MOST_OTHER_TRIALS], itertools.cycle(trials.PATTERNS))
    others = [trials.Trial("drawn", shapes.sizes_in(t.shapes), pattern) for t, pattern in places]
    for trial in (*ends, *others):
        for each in (trial, *[replace(trial, pattern=NOISE)] * (_DRAWS_FOR_A_SHAPE - 1)):
            if attempt(each.title, trials.draw(shapes, each, rng), is_guess=not each.is_noise):
                break
    operators = {node.op_type for node in model.graph.all_nodes()}
    if references and (checker.padding.counts or not mask_inputs.IN_ONNX.isdisjoint(operators)):
        at = [trial.sizes for trial in ends if trial.sizes]
        for label, feed in mask_inputs.by_outputs(run, shapes, references[0].feed, at):
            attempt(label, feed)
    return replace(checker, references=with_scales(references))
