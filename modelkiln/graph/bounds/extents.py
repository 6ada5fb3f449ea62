"""Bounds on the size of each axis of a tensor, over the range of shapes."""

from __future__ import annotations

from functools import cached_property

import onnx_ir as ir

from modelkiln.contracts.dimensions import Dimension, ShapeRange
from modelkiln.contracts.inputs import MAX_ELEMENTS
from modelkiln.graph.bounds.interval import Interval
from modelkiln.graph.graphs import SELECTIONS
from modelkiln.graph.nesting import owner_of
from modelkiln.graph.sizes import Sizes

ANY_SIZE = Interval(0, MAX_ELEMENTS)


class Extents:
    def __init__(self, model: ir.Model, shapes: ShapeRange) -> None:
        self._model, self._shapes = model, shapes

    @cached_property
    def _sizes(self) -> Sizes:
        return Sizes(self._shapes, self._model)

    def rank(self, value: ir.Value) -> int | None:
        if value.shape is not None:
            return len(value.shape)
        return None if _is_in_a_loop(value) else self._sizes.rank(value)

    def size(self, value: ir.Value, axis: int) -> Interval:
        size = None if value.shape is None else value.shape[axis]
        if isinstance(size, int):
            return Interval(size, size)
        if value.is_graph_input() and value.graph is self._model.graph:
            axes = self._shapes.axes.get(str(value.name))
            return ANY_SIZE if axes is None else _of_dimension(axes[axis])
        if _is_in_a_loop(value):  # `Sizes` knows only a loop's first iteration
            return ANY_SIZE
        least, most = self._sizes.least(value, axis), self._sizes.most(value, axis)
        if least is None or most is None:
            return ANY_SIZE
        if self._sizes.follows_data(value, axis):
            # The size with every element kept bounds a selection, but not what is left after it.
            maker = value.producer()
            source = maker.inputs[0] if maker and maker.op_type in SELECTIONS else None
            if source is None or self._sizes.follows_data(source):
                return ANY_SIZE
        return Interval(least, most)


def _of_dimension(size: int | Dimension) -> Interval:
    return Interval(size, size) if isinstance(size, int) else Interval(size.least, size.most)


def _is_in_a_loop(value: ir.Value) -> bool:
    owner = owner_of(value.graph)
    while owner is not None and owner.op_type == "If":
        owner = owner_of(owner.graph)
    return owner is not None
