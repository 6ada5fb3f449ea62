"""Makes inputs that meet the constants which a graph compares with, and take its rare branches."""

from __future__ import annotations

import itertools
import logging
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir

from modelkiln.contracts.domain import ValueRange
from modelkiln.contracts.inputs import INTEGER_LIMITS, Input
from modelkiln.diagnose.refusal import gist
from modelkiln.sources.base import Array, Feed
from modelkiln.verify import comparisons, kinds, patterns, trials
from modelkiln.verify.margins import GOALS, Margins
from modelkiln.verify.references import Recorder
from modelkiln.verify.trials import Trial

log = logging.getLogger(__name__)

AT_CONSTANTS, AT_A_COMPARISON = "aimed at the graph's constants", "aimed at a comparison"
_FEWEST_RUNS_FOR_A_BRANCH = 24
_RUNS_FOR_EACH_AFFORDED = 3
_FEWEST_KEPT, _MOST_KEPT = 4, 32
_HALVINGS = 9
_PAST_A_CONSTANT = 4
"""With no bounds, an input may go this many times as far as a constant that it is compared with."""


def feeds(model: ir.Model, recorder: Recorder, folder: Path) -> Iterator[tuple[str, Feed]]:
    found = comparisons.in_graph(model.graph)
    aim = _Aim(recorder, comparisons.constants_by_input(model.graph, found))
    most = min(max(recorder.affordable, _FEWEST_KEPT), _MOST_KEPT)
    direct = [*itertools.islice(aim.at_constants(), most), *aim.among_others(most - _FEWEST_KEPT)]
    yield from ((AT_CONSTANTS, feed) for feed in direct)
    runs = _RUNS_FOR_EACH_AFFORDED * recorder.affordable
    is_heavy = runs < _FEWEST_RUNS_FOR_A_BRANCH
    if any(each.steers or not is_heavy for each in found):
        try:
            margins = Margins(model, folder, only_steering=is_heavy)
        except Exception as error:  # verifying it says what is wrong with the graph
            log.info("The graph's comparisons cannot be measured: %s", gist(error))
            return
        climb = _Climb(aim, margins, [*(r.feed for r in recorder.references), *direct])
        kept = climb.search(max(runs, _FEWEST_RUNS_FOR_A_BRANCH))
        yield from ((AT_A_COMPARISON, feed) for feed in kept[:most])


class _Aim:
    """Changes inputs, within the domain."""

    def __init__(self, recorder: Recorder, constants: Mapping[str, list[float]]) -> None:
        self.recorder, self.shapes = recorder, recorder.shapes
        self.rng, self._usual = np.random.default_rng(3), recorder.references[0].feed
        self.inputs = [i for i in self.shapes.inputs if i.values not in ("samples", "mask")]
        self._constants = {item.name: constants.get(item.name, []) for item in self.inputs}
        self._usable = {
            item.name: own
            for item in self.inputs
            if not trials.is_mask(self.shapes, item.name)
            if (own := [c for c in self._constants[item.name] if self._holds(item, c)])
        }
        self._aimed = [item for item in self.inputs if item.name in self._usable]

    def among_others(self, count: int) -> Iterator[Feed]:
        """The constants and their neighbours in many places, since one test may guard another."""
        for _ in range(count if self._aimed else 0):
            feed = trials.draw(self.shapes, Trial("", {}), self.rng, self.recorder.samples)
            yield self.fitted({i.name: self._sprinkled(i, feed[i.name]) for i in self._aimed}, feed)

    def at_constants(self) -> Iterator[Feed]:
        """Each constant among other values, and as padding; then each alone, and just beside it."""
        usable, aimed = self._usable, self._aimed
        yield from self.among_others(1)
        for index in range(max(map(len, usable.values()), default=0)):
            for item in (item for item in aimed if index < len(usable[item.name])):
                array, number = self._usual[item.name], usable[item.name][index]
                kept = patterns.unpadded(list(array.shape), index) & (array.size > 1)
                yield self.fitted({item.name: np.where(kept, array, number)}, self._usual)
        for side in (0, 1, -1):
            for item in aimed:
                for number in usable[item.name]:
                    value = number + side * self._step(item, number)
                    array = np.full(self._usual[item.name].shape, value)
                    yield self.fitted({item.name: array}, self._usual)

    def _sprinkled(self, item: Input, array: Array) -> Array:
        numbers = self._usable[item.name]
        near = [n + side * self._step(item, n) for n in numbers for side in (0, 1, -1)]
        chosen = np.resize(self.rng.permutation(near), array.size).reshape(array.shape)
        return np.where(self.rng.random(array.shape) < 0.6, chosen, array)

    @staticmethod
    def _step(item: Input, number: float) -> float:
        return 0.01 * abs(number) or 1e-3 if "float" in item.element_type else 1

    def _holds(self, item: Input, number: float) -> bool:
        within = self._reach(item, self._usual)
        return within.low <= number <= within.high

    def _reach(self, item: Input, feed: Feed) -> ValueRange:
        sizes = self.shapes.sizes_in({name: feed[name].shape for name in feed})
        within = kinds.range_at(item, self.shapes, sizes)
        if within.basis != "default" or "float" not in item.element_type:
            return within
        most = _PAST_A_CONSTANT * max(map(abs, self._constants[item.name]), default=0)
        most = min(most, float(np.finfo(item.element_type).max))
        return within.model_copy(
            update={"low": min(within.low, -most), "high": max(within.high, most)}
        )

    def fitted(self, changed: Mapping[str, Array], feed: Feed) -> Feed:
        new = dict(feed)
        for item in (item for item in self.inputs if item.name in changed):
            within, array = self._reach(item, feed), changed[item.name]
            if item.element_type in INTEGER_LIMITS:
                array = np.round(array.astype(np.float64))
            array = np.array(np.clip(array, within.low, within.high), item.element_type, order="C")
            new[item.name] = kinds.formed(item, array, within, patterns.NOISE, 0)
        return new

    def mutated(self, feed: Feed) -> Feed:
        rng, free = self.rng, self.shapes.free
        sizes = self.shapes.sizes_in({name: feed[name].shape for name in feed})
        if not self.inputs or rng.random() < 0.15:
            for axis in (axis for axis in free if rng.random() < 0.5):
                sizes[axis] = int(rng.integers(axis.least, axis.most + 1))
            return trials.draw(self.shapes, Trial("", sizes, None), rng, self.recorder.samples)
        item = self.inputs[rng.integers(len(self.inputs))]
        x = feed[item.name].astype(np.float64)
        size = float(np.abs(x).mean()) if x.size else 0
        size = (size or 1) * 10 ** rng.uniform(-1.5, 0.7)
        numbers = self._constants[item.name] or [0.0]
        number = numbers[rng.integers(len(numbers))]
        twins = [
            feed[i.name] for i in self.inputs if i is not item and feed[i.name].shape == x.shape
        ]
        moves = (
            lambda: x * rng.choice([-1, 0.01, 0.1, 0.5, 2, 10]),
            lambda: x + size * rng.choice([-1, 1]),
            lambda: x + size * rng.standard_normal(x.shape),
            lambda: x + size * rng.standard_normal(x.shape) * (rng.random(x.shape) < 0.2),
            lambda: x + size * rng.standard_normal(x.shape[-1:]),
            lambda: np.where(rng.random(x.shape) < rng.random(), number, x),
            lambda: (
                number + (abs(number) or 1) * 10 ** rng.uniform(-3, 0.3) * rng.normal(size=x.shape)
            ),
            lambda: np.round(x + size * rng.standard_normal(x.shape)),
            lambda: np.round(x) + rng.integers(-2, 3, x.shape) * (rng.random(x.shape) < 0.3),
            lambda: np.abs(x) * rng.choice([-1, 1]) + number,
            lambda: twins[rng.integers(len(twins))] if twins else x * rng.uniform(0.8, 1.25),
        )
        return self.fitted({item.name: np.asarray(moves[rng.integers(len(moves))]())}, feed)

    def between(self, a: Feed, b: Feed, share: float) -> Feed:
        """A share past 1 goes on beyond `b`."""
        starts = {item.name: a[item.name].astype(np.float64) for item in self.inputs}
        return self.fitted({n: np.asarray(x + share * (b[n] - x)) for n, x in starts.items()}, b)


class _Climb:
    """Keeps the best input for each goal that no test has met, and varies it."""

    def __init__(self, aim: _Aim, margins: Margins, tested: Sequence[Feed]) -> None:
        self._aim, self._margins = aim, margins
        self._best = np.full((len(margins.steers), len(GOALS)), -np.inf)
        self._holders: dict[tuple[int, int], Feed] = {}
        self._kept: list[tuple[bool, Feed]] = []
        self._usual = tested[0]
        self._sides: dict[tuple[int, bool], Feed] = {}
        """At the usual shapes: an input on which a comparison holds everywhere, and nowhere."""
        for feed in tested:
            self._measure(feed, is_new=False)

    def search(self, runs: int) -> list[Feed]:
        """The inputs that were the first to meet a goal, with those for a branch first."""
        rng, margins = self._aim.rng, self._margins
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
            self._measure(child := self._aim.mutated(parent))
            if -np.inf < before < self._best[goal] < 0 and _alike(parent, child):
                share = before / (before - self._best[goal])  # where a straight line would cross
                self._measure(self._aim.between(parent, child, share * (1 + 0.2 * (goal[1] < 4))))
            weights[goal] *= 0.97
        self._close_in(runs)
        return [feed for _, feed in sorted(self._kept, key=lambda pair: not pair[0])]

    def _close_in(self, runs: int) -> None:
        """Finds an input just on each side of a branch's threshold, in case that has moved."""
        rows = np.flatnonzero(self._margins.steers & ~self._margins.is_branch).tolist()
        pairs = [(row, [self._sides.get((row, side)) for side in (True, False)]) for row in rows]
        both = [(row, a, b) for row, (a, b) in pairs if a is not None and b is not None]
        for row, holds, fails in both[: runs // (4 * _HALVINGS)]:
            for _ in range(_HALVINGS):
                scores = self._measure(middle := self._aim.between(holds, fails, 0.5))
                if scores is None:
                    break
                holds, fails = (middle, fails) if scores[row, 0] > 0 else (holds, middle)
            self._kept += [(True, holds), (True, fails)]

    def _measure(self, feed: Feed, *, is_new: bool = True) -> Array | None:
        leash = self._aim.recorder.leash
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
        for row, column in (
            np.argwhere(scores[:, 2:4] > 0).tolist() if _alike(feed, self._usual) else ()
        ):
            self._sides.setdefault((row, not column), feed)
        return scores


def _alike(a: Feed, b: Feed) -> bool:
    return all(a[name].shape == b[name].shape for name in a)
