"""What a rule may ask about a graph, and the order in which the answers are derived."""

from __future__ import annotations

from abc import ABC, abstractmethod

import onnx_ir as ir

from modelkiln.graph.bounds.interval import Interval
from modelkiln.graph.bounds.weights import ChannelSums


class _Missing(Exception):
    """A rule needs these values first."""

    def __init__(self, values: list[ir.Value]) -> None:
        self.values = values


class Derivation(ABC):
    """Derives intervals on demand, and without recursion, which a deep graph would overflow."""

    def __init__(self) -> None:
        self.sums: dict[tuple[ir.Value, int], ChannelSums] = {}
        self._known: dict[ir.Value, Interval] = {}

    @abstractmethod
    def rank(self, value: ir.Value) -> int | None: ...

    @abstractmethod
    def size(self, value: ir.Value, axis: int) -> Interval: ...

    @abstractmethod
    def _derived(self, value: ir.Value) -> Interval: ...

    def of(self, value: ir.Value) -> Interval:
        waiting = [value]
        while waiting:
            try:
                if waiting[-1] not in self._known:
                    self._known[waiting[-1]] = self._derived(waiting[-1])
                waiting.pop()
            except _Missing as missing:
                waiting += missing.values
        return self._known[value]

    def known(self, *values: ir.Value) -> list[Interval]:
        """Serves a rule, which is run again once any value that is missing has been derived."""
        if missing := [value for value in values if value not in self._known]:
            raise _Missing(missing)
        return [self._known[value] for value in values]
