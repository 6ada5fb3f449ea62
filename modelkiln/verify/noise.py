"""The ways in which a model may be run differently and still be the same model."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol

from modelkiln.graph.feeds import Feed
from modelkiln.sources.base import Results

LAST_BITS = 8 * 2.0**-24
"""The relative noise that stands for the rounding of one float32 operator."""


@dataclass(frozen=True)
class Noise:
    """With the defaults, the model differs only in putting the first of equal values first."""

    seed: int = 0
    in_float64: bool = False
    """Each operator is computed in float64, and its result rounded."""
    rounding: bool = False
    """Each operator that rounds gets noise in the last bits of its operands and its result."""
    shuffled: bool = False
    """What torch leaves open falls by chance: the order of equal values, a cast that overflows."""
    decisions: tuple[float, float] = (0, 0)
    """Noise in the rounded values that a decision reads: by each value, and by the largest."""


@dataclass(frozen=True)
class Outcome:
    results: Results
    has_open_choices: bool
    """Whether `shuffled` could change anything."""
    has_decisions: bool
    is_singular: bool = False
    """Whether it inverted or factored a matrix that is singular to float32."""


class Model(Protocol):
    def run(self, feed: Feed, noise: Noise) -> Outcome:
        """Raises whatever the model does: another decision can give sizes that no longer fit."""
        ...
