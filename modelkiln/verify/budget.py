"""Holds a quantized model to a budget: the arithmetic of `tally`, in the report's types."""

from __future__ import annotations

from modelkiln.contracts.precision import OutputAccuracy
from modelkiln.contracts.spec import Accuracy
from modelkiln.verify import tally
from modelkiln.verify.tally import ERROR, is_near, same_fillers

__all__ = ["DEFAULT", "ERROR", "Tally", "is_near", "same_fillers", "shortfall"]

DEFAULT = Accuracy.model_validate(tally.DEFAULT)


class Tally(tally.Tally):
    def result(self) -> OutputAccuracy:
        return OutputAccuracy(**self.figures())


def shortfall(found: OutputAccuracy, budget: Accuracy) -> str | None:
    """Says how an output misses the budget, if it does."""
    return tally.shortfall(found.model_dump(), budget.model_dump())
