"""Makes inputs that meet the constants which a graph compares with, and take its rare branches.

Each constant is carried back to an input, which is then given that constant among other values, as
padding, and alone. An input that the graph standardizes is also drawn with that mean and spread.

For each comparison, clip, divisor and branch that the inputs so far have left on one side, a hill
climb varies the nearest input until it crosses. It also finds an input just on each side of a
branch's threshold. A heavy model gets the climb for its branches alone.
"""

from __future__ import annotations

import itertools
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir

from modelkiln.contracts.dimensions import shapes_of
from modelkiln.contracts.refusal import gist
from modelkiln.graph.feeds import Array, Feed
from modelkiln.verify import comparisons, preprocessing
from modelkiln.verify.margins import GOALS, Margins
from modelkiln.verify.references import Recorder
from modelkiln.verify.variations import Varier

log = logging.getLogger(__name__)

AT_CONSTANTS, AT_A_COMPARISON = "aimed at the graph's constants", "aimed at a comparison"
AT_A_THRESHOLD = "at a branch's threshold"
"""Such an input is a near tie in any lower precision, so only float32 is held to it."""
_FEWEST_RUNS_FOR_A_BRANCH = 24
_RUNS_FOR_EACH_AFFORDED = 3
_FEWEST_KEPT, _MOST_KEPT = 4, 32
_HALVINGS, _TRIES_TO_STAY_EQUAL = 9, 20


def feeds(model: ir.Model, recorder: Recorder, folder: Path) -> Iterator[tuple[str, Feed]]:
    found = comparisons.in_graph(model.graph)
    varier = Varier(recorder, comparisons.constants_by_input(model.graph, found))
    most = min(max(recorder.affordable, _FEWEST_KEPT), _MOST_KEPT)
    direct = [
        *itertools.islice(varier.at_constants(), most),
        *varier.among_others(most - _FEWEST_KEPT),
    ]
    direct += varier.centred(preprocessing.centres(model.graph))
    yield from ((AT_CONSTANTS, feed) for feed in direct)
    runs = _RUNS_FOR_EACH_AFFORDED * recorder.affordable
    is_heavy = runs < _FEWEST_RUNS_FOR_A_BRANCH
    if any(each.steers or not is_heavy for each in found):
        try:
            margins = Margins(model, folder, only_steering=is_heavy)
        except Exception as error:  # verifying it says what is wrong with the graph
            log.info("The graph's comparisons cannot be measured: %s", gist(error))
            return
        climb = _Climb(varier, margins, [*(r.feed for r in recorder.references), *direct])
        kept = climb.search(max(runs, _FEWEST_RUNS_FOR_A_BRANCH))
        yield from ((AT_A_COMPARISON, feed) for feed in kept[:most])
        yield from ((AT_A_THRESHOLD, feed) for feed in climb.at_thresholds[:most])


class _Climb:
    """Keeps the best input for each goal that no test has met, and varies it."""

    def __init__(self, varier: Varier, margins: Margins, tested: Sequence[Feed]) -> None:
        self._varier, self._margins = varier, margins
        self._best = np.full((len(margins.steers), len(GOALS)), -np.inf)
        self._holders: dict[tuple[int, int], Feed] = {}
        self._kept: list[tuple[bool, Feed]] = []
        self.at_thresholds: list[Feed] = []
        self._usual = tested[0]
        self._sides: dict[tuple[int, bool], Feed] = {}
        """At the usual shapes: an input on which a comparison holds everywhere, and nowhere."""
        for feed in tested:
            self._measure(feed, is_new=False)

    def search(self, runs: int) -> list[Feed]:
        """The inputs that were the first to meet a goal, with those for a branch first."""
        rng, margins = self._varier.rng, self._margins
        # A branch is worth the most, and equality of two floats is seldom within reach.
        weights = np.where(margins.steers, 8.0, 1)[:, None] * [1, 1, 0.3, 0.3, 0.1]
        weights[margins.is_branch, 2:] = 0
        for _ in range(runs):
            if not (chances := np.where(self._best > 0, 0, weights)).any():
                break
            goal = divmod(
                int(rng.choice(chances.size, p=chances.ravel() / chances.sum())), len(GOALS)
            )
            before, others = self._best[goal], list(self._holders.values()) or [self._usual]
            is_flat = goal not in self._holders or margins.is_branch[goal[0]]
            parent = others[rng.integers(len(others))] if is_flat else self._holders[goal]
            self._measure(child := self._varier.mutated(parent))
            if -np.inf < before < self._best[goal] < 0 and shapes_of(parent) == shapes_of(child):
                share = before / (before - self._best[goal])  # where a straight line would cross
                self._measure(
                    self._varier.between(parent, child, share * (1 + 0.2 * (goal[1] < 4)))
                )
            weights[goal] *= 0.97
        self._close_in(runs)
        self._stay_equal(runs)
        return [feed for _, feed in sorted(self._kept, key=lambda pair: not pair[0])]

    def _close_in(self, runs: int) -> None:
        """Finds an input just on each side of a branch's threshold, in case that has moved."""
        rows = np.flatnonzero(self._margins.steers & ~self._margins.is_branch).tolist()
        pairs = [(row, [self._sides.get((row, side)) for side in (True, False)]) for row in rows]
        both = [(row, a, b) for row, (a, b) in pairs if a is not None and b is not None]
        for row, holds, fails in both[: runs // (4 * _HALVINGS)]:
            for _ in range(_HALVINGS):
                scores = self._measure(middle := self._varier.between(holds, fails, 0.5))
                if scores is None:
                    break
                holds, fails = (middle, fails) if scores[row, 0] > 0 else (holds, middle)
            self.at_thresholds += [holds, fails]

    def _stay_equal(self, runs: int) -> None:
        """Finds more inputs on a branch's very threshold, since other tests may hide its effect."""
        is_met = self._margins.steers & (self._best[:, -1] > 0)
        for row in np.flatnonzero(is_met).tolist()[: runs // (4 * _TRIES_TO_STAY_EQUAL)]:
            feed, found = self._holders[row, len(GOALS) - 1], 0
            for _ in range(_TRIES_TO_STAY_EQUAL):
                scores = self._measure(child := self._varier.half_redrawn(feed))
                if scores is not None and scores[row, -1] > 0 and found < 2 * _FEWEST_KEPT:
                    self.at_thresholds.append(feed := child)
                    found += 1

    def _measure(self, feed: Feed, *, is_new: bool = True) -> Array | None:
        leash = self._varier.recorder.leash
        try:
            if is_new and leash.is_needed:
                leash.run_limited(feed)
            scores = self._margins.of(feed)
        except Exception:
            if is_new and len(self._kept) < _FEWEST_KEPT and not leash.is_needed:
                self._kept.append((False, feed))  # if the model takes it, the graph is at fault
            return None
        met = (scores > 0) & (self._best <= 0)
        if is_new and met.any():
            self._kept.append((bool(met[self._margins.steers].any()), feed))
        for row, column in np.argwhere(scores > self._best).tolist():
            self._holders[row, column] = feed
        self._best = np.maximum(self._best, scores)
        if shapes_of(feed) == shapes_of(self._usual):
            for row, column in np.argwhere(scores[:, 2:4] > 0).tolist():
                self._sides.setdefault((row, not column), feed)
        return scores
