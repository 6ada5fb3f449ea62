"""Chooses an int8 graph's kept layers on some samples, and judges it on others."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from modelkiln.contracts.codes import Code
from modelkiln.contracts.domain import ValueRange
from modelkiln.contracts.precision import AccuracyResult
from modelkiln.contracts.recipe import KeptLayer
from modelkiln.contracts.refusal import Refusal
from modelkiln.contracts.report import Check
from modelkiln.contracts.spec import Accuracy
from modelkiln.graph.bounds import hull
from modelkiln.graph.bounds.weights import of_array
from modelkiln.graph.feeds import Feed
from modelkiln.precision.layers import Reason
from modelkiln.precision.lowering import Lowerer
from modelkiln.verify import tally
from modelkiln.verify.checker import Checker
from modelkiln.verify.references import Reference

_MOST_CANDIDATES = 5
_TIGHTENING = 0.7


def held_out(checker: Checker) -> list[Reference]:
    return [reference for reference in checker.references if reference.held_out]


def check_outputs(checker: Checker) -> None:
    """Any graph would meet the budget on an output that has no values to judge."""
    for index, name in enumerate(checker.outputs):
        if _has_values(checker.references, index) and not _has_values(held_out(checker), index):
            raise Refusal(
                Code.SAMPLES_NEEDED,
                f"The output '{name}' is empty or not finite on every held-out sample, so what "
                "int8 does to its values cannot be judged.",
                "Send more samples on which it has values. About every fourth is held out.",
                'Or set "precision": "fp16".',
            )


def _has_values(references: Sequence[Reference], output: int) -> bool:
    return any(np.isfinite([*each.results.values()][output]).any() for each in references)


def choose(lowerer: Lowerer, checker: Checker, before: Sequence[KeptLayer]) -> None:
    """Searches on calibration samples, under a tighter budget each time the held-out ones miss.

    Those never rank or pick a layer. They only accept or reject a few whole graphs.
    """
    others = [reference for reference in checker.references if not reference.held_out]
    choosing = replace(checker, references=[replace(r, held_out=r.is_sample) for r in others])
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
        "The held-out samples missed the budget with each choice of layers that the others met. "
        "Send more samples, so that those that calibrate span the values of the rest."
    )
    lowerer.keep(steps, Reason("accuracy", why))


def _tighter(met: AccuracyResult) -> Accuracy:
    """A budget that the graph with these figures misses, if it has any error at all."""
    budget, floats = met.budget, [found for found in met.outputs if found.error is not None]
    error = max((tally.largest_error(found.model_dump()) for found in floats), default=0)
    top1 = budget.top1 or (None if floats else tally.EQUAL_INTEGERS)
    return Accuracy(
        error=_TIGHTENING * error or budget.error,
        cosine=budget.cosine,
        top1=top1 and (1 + top1) / 2,
    )


def domain_of(samples: Sequence[Feed], domain: Sequence[ValueRange]) -> list[ValueRange]:
    """Narrows each input's range to its samples', outside which int8 clips and is not judged."""
    found = []
    for within in domain:
        arrays = (sample[within.input] for sample in samples)
        seen = hull(*(of_array(array, array.dtype.kind != "f") for array in arrays))
        if seen.has_finite and (seen.low > within.low or seen.high < within.high):
            within = ValueRange(input=within.input, low=seen.low, high=seen.high, basis="samples")
        found.append(within)
    return found
