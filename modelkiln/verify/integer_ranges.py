"""Finds which values the model accepts in an integer input that the spec gives no bounds."""

from __future__ import annotations

import bisect
import re
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from modelkiln import graphs
from modelkiln.contracts.dimensions import ShapeRange
from modelkiln.contracts.domain import LARGEST_SIZE, PIXELS, ValueRange
from modelkiln.contracts.inputs import INTEGER_LIMITS, Input
from modelkiln.diagnose.refusal import Refusal
from modelkiln.sources.base import Feed, Results, Source
from modelkiln.sources.onnx_file import OnnxSource
from modelkiln.verify.work import Leash

LARGEST = 2**40
"""Past 32 bits, and past a time in milliseconds."""
_MOST_ITERATIONS = 63
_RUNGS = (3, 15, 63, 255, 2**12, 2**16, 2**20, 2**24, 2**30, LARGEST)
_BINARY_MASK = re.compile(r"(?i)(attention|attn|pad|padding)_mask$")


@dataclass(frozen=True)
class Found:
    values: ValueRange
    decides_a_size: bool
    into: tuple[str, str] | None = None
    """The kind of values, and the free axis whose size they may not pass."""


class Prober:
    def __init__(self, source: Source, shapes: ShapeRange, feeds: list[Feed]) -> None:
        """The model takes each of `feeds`. The first is the cheapest, and has other shapes."""
        self._source, self._shapes, self._feeds = source, shapes, feeds
        self._leash = Leash(source)
        self._has_no_nan = [_has_no_nan(self._leash.run(feed)) for feed in feeds[:1]]

    def range_of(self, item: Input) -> Found:
        least, most = INTEGER_LIMITS[item.element_type]
        most = min(most, LARGEST if item.element_type == "int64" else 2**30)
        if "mask" in item.name.lower():  # which takes any number, and is sent only a few
            least, most = 0, min(most, 1 if _BINARY_MASK.search(item.name) else PIXELS)
        decides = self._decides_a_size(item)
        if decides:
            least, most = 0, min(most, _MOST_ITERATIONS if self._may_loop else LARGEST_SIZE)
        high = self._reach(lambda value: self._takes(item, value), most)
        low = 0 if self._takes(item, 0) else min(1, high)
        if not low and least:
            low = -self._reach(lambda value: self._takes(item, -value), min(-least, most))
        if high < most and (into := self._axis_that_bounds(item, high)):
            axis = next(d for d in self._shapes.free if d.name == into[1])
            high, low = axis.most - (into[0] == "indices"), -axis.most if low < 0 else low
            return Found(
                ValueRange(input=item.name, low=low, high=high, basis="model"), False, into
            )
        return Found(ValueRange(input=item.name, low=low, high=high, basis="model"), decides)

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
        if not self._leash.is_needed and takes(most):
            return most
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
        first, other = (
            self._shapes.sizes_in({name: array.shape for name, array in feed.items()})
            for feed in self._feeds[:2]
        )
        for axis in self._shapes.free:
            for kind, less in (("indices", 1), ("lengths", 0)):
                end = other[axis] - less
                is_likely = high == first[axis] - less and end != high
                if is_likely and self._takes(item, end, 1) and not self._takes(item, end + 1, 1):
                    return kind, axis.name
        return None

    def _takes(self, item: Input, value: int, which: int = 0) -> bool:
        """One place keeps its value, since a model may divide by the spread of them all."""
        feed = self._feeds[which]
        array = np.full_like(feed[item.name], value)
        if array.size > 2:
            array.flat[-1] = feed[item.name].flat[-1]
        try:
            results = self._leash.run_limited({**feed, item.name: array})
        except Refusal:
            raise
        except Exception:
            return False
        return _has_no_nan(results) or not all(self._has_no_nan)


def _has_no_nan(results: Results) -> bool:
    return not any(array.dtype.kind == "f" and np.isnan(array).any() for array in results.values())
