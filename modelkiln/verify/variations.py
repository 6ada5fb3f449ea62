"""Varies a test input within the domain, at random or towards the constants of a graph."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import numpy as np

from modelkiln.contracts.dimensions import shapes_of
from modelkiln.contracts.domain import ValueRange
from modelkiln.contracts.inputs import INTEGER_LIMITS, Input
from modelkiln.graph.feeds import Array, Feed
from modelkiln.verify import kinds, patterns, trials
from modelkiln.verify.references import Recorder
from modelkiln.verify.trials import Trial

_PAST_A_CONSTANT = 4
"""With no bounds, an input may go this many times as far as a constant that it is compared with."""


class Varier:
    def __init__(self, recorder: Recorder, constants: Mapping[str, list[float]]) -> None:
        self.recorder, self.shapes = recorder, recorder.shapes
        self.rng, self._usual = np.random.default_rng(3), dict(recorder.references[0].feed)
        self.inputs = [i for i in self.shapes.inputs if i.values not in ("samples", "mask")]
        self._constants = {item.name: constants.get(item.name, []) for item in self.inputs}
        self._usable = {
            item.name: own
            for item in self.inputs
            if not trials.is_mask(self.shapes, item.name)
            if (own := [c for c in self._constants[item.name] if self._holds(item, c)])
        }
        self._aimed = [item for item in self.inputs if item.name in self._usable]

    def centred(self, centres: Mapping[str, tuple[Array, Array]]) -> Iterator[Feed]:
        """Inputs that the graph's own preprocessing turns into unit noise, and into less."""
        for size in (1, 0.1):
            feed = dict(self._usual)
            for item in (item for item in self.inputs if item.name in centres and not item.values):
                (mean, spread), shape = centres[item.name], feed[item.name].shape
                array = mean + spread * size * self.rng.standard_normal(shape)
                within = self.shapes.value_range(item.name)
                if within.basis != "default":  # which is only a guess, where this is not
                    array = np.clip(array, within.low, within.high)
                if array.shape == shape and "float" in item.element_type:
                    feed[item.name] = np.asarray(array, item.array_type)
            if any(feed[name] is not self._usual[name] for name in feed):
                yield feed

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
        sizes = self.shapes.sizes_in(shapes_of(feed))
        within = kinds.range_at(item, self.shapes, sizes)
        if within.basis != "default" or "float" not in item.element_type:
            return within
        most = _PAST_A_CONSTANT * max(map(abs, self._constants[item.name]), default=0)
        most = min(most, float(np.finfo(item.array_type).max))
        return within.model_copy(
            update={"low": min(within.low, -most), "high": max(within.high, most)}
        )

    def fitted(self, changed: Mapping[str, Array], feed: Feed) -> Feed:
        new = dict(feed)
        for item in (item for item in self.inputs if item.name in changed):
            within, array = self._reach(item, feed), changed[item.name]
            if item.element_type in INTEGER_LIMITS:
                array = np.round(array.astype(np.float64))
            array = np.array(patterns.clipped(array, within), item.array_type, order="C")
            new[item.name] = kinds.formed(item, array, within, patterns.NOISE, 0)
        return new

    def mutated(self, feed: Feed) -> Feed:
        rng, dynamic = self.rng, self.shapes.dynamic
        sizes = self.shapes.sizes_in(shapes_of(feed))
        if not self.inputs or rng.random() < 0.15:
            for axis in (axis for axis in dynamic if rng.random() < 0.5):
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

    def half_redrawn(self, feed: Feed) -> Feed:
        sizes = self.shapes.sizes_in(shapes_of(feed))
        new = trials.draw(self.shapes, Trial("", sizes), self.rng, self.recorder.samples)
        stay = {item.name: self.rng.random(new[item.name].shape) < 0.5 for item in self.inputs}
        return self.fitted({n: np.where(kept, feed[n], new[n]) for n, kept in stay.items()}, feed)

    def between(self, a: Feed, b: Feed, share: float) -> Feed:
        """A share past 1 goes on beyond `b`."""
        starts = {item.name: a[item.name].astype(np.float64) for item in self.inputs}
        return self.fitted({n: np.asarray(x + share * (b[n] - x)) for n, x in starts.items()}, b)
