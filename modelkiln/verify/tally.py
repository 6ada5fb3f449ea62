"""Measures an int8 output against the model's, over a set of samples, and holds it to a budget.

The device bundle ships this file beside check.py, so it keeps to Python 3.6 and to numpy.
"""

import math
from typing import Any

import numpy as np

ERROR, COSINE, EQUAL_INTEGERS = 0.15, 0.99, 0.95
DEFAULT = {"error": ERROR, "cosine": COSINE, "top1": None}
_FILLER_RTOL = 1e-2
_SMALLEST_MASK = 9000
_NO_SPREAD = 1e-12


class Tally:
    """Sums over the samples of one output."""

    def __init__(self, name: str) -> None:
        self.name, self._is_float = name, True
        self._sums = np.zeros(6)
        self._choices = self._same_choices = 0

    def add(self, got: Any, wanted: Any) -> None:
        """Adds one sample. The arrays have one shape and type, and `same_fillers` holds."""
        self._is_float = wanted.dtype.kind == "f"
        if self._is_float:
            plain = ~_fillers(wanted)
            a, b = got[plain].astype(np.float64), wanted[plain].astype(np.float64)
            self._sums += [b @ b, a @ a, a @ b, (a - b) @ (a - b), b.sum(), b.size]
            axis = 1 if wanted.ndim > 3 else -1  # classes are an image's channels, and else last
            if not wanted.ndim or not wanted.size or wanted.shape[axis] < 2:
                return
            got, wanted = got.argmax(axis), wanted.argmax(axis)
        self._choices += wanted.size
        self._same_choices += int(np.sum(got == wanted))

    def figures(self) -> "dict[str, Any]":
        """Gives the fields of a report's OutputAccuracy."""
        wanted, got, both, apart, total, values = self._sums.tolist()
        top1 = self._same_choices / self._choices if self._choices else None
        found = {"name": self.name, "error": None, "cosine": None, "top1": top1}
        if not (self._is_float and values):
            return found
        if not (wanted and got):  # all zeros on one side, or on both
            return dict(found, error=float(apart > 0), cosine=float(apart == 0))
        # Against the spread about the mean: logits that all lie near -9 would hide any error.
        spread = wanted - total**2 / values
        spread = spread if spread > _NO_SPREAD * wanted else wanted
        cosine = both / math.sqrt(wanted) / math.sqrt(got)
        return dict(found, error=math.sqrt(apart / spread), cosine=cosine)


def shortfall(found: "dict[str, Any]", budget: "dict[str, Any]") -> "str | None":
    """Says how an output's figures miss the budget, if they do."""
    error, cosine, top1 = found["error"], found["cosine"], found["top1"]
    most_error, least_cosine, least_top1 = budget["error"], budget["cosine"], budget["top1"]
    if error is None:
        least_top1 = least_top1 or EQUAL_INTEGERS
    elif (most_error, least_cosine) == (None, None):
        most_error, least_cosine = ERROR, COSINE  # it may have no classes, and so go unchecked
    if most_error and error is not None and error > most_error:
        return f"a relative error of {error:.3g}, where the budget is {most_error}"
    if least_cosine and cosine is not None and cosine < least_cosine:
        return f"a cosine similarity of {cosine:.6g}, where the budget is {least_cosine}"
    if least_top1 and top1 is not None and top1 < least_top1:
        return f"a top-1 agreement of {top1:.3g}, where the budget is {least_top1}"
    return None


def is_near(got: Any, wanted: Any) -> bool:
    """Whether one sample alone keeps to the default budget."""
    tally = Tally("")
    tally.add(got, wanted)
    return shortfall(tally.figures(), DEFAULT) is None


def same_fillers(got: Any, wanted: Any) -> bool:
    """Whether NaN, infinities and a mask's -1e9 agree. They would swamp the sums."""
    if wanted.dtype.kind != "f":
        return True
    fillers = _fillers(wanted)
    alike = np.allclose(got[fillers], wanted[fillers], _FILLER_RTOL, 0, equal_nan=True)
    return alike and bool(np.isfinite(got[~fillers]).all())


def _fillers(wanted: Any) -> Any:
    finite = np.isfinite(wanted)
    sizes = np.where(finite, np.abs(wanted), 0)
    largest = float(sizes.max()) if sizes.size else 0.0
    if largest >= _SMALLEST_MASK:
        masks = (sizes > 0.99 * largest) & ((wanted < 0) | (largest >= 1000 * _SMALLEST_MASK))
        if 0 < np.where(masks, 0, sizes).max() < largest / 50:
            return np.asarray(masks | ~finite)
    return np.asarray(~finite)
