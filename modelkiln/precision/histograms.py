"""The magnitudes that a tensor had on the samples, and the ways to choose where it is clipped.

| Method          | A tensor's scale spans                                                    |
| --------------- | ------------------------------------------------------------------------- |
| `maximum`       | its largest value                                                         |
| `percentile`    | `_PERCENTILE` of its values other than zero                               |
| `entropy`       | the range that loses the least information, by Kullback-Leibler           |
| `least-squares` | the range with the least squared error                                    |

One method serves the whole graph, and `quantized_choice.calibrate` chooses it.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from modelkiln.contracts.precision import Calibration
from modelkiln.graph.feeds import Array
from modelkiln.precision.formats import Format

# A bin is the upper half of a float32, so no range need be known in advance.
_SHIFT, _BINS = 16, 0x7F80
_EDGES = (np.arange(_BINS, dtype=np.uint32) << _SHIFT).view(np.float32).astype(np.float64)
_PERCENTILE = 0.9999
_SHARES_OF_THE_PEAK = np.geomspace(1, 1 / 32, 41)
_LEVELS, _BINS_OF_A_LEVEL = 128, 8


@dataclass
class Histogram:
    peak: float = 0
    counts: Array = field(default_factory=lambda: np.zeros(_BINS - 1))
    """Of the values other than zero, which every scale keeps. They may be a part of all values."""

    def add(self, peak: float, values: Array) -> None:
        self.peak = max(self.peak, peak)
        bins = np.abs(values[values != 0]).view(np.uint32) >> _SHIFT
        self.counts += np.bincount(bins, minlength=_BINS)[: _BINS - 1]

    def threshold(self, method: Calibration, form: Format) -> float:
        if method == "maximum" or not self.counts.any():
            return self.peak
        if method == "percentile":
            below = np.cumsum(self.counts) / self.counts.sum()
            return min(float(_EDGES[np.searchsorted(below, _PERCENTILE) + 1]), self.peak)
        loss: Callable[[float], float] = (
            self._lost_information
            if method == "entropy"
            else lambda t: self._squared_error(t, form)
        )
        return float(min(self.peak * _SHARES_OF_THE_PEAK, key=loss))

    def _squared_error(self, threshold: float, form: Format) -> float:
        used, scale = np.flatnonzero(self.counts), threshold / form.largest
        values = (_EDGES[used] + _EDGES[used + 1]) / 2
        kept = form.stored((values / scale).astype(np.float32)).astype(np.float64) * scale
        return float(self.counts[used] @ (kept - values) ** 2)

    def _lost_information(self, threshold: float) -> float:
        """The Kullback-Leibler divergence between the clipped values and their levels."""
        edges = np.linspace(0, threshold, _LEVELS * _BINS_OF_A_LEVEL + 1)
        inside = np.diff(np.interp(edges, _EDGES, np.append(0, np.cumsum(self.counts))))
        if inside.sum() < 0.9 * self.counts.sum():  # a few spikes would look perfect when merged
            return np.inf
        wanted = inside.copy()
        wanted[-1] += self.counts.sum() - inside.sum()
        is_used = (wanted > 0).reshape(_LEVELS, -1)
        each = inside.reshape(_LEVELS, -1).sum(1) / np.maximum(is_used.sum(1), 1)
        got = np.maximum((each[:, None] * is_used).ravel(), 1e-4)[wanted > 0]
        wanted = wanted[wanted > 0] / wanted.sum()
        return float(wanted @ np.log(wanted / (got / got.sum())))
