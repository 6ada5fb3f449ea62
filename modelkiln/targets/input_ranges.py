"""The shapes and the values that a builder must allow for in each input."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from modelkiln.contracts.dimensions import ShapeRange, Sizes
from modelkiln.contracts.domain import LARGEST_SIZE, MOST_VALUES_OF_A_SIZE, ValueRange
from modelkiln.contracts.inputs import Input
from modelkiln.contracts.listed_profiles import Profile, fitted
from modelkiln.graph.feeds import Feed


@dataclass(frozen=True)
class Range:
    """One input's least, usual and greatest shapes, and values in case those decide a size."""

    shapes: Sequence[Sequence[int]]
    values: Sequence[Sequence[int]] | None


def ranges_of(
    shapes: ShapeRange, usual: Sizes, samples: Sequence[Feed], within: Profile | None = None
) -> dict[str, Range]:
    """Gives each input's range over all of `shapes`, or `within` one profile."""
    within = within or fitted(shapes, [[]])[0]
    ends = [shapes.shapes_at(sizes) for sizes in (within.least, usual, within.most)]
    return {
        item.name: Range(
            [end[item.name] for end in ends],
            value_range(item, shapes.value_range(item.name), samples)
            if _may_hold_sizes(item)
            else None,
        )
        for item in shapes.inputs
    }


def _may_hold_sizes(item: Input) -> bool:
    is_small = item.smallest == item.largest and math.prod(item.shape) <= MOST_VALUES_OF_A_SIZE
    return is_small and "float" not in item.element_type


def value_range(item: Input, within: ValueRange, samples: Sequence[Feed]) -> list[list[int]]:
    """The least, usual and greatest of each element: over the spec's bounds, and every sample."""
    rows = [[int(value) for value in feed[item.name].flat] for feed in samples]
    is_found = within.basis == "model" and within.high <= LARGEST_SIZE
    bounds = (max(int(within.low), 0), int(within.high)) if is_found else item.integer_bounds
    if item.high is not None or is_found or not rows:
        rows += [[bound] * math.prod(item.shape) for bound in reversed(bounds)]
    columns = list(zip(*rows, strict=True))
    return [[*map(min, columns)], rows[0], [*map(max, columns)]]
