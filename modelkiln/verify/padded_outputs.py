"""Cuts padded outputs to their counts, as the program that calls the converted model must."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from modelkiln.contracts.report import Count
from modelkiln.graph.feeds import Array


class PastBound(Exception):
    """The graph flags a size that is past its capacity, so its results are void."""


@dataclass(frozen=True)
class Padding:
    counts: Mapping[str, Count] = field(default_factory=dict)
    """By the name of the padded output."""
    overflow: str | None = None

    def trimmed(self, results: Mapping[str, Array]) -> dict[str, Array]:
        """Raises ValueError on a count that disagrees with its output or with the overflow flag."""
        is_past = self.overflow is not None and bool(results[self.overflow].item())
        found = dict(results)
        for name, count in self.counts.items():
            valid, length = int(results[count.output].item()), results[name].shape[count.axis]
            if valid < 0 or (valid > length) != is_past:
                raise ValueError(
                    f"'{count.output}' is {valid} for the {length} rows of '{name}', and "
                    f"{'an' if is_past else 'no'} overflow is flagged."
                )
            found[name] = np.take(results[name], range(min(valid, length)), count.axis)
        if is_past:
            raise PastBound
        return found
