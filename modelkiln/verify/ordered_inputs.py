"""Finds the inputs that an operator of the model needs sorted."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import numpy as np
import torch

from modelkiln.contracts.dimensions import ShapeRange
from modelkiln.contracts.inputs import Input
from modelkiln.graph.feeds import Feed
from modelkiln.sources import unchecked
from modelkiln.sources.base import Source

_SORTED_OPERAND = {"aten::searchsorted": 0, "aten::bucketize": 1}
OPERATORS = {*_SORTED_OPERAND, "aten::embedding_bag", *unchecked.BAGS}


def with_kinds(source: Source, shapes: ShapeRange, feed: Feed) -> list[Input]:
    """The inputs, with `values` for those that reach such an operator as they are."""
    inputs = {item.name: item for item in shapes.inputs}
    for _ in inputs:  # the model fails at the first unsorted one
        with suppress(Exception), (watch := _Watch(shapes, feed)):
            source.run(feed)
        new = {name: kind for name, kind in watch.found.items() if inputs[name].values is None}
        if not new:
            break
        inputs |= {name: inputs[name].model_copy(update=kind) for name, kind in new.items()}
        feed = {**feed, **{name: np.zeros_like(feed[name]) for name in new}}
    return list(inputs.values())


class _Watch(unchecked.Guard):
    def __init__(self, shapes: ShapeRange, feed: Feed) -> None:
        super().__init__()
        self._shapes, self._feed = shapes, feed
        self.found: dict[str, dict[str, Any]] = {}

    def call(self, name: str, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if name in _SORTED_OPERAND and (own := self._input(args[_SORTED_OPERAND[name]])):
            self.found[own] = {"values": "sorted"}
        if name in unchecked.BAGS and (own := self._input(args[2])):
            axes = self._shapes.names.get(self._input(args[1], but=own) or "", ())
            kind = "splits" if unchecked.ends_with_the_size(args) else "offsets"
            into = axes[0] if len(axes) == 1 else None
            self.found[own] = {"values": kind if into else "sorted", "into": into}
        return super().call(name, func, args, kwargs)

    def _input(self, operand: Any, but: str | None = None) -> str | None:
        if not isinstance(operand, torch.Tensor):
            return None
        values = operand.detach().double().numpy()
        same = (name for name, array in self._feed.items() if np.array_equal(array, values))
        return next((name for name in same if name != but), None)
