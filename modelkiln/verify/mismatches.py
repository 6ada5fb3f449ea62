"""Says how a converted model disagrees with the model, and whether the test input is to blame."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from modelkiln.contracts.codes import Code
from modelkiln.contracts.dimensions import describe_shapes, shapes_of
from modelkiln.contracts.refusal import Refusal, gist
from modelkiln.contracts.report import Divergence
from modelkiln.graph.feeds import Array, Feed
from modelkiln.verify.compare import largest_error
from modelkiln.verify.referee import Ruling
from modelkiln.verify.references import Reference

_FROZEN_SIZE = (
    "The usual shape passed, so the step goes wrong at other sizes only. Narrow the range, or "
    "convert at a fixed shape by removing min_shape and max_shape."
)
_REWRITE = (
    "Write that step with other operators, or upload the model in another form (scripted, traced "
    "or .pt2), which is exported in another way."
)
_GUESSED = (
    "The check passed on random noise. This test input is a guess at what real data looks like. If "
    "your callers never send such values, say what they do send with `low`, `high` or `values` in "
    "the spec."
)
_UNEQUAL = (
    "In this test input, axes that usually have the same size differ, which the model accepts. If "
    "your callers always send equal sizes, give those axes one name in `axes`."
)
UNDECIDED = (
    " The model's own rounding and ties change that output just as much on most test inputs, so "
    "too few are left to check it."
)
_BETTER_INPUTS = (
    "The cause is the test inputs, and not a step of the model. Say what your callers send with "
    '`low`, `high` or `values`, or send real inputs as `samples` with "values": "samples".'
)


class Disagreement(Refusal):
    """A refusal that has the input on which it shows, and the result that was wanted."""

    def __init__(
        self, refusal: Refusal, feed: Feed, output: str | None = None, *arrays: Array
    ) -> None:
        """`arrays` are that output as the model gives it, and as the runner does."""
        super().__init__(refusal.code, refusal.cause, *refusal.hints, detail=refusal.detail)
        self.is_of_the_input = _BETTER_INPUTS in self.hints
        """Whether the test input is the cause, so that no step is to be blamed."""
        self.feed, self.wanted = feed, arrays[0] if arrays else None
        self.divergence = Divergence(
            shapes=shapes_of(feed),
            output=output,
            max_error=largest_error(*arrays) if len(arrays) == 2 else None,
        )


@dataclass(frozen=True)
class Mismatch:
    """The ways in which one runner can disagree on one input."""

    runner: str
    reference: Reference
    usual: Reference

    def of_run(self, error: Exception) -> Disagreement:
        cause = f"The model runs at {self._at}, but {self.runner} fails there: {gist(error)}"
        refusal = Refusal(Code.RUN_FAILED, cause, *self._hints(), detail=error)
        return Disagreement(refusal, self.reference.feed)

    def of_type(self, name: str, got: object, wanted: Array) -> Disagreement:
        found = getattr(got, "dtype", type(got).__name__)
        cause = f"{self._gives(name)} as {found}, and the model as {wanted.dtype}."
        refusal = Refusal(Code.TYPE_MISMATCH, cause, "Cast it in the model, with .to(dtype).")
        return Disagreement(refusal, self.reference.feed, name, wanted)

    def of_result(
        self, name: str, got: Array, wanted: Array, ruling: Ruling, used: float, more: str
    ) -> Disagreement:
        """`used` is the largest error as a share of the tolerance."""
        hints = [_BETTER_INPUTS] if more == UNDECIDED else self._hints()
        if got.shape != wanted.shape:
            shapes = f"the shape {list(got.shape)}, and the model {list(wanted.shape)}"
            refusal = Refusal(Code.SHAPE_MISMATCH, f"{self._gives(name)} {shapes}.{more}", *hints)
            return Disagreement(refusal, self.reference.feed, name, wanted)
        is_explained = ruling.faults is None or not ruling.faults.size
        places = np.flatnonzero(got != wanted) if is_explained else ruling.faults
        assert places is not None
        first = int(places[0])
        position = [int(index) for index in np.unravel_index(first, wanted.shape)]
        cause = (
            f"{self._gives(name)} other values in {places.size} of {wanted.size} places. At "
            f"{position} it has {got.flat[first]!s}, and the model {wanted.flat[first]!s}."
        )
        if 1 < used < 50 and not more:
            cause += f" The largest error is {used:.2g} times the tolerance."
            hints.insert(
                0, "An error this small may be rounding. If you accept it, set `tolerance`."
            )
            if wanted.dtype == np.float16:
                hints.insert(
                    0, 'For a model in half precision, "precision": "fp16" sets a tolerance.'
                )
        refusal = Refusal(Code.VALUE_MISMATCH, cause + more, *hints)
        return Disagreement(refusal, self.reference.feed, name, wanted, got)

    @property
    def _at(self) -> str:
        return f"{describe_shapes(self.reference.shapes)} ({self.reference.label})"

    def _gives(self, name: str) -> str:
        return f"At {self._at}, {self.runner} gives '{name}'"

    def _hints(self) -> list[str]:
        sizes = [_FROZEN_SIZE] * (self.reference.shapes != self.usual.shapes)
        if self.reference.is_unequal:
            return [_UNEQUAL, _REWRITE]
        if self.reference.is_guess and not self.usual.is_guess:
            return [_GUESSED, _REWRITE]
        return sizes or [_REWRITE]


def past_bound(which: str, reference: Reference) -> Disagreement:
    cause = f"{which} past the bound that `pad_to`, `low` or `high` puts on a size."
    hint = "Raise that bound, or send inputs that stay within it as `samples`."
    return Disagreement(Refusal(Code.DATA_DEPENDENT_SHAPE, cause, hint), reference.feed)
