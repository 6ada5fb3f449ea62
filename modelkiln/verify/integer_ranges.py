"""Finds which values the model accepts in an integer input that the spec gives no bounds.

That is the unbroken range on which the model gives no error and no new NaN, as with a vocabulary's
ids. It is found outwards from values that the model is known to take, up to 2**40 in int64 and
2**30 in int32. Each column of a table may have a range of its own. If the greatest accepted value
follows the size of a dynamic axis, the input holds indices or lengths for that axis.
"""

from __future__ import annotations

import bisect
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from modelkiln.contracts.dimensions import ShapeRange, shapes_of
from modelkiln.contracts.domain import LARGEST_SIZE, PIXELS, ValueRange
from modelkiln.contracts.inputs import INTEGER_LIMITS, Input
from modelkiln.contracts.refusal import Refusal
from modelkiln.graph import graphs
from modelkiln.graph.feeds import Array, Feed
from modelkiln.sources.base import Results, Source
from modelkiln.sources.onnx_file import OnnxSource
from modelkiln.verify.repeatable import identical
from modelkiln.verify.work import Leash

LARGEST = 2**40
"""Past 32 bits, and past a time in milliseconds."""
_MOST_ITERATIONS = 63
"""The bound of an integer that decides a size, if it may also count a loop's iterations."""
_RUNGS = (3, 15, 63, 255, 2**12, 2**16, 2**20, 2**24, 2**30, LARGEST)
_MOST_COLUMNS, _COLUMNS_SCREENED = 256, 16
_MASK = re.compile(r"(?i)masks?[\d._]*$")
_BINARY_MASK = re.compile(r"(?i)(attention|attn|pad|padding)_mask$")


@dataclass(frozen=True)
class Found:
    values: ValueRange
    decides_a_size: bool
    into: tuple[str, str] | None = None
    """The kind of values, and the dynamic axis whose size they may not pass."""


class Prober:
    def __init__(self, source: Source, shapes: ShapeRange, feeds: list[Feed]) -> None:
        """The model takes each of `feeds`. The first is the cheapest, and has other shapes."""
        self._source, self._shapes, self._feeds = source, shapes, feeds
        self._leash = Leash(source)
        self._has_no_nan = _has_no_nan(self._leash.run(feeds[0]))

    def range_of(self, item: Input) -> Found:
        least, most = INTEGER_LIMITS[item.element_type]
        most = min(most, LARGEST if item.element_type == "int64" else 2**30)
        if _MASK.search(item.name):  # which takes any number, and is sent only a few
            least, most = 0, min(most, 1 if _BINARY_MASK.search(item.name) else PIXELS)
        decides = self._decides_a_size(item)
        if decides:
            least, most = 0, min(most, _MOST_ITERATIONS if self._may_loop else LARGEST_SIZE)
        limits = max(least, -most), most
        low, high = self._span(item, ..., limits)
        found = ValueRange(input=item.name, low=low, high=high, basis="model")
        if high < most and (into := self._axis_that_bounds(item, high)):
            axis = next(d for d in self._shapes.dynamic if d.name == into[1])
            ends = {
                "low": -axis.most if low < 0 else low,
                "high": axis.most - (into[0] == "indices"),
            }
            return Found(found.model_copy(update=ends), False, into)
        if high < most and not decides and item.values is None:
            found = self._by_column(item, found, limits)
        return Found(found, decides)

    def _span(self, item: Input, where: Any, limits: tuple[int, int]) -> tuple[int, int]:
        """Outwards from the values that are known to be taken, in those places alone."""
        known = self._feeds[0][item.name][where]
        low, high = (int(known.min()), int(known.max())) if known.size else (0, 0)
        high += self._reach(lambda n: self._takes(item, high + n, where), limits[1] - high)
        low -= self._reach(lambda n: self._takes(item, low - n, where), low - limits[0])
        return low, high

    def _by_column(self, item: Input, whole: ValueRange, limits: tuple[int, int]) -> ValueRange:
        """Each column of a table may index an embedding of its own, or be a plain number."""
        high = int(whole.high)
        is_mixed = not self._takes(item, high)  # so only some of the known places hold that
        for axis, size in reversed([*enumerate(self._shapes.axes[item.name])]):
            if not isinstance(size, int) or not 1 < size <= _MOST_COLUMNS:
                continue
            places = [(*[slice(None)] * axis, column, ...) for column in range(size)]
            some = places if is_mixed else places[:: -(-size // _COLUMNS_SCREENED)]
            if any(self._takes(item, high + (not is_mixed), where) for where in some):
                columns = [self._of_column(item, where, limits, whole) for where in places]
                if len(set(columns)) == 1:
                    continue
                ends = {"low": min(columns)[0], "high": max(end for _, end in columns)}
                return whole.model_copy(update={"axis": axis, "columns": columns, **ends})
        return whole

    def _of_column(
        self, item: Input, where: Any, limits: tuple[int, int], whole: ValueRange
    ) -> tuple[int, int]:
        """One that the model never reads, as the last of its shifted tokens, is like the rest."""
        low, high = self._span(item, where, limits)
        if high == limits[1] and self._takes(item, int(whole.high)):
            a, b, c = (self._results(item, value, where) or {} for value in (low, 1, high))
            if identical(a, b) and identical(b, c):
                return int(whole.low), int(whole.high)
        return low, high

    @property
    def _may_loop(self) -> bool:
        """Or is an ONNX file, whose work cannot be watched."""
        return isinstance(self._source, OnnxSource) or "prim::Loop" in self._source.operators

    def _decides_a_size(self, item: Input) -> bool:
        if isinstance(source := self._source, OnnxSource):
            return item.name in {source.names.get(n) for n in graphs.inputs_for_sizes(source.model)}
        if not self._leash.is_needed:
            return False
        work = [self._leash.last_work for value in (1, 2, 3, 15) if self._takes(item, value)]
        return len(work) > 1 and work[-2] < work[-1]

    def _reach(self, takes: Callable[[int], bool], most: int) -> int:
        """The greatest value up to `most` that is taken, if all below it are."""
        if most <= 0 or (not self._leash.is_needed and takes(most)):
            return max(most, 0)
        taken = 0
        for rung in (*(rung for rung in (1, *_RUNGS) if rung < most), most):
            if not takes(rung):
                between = range(taken + 1, rung)
                return taken + bisect.bisect(between, False, key=lambda value: not takes(value))
            taken = rung
        return taken

    def _axis_that_bounds(self, item: Input, high: int) -> tuple[str, str] | None:
        if len(self._feeds) < 2:
            return None
        first, other = (self._shapes.sizes_in(shapes_of(feed)) for feed in self._feeds[:2])
        takes = partial(self._takes, item, which=1)
        for axis in self._shapes.dynamic:
            for kind, less in (("indices", 1), ("lengths", 0)):
                end = other[axis] - less
                is_likely = high == first[axis] - less and end != high
                if is_likely and takes(end) and not takes(end + 1):
                    return kind, axis.name
        return None

    def _takes(self, item: Input, value: int, where: Any = ..., which: int = 0) -> bool:
        return self._results(item, value, where, which) is not None

    def _results(self, item: Input, value: int, where: Any, which: int = 0) -> Results | None:
        """The model's results with `value` in those places, or None if it does not take it."""
        feed = self._feeds[which]
        for fill in _fills(feed[item.name][where], value):
            (array := feed[item.name].copy())[where] = fill
            try:
                results = self._leash.run_limited({**feed, item.name: array})
            except Refusal:
                raise
            except Exception as error:
                if "ZeroDivision" in str(error):
                    continue
                return None
            if _has_no_nan(results) or not self._has_no_nan:
                return results
        return None


def _fills(known: Array, value: int) -> Iterator[Array | int]:
    """The value everywhere, and then among others, since a model may divide by their spread."""
    yield value
    distances = np.abs(known.astype(np.int64) - value)
    yield np.where(distances == distances.min(initial=2**62), value, known)


def _has_no_nan(results: Results) -> bool:
    return not any(array.dtype.kind == "f" and np.isnan(array).any() for array in results.values())
