"""Chooses the calibration and the kept layers on some samples, and judges them on others."""

from __future__ import annotations

import logging
import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import get_args

import numpy as np

from modelkiln.contracts.codes import Code
from modelkiln.contracts.domain import ValueRange
from modelkiln.contracts.precision import AccuracyResult, Calibration
from modelkiln.contracts.recipe import KeptLayer
from modelkiln.contracts.refusal import Refusal
from modelkiln.contracts.report import Check
from modelkiln.contracts.spec import Accuracy
from modelkiln.graph.bounds import hull
from modelkiln.graph.bounds.weights import of_array
from modelkiln.graph.feeds import Feed
from modelkiln.precision.layers import Reason
from modelkiln.precision.lowering import Lowerer
from modelkiln.precision.quantizer import Quantizing
from modelkiln.runners.onnx_runtime import Runner
from modelkiln.sources.stored_arrays import Sample
from modelkiln.verify import tally
from modelkiln.verify.checker import Checker
from modelkiln.verify.padded_outputs import PastBound
from modelkiln.verify.references import Reference

log = logging.getLogger(__name__)

_MOST_CANDIDATES = 5
_TIGHTENING = 0.7
_SHARE_OF_THE_REST = 1 / 4
# Calibrations are compared on about this many samples, and on those whose values stand out most.
# One that clips wins only if its error is under this share of the maximum's.
_COMPARED, _CLEARLY = 8, 0.95
_LEAST = 1e-9
_ANY = Accuracy(error=1 / _LEAST, top1=_LEAST, boxes=_LEAST)


def held_out(checker: Checker) -> list[Reference]:
    return [reference for reference in checker.references if reference.held_out]


def check_outputs(checker: Checker) -> None:
    """Any graph would meet the budget on an output that has no values to judge."""
    for index, name in enumerate(checker.outputs):
        if _has_values(checker.references, index) and not _has_values(held_out(checker), index):
            raise Refusal(
                Code.SAMPLES_NEEDED,
                f"The output '{name}' is empty or not finite on every held-out sample, so what "
                "quantizing does to its values cannot be judged.",
                "Send more samples on which it has values. About every fourth is held out.",
                'Or set "precision": "fp16".',
            )


def _has_values(references: Sequence[Reference], output: int) -> bool:
    return any(np.isfinite([*each.results.values()][output]).any() for each in references)


def for_choosing(checker: Checker) -> Checker:
    """Gives one that holds a graph to the budget on calibration samples, and lacks the others."""
    others = [reference for reference in checker.references if not reference.held_out]
    return replace(checker, references=[replace(r, held_out=r.is_sample) for r in others])


def with_samples(checker: Checker, samples: Sequence[Feed], float32: Runner) -> Checker:
    """Adds samples that the model has not run on, with the verified graph's results."""
    first, added = checker.references[0], []
    known = {reference.label for reference in checker.references}
    for feed in samples:
        label = f"sample {feed.position}" if isinstance(feed, Sample) else None
        if label and label not in known:
            with suppress(PastBound):
                got = checker.padding.trimmed(float32.run(feed))
                results = dict(
                    zip(first.results, map(got.__getitem__, checker.outputs), strict=True)
                )
                added.append(Reference(label, feed, results, held_out=True).typed_like(first))
    return replace(checker, references=[*checker.references, *added])


def for_the_rest(checker: Checker) -> Checker:
    """Gives the part of the budget that the layers in half precision may use up."""
    assert checker.budget is not None
    given = checker.budget
    allowed = [given.error, given.cosine and math.sqrt(2 * (1 - given.cosine))]
    error = min((bound for bound in allowed if bound is not None), default=tally.ERROR)
    rest = given.model_copy(update={"error": _SHARE_OF_THE_REST * error or _LEAST, "cosine": None})
    return replace(checker, budget=rest)


def calibrate(quantizing: Quantizing, lowerer: Lowerer, choosing: Checker) -> None:
    """Takes the method with which the whole quantized graph is nearest to the model.

    The others clip, so they must be clearly better than the maximum.
    """
    samples = [reference for reference in choosing.references if reference.held_out]
    few = [*samples[:: max(len(samples) // _COMPARED, 1)], *samples[-_COMPARED // 2 :]]
    few = [*{reference.label: reference for reference in few}.values()]
    measuring, errors = replace(choosing, references=few, budget=_ANY), {}
    for method in get_args(Calibration):
        quantizing.calibration = method
        met = lowerer.check(measuring)
        errors[method] = (
            _loss(met.accuracy) if isinstance(met, Check) and met.accuracy else math.inf
        )
        log.info(
            "Calibrated by %s, with every layer quantized, the error is %.3g.",
            method,
            errors[method],
        )
    quantizing.calibration = min(
        errors, key=lambda m: errors[m] * (_CLEARLY if m == "maximum" else 1)
    )


def _loss(met: AccuracyResult) -> float:
    losses = [
        max(tally.largest_error(found.model_dump()), 1 - (found.boxes or 1))
        if found.error is not None
        else 1 - (found.top1 or 0)
        for found in met.outputs
    ]
    return sum(losses) / len(losses)


def choose(
    lowerer: Lowerer, checker: Checker, choosing: Checker, before: Sequence[KeptLayer]
) -> None:
    """Searches on calibration samples, under a tighter budget each time the held-out ones miss.

    Those never rank or pick a layer. They only accept or reject a few whole graphs.
    """
    judge = replace(checker, references=held_out(checker))
    steps = lowerer.lowered_steps
    for candidate in range(_MOST_CANDIDATES):
        lowerer.search(choosing, before)
        if not lowerer.lowered_steps:
            if candidate:
                break
            return
        if isinstance(lowerer.check(judge), Check):
            return
        if not isinstance(met := lowerer.check(choosing), Check) or met.accuracy is None:
            break
        choosing = replace(choosing, budget=_tighter(met.accuracy))
    why = (
        "Each choice of layers that met the accuracy budget on the calibration samples missed it "
        "on the held-out samples. Send more samples, so that calibration sees the whole range."
    )
    lowerer.keep(steps, Reason("accuracy", why))


def _tighter(met: AccuracyResult) -> Accuracy:
    """A budget that the graph with these figures misses, if it has any error at all."""
    budget, floats = met.budget, [found for found in met.outputs if found.error is not None]
    error = max((tally.largest_error(found.model_dump()) for found in floats), default=0)
    top1 = budget.top1 or (None if floats else tally.EQUAL_INTEGERS)
    boxes = min((found.boxes for found in met.outputs if found.boxes is not None), default=None)
    return Accuracy(
        boxes=boxes and 1 - _TIGHTENING * (1 - boxes),
        error=_TIGHTENING * error or budget.error,
        cosine=budget.cosine,
        top1=top1 and (1 + top1) / 2,
    )


def domain_of(samples: Sequence[Feed], domain: Sequence[ValueRange]) -> list[ValueRange]:
    """Narrows each input's range to its samples', outside which it is clipped and not judged."""
    found = []
    for within in domain:
        arrays = (sample[within.input] for sample in samples)
        seen = hull(*(of_array(array, array.dtype.kind != "f") for array in arrays))
        if seen.has_finite and (seen.low > within.low or seen.high < within.high):
            within = ValueRange(input=within.input, low=seen.low, high=seen.high, basis="samples")
        found.append(within)
    return found
