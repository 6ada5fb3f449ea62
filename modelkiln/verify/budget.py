"""Holds a quantized model to a budget, over a set of samples. It needs only numpy."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from modelkiln.contracts.precision import OutputAccuracy
from modelkiln.contracts.spec import Accuracy
from modelkiln.sources.base import Array
from modelkiln.verify.compare import largest_magnitude

ERROR, COSINE, EQUAL_INTEGERS = 0.15, 0.99, 0.95
DEFAULT = Accuracy(error=ERROR, cosine=COSINE)
_FILLER_RTOL = 1e-2
_NO_SPREAD = 1e-12


@dataclass
class Tally:
    """Sums over the samples of one output."""

    name: str
    is_float: bool = True
    wanted: float = 0
    got: float = 0
    both: float = 0
    apart: float = 0
    total: float = 0
    values: int = 0
    choices: int = 0
    same_choices: int = 0

    def add(self, got: Array, wanted: Array) -> None:
        """They have one shape and type, and `same_fillers` holds."""
        self.is_float = wanted.dtype.kind == "f"
        if self.is_float:
            plain = ~_fillers(wanted)
            a, b = got[plain].astype(np.float64), wanted[plain].astype(np.float64)
            self.wanted, self.got = self.wanted + float(b @ b), self.got + float(a @ a)
            self.both, self.apart = self.both + float(a @ b), self.apart + float((a - b) @ (a - b))
            self.total, self.values = self.total + float(b.sum()), self.values + b.size
            axis = 1 if wanted.ndim > 3 else -1  # classes are an image's channels, and else last
            if not wanted.ndim or not wanted.size or wanted.shape[axis] < 2:
                return
            got, wanted = got.argmax(axis), wanted.argmax(axis)
        self.choices += wanted.size
        self.same_choices += int(np.sum(got == wanted))

    def result(self) -> OutputAccuracy:
        top1 = self.same_choices / self.choices if self.choices else None
        if not self.is_float:
            return OutputAccuracy(name=self.name, top1=top1)
        if not self.values:
            return OutputAccuracy(name=self.name)
        if not (self.wanted and self.got):  # all zeros on one side, or on both
            differs = bool(self.apart)
            return OutputAccuracy(name=self.name, error=differs, cosine=not differs, top1=top1)
        # Against the spread about the mean: logits that all lie near -9 would hide any error.
        spread = self.wanted - self.total**2 / self.values
        spread = spread if spread > _NO_SPREAD * self.wanted else self.wanted
        return OutputAccuracy(
            name=self.name,
            error=math.sqrt(self.apart / spread),
            cosine=self.both / math.sqrt(self.wanted) / math.sqrt(self.got),
            top1=top1,
        )


def same_fillers(got: Array, wanted: Array) -> bool:
    """NaN, infinities and a mask's -1e9 would swamp the sums, so they must simply agree."""
    if wanted.dtype.kind != "f":
        return True
    fillers = _fillers(wanted)
    alike = np.allclose(got[fillers], wanted[fillers], _FILLER_RTOL, 0, equal_nan=True)
    return alike and bool(np.isfinite(got[~fillers]).all())


def is_near(got: Array, wanted: Array) -> bool:
    (tally := Tally("")).add(got, wanted)
    return shortfall(tally.result(), DEFAULT) is None


def _fillers(wanted: Array) -> Array:
    return np.asarray(~(np.abs(wanted) <= largest_magnitude(wanted)))


def shortfall(found: OutputAccuracy, budget: Accuracy) -> str | None:
    """How an output misses the budget, if it does."""
    most_error, least_cosine, least_top1 = budget.error, budget.cosine, budget.top1
    if found.error is None:
        least_top1 = least_top1 or EQUAL_INTEGERS
    elif (most_error, least_cosine) == (None, None):
        most_error, least_cosine = ERROR, COSINE  # it may have no classes, and so go unchecked
    if most_error and found.error is not None and found.error > most_error:
        return f"a relative error of {found.error:.3g}, where the budget is {most_error}"
    if least_cosine and found.cosine is not None and found.cosine < least_cosine:
        return f"a cosine similarity of {found.cosine:.6g}, where the budget is {least_cosine}"
    if least_top1 and found.top1 is not None and found.top1 < least_top1:
        return f"a top-1 agreement of {found.top1:.3g}, where the budget is {least_top1}"
    return None
