"""Holds a quantized model to an accuracy budget: `tally`'s arithmetic, in the report's types."""

from __future__ import annotations

from collections import Counter

import numpy as np

from modelkiln.contracts.precision import OutputAccuracy
from modelkiln.contracts.report import AppliedTolerance
from modelkiln.contracts.spec import Accuracy
from modelkiln.graph.feeds import Array
from modelkiln.sources.base import ResultPath
from modelkiln.verify import tally
from modelkiln.verify.referee import Latitude

DEFAULT = Accuracy.model_validate(tally.DEFAULT)


_CLOSE_CALL = AppliedTolerance(rtol=0, atol=0, atol_of_max=0.05)
"""Noise in the scores that changes a close call: about 0.15 of their standard deviation."""
_RUNS_FOR_CLOSE_CALLS = 16


class Tally(tally.Tally):
    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._labels: Counter[str] = Counter()

    def add_labels(self, got: Array, wanted: Array, latitude: Latitude, path: ResultPath) -> None:
        """Labels show no margins, so a decision is clear if noise in the scores leaves it."""
        changed, is_clear = got != wanted, np.ones(wanted.shape, bool)
        for spread in latitude.spreads("decision", _CLOSE_CALL) if changed.any() else ():
            if (moved := spread.distances.get(path)) is not None and moved.shape == wanted.shape:
                is_clear = moved == 0
            if spread.runs >= _RUNS_FOR_CLOSE_CALLS or not (changed & is_clear).any():
                break
        self._labels.update(
            clear_decisions=int(is_clear.sum()), clear_changed=int((changed & is_clear).sum())
        )

    def result(self) -> OutputAccuracy:
        return OutputAccuracy(**self.figures() | self._labels)


def shortfall(found: OutputAccuracy, budget: Accuracy) -> str | None:
    """Says how an output misses the budget, if it does."""
    return tally.shortfall(found.model_dump(), budget.model_dump())
