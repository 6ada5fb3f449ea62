"""The inputs whose bounds we guessed, and the modest part of that guess."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from modelkiln.contracts.dimensions import ShapeRange
from modelkiln.contracts.domain import PIXELS, ValueRange
from modelkiln.graph.bounds import Interval, hull
from modelkiln.graph.bounds.weights import of_array
from modelkiln.graph.feeds import Array, Feed
from modelkiln.precision.layers import Reason

_UNIT_NOISE = Interval(-6, 6)
_SMALL_INTEGERS = Interval(-PIXELS, PIXELS)
_PAST_ANY_TABLE = 2**24
_MOST_NAMED = 3


class Guesses:
    def __init__(self, shapes: ShapeRange, samples: Sequence[Feed]) -> None:
        ranges = {item.name: shapes.value_range(item.name) for item in shapes.inputs}
        self._ranges = [within for within in ranges.values() if _is_guessed(within)]
        self.modest = {
            item.name: hull(
                _UNIT_NOISE if "float" in item.element_type else _SMALL_INTEGERS,
                *(_values(sample[item.name]) for sample in samples),
            ).between(ranges[item.name].low, ranges[item.name].high)
            for item in shapes.inputs
            if _is_guessed(ranges[item.name])
        }
        """For each such input: unit noise or small integers, and the values of its samples."""

    def is_modest(self, feed: Feed) -> bool:
        return all(_values(feed[n]).is_within(at.low, at.high) for n, at in self.modest.items())

    def blamed(self, reason: Reason) -> Reason:
        """Adds to a reason that holds only outside the modest values."""
        named = [f"'{r.input}' from {r.low:g} to {r.high:g}" for r in self._ranges[:_MOST_NAMED]]
        why = (
            f"{reason.why} That is only because of a guess: with no bounds in the spec, the job "
            f"allows for {' and '.join(named)}. Give `low` and `high` if your values are smaller."
        )
        return replace(reason, why=why)


def _is_guessed(within: ValueRange) -> bool:
    return within.basis == "default" or (within.basis == "model" and within.high >= _PAST_ANY_TABLE)


def _values(array: Array) -> Interval:
    return of_array(array, array.dtype.kind != "f").finite
