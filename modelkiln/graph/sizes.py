"""How large each tensor gets over the spec's range of shapes.

The graph is run on sizes alone, at the points of the range that `spread` chooses.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import TypeVar

import numpy as np
import onnx_ir as ir

from modelkiln.contracts.dimensions import Dimension, ShapeRange
from modelkiln.contracts.inputs import Input
from modelkiln.graph.inference import Array
from modelkiln.graph.nesting import WITHOUT_BRANCH
from modelkiln.graph.outlines import Outline
from modelkiln.graph.points import Point
from modelkiln.graph.spread import At, spread

T = TypeVar("T")


class Sizes:
    """Every answer is None where it is not known. Values in subgraphs and new ones work too."""

    def __init__(self, shapes: ShapeRange, model: ir.Model) -> None:
        self._aliases: dict[ir.Value, ir.Value] = {}
        counts = _counts(shapes, model)

        def point_at(at: At) -> Point:
            given = {d.name: np.full(i.shape, at[d], i.element_type) for d, i in counts.items()}
            return Point(shapes.shapes_at(at), given, self._aliases)

        self.points = spread([*shapes.dynamic, *counts], model, point_at)

    def alias(self, value: ir.Value, like: ir.Value) -> None:
        """Gives a value that nothing makes yet the sizes of another."""
        self._aliases[value] = like

    def outlines(self, value: ir.Value) -> list[Outline]:
        """One for each point at which the value is computed; the usual shapes come first."""
        return [found for point in self.points if (found := point.outline(value)).reached]

    def _anywhere(self, value: ir.Value, read: Callable[[Outline], T | None]) -> list[T] | None:
        """Also where its branch is not taken: few points may take it, and none at its ends."""
        found = [(read(o), o.reached) for point in self.points if (o := point.outline(value))]
        if any(answer is None and reached for answer, reached in found):
            return None
        return [answer for answer, _ in found if answer is not None] or None

    def dtype(self, value: ir.Value) -> ir.DataType | None:
        return value.dtype or next((o.dtype for o in self.outlines(value) if o.dtype), None)

    def rank(self, value: ir.Value) -> int | None:
        if value.shape is not None:
            return len(value.shape)
        ranks = {len(o.shape) for o in self.outlines(value) if o.shape is not None}
        return ranks.pop() if len(ranks) == 1 else None

    def most(self, value: ir.Value, axis: int) -> int | None:
        """Where the data decides the size, this is the size with every element kept."""
        sizes = self._sizes(value, axis)
        return max(sizes) if sizes else None

    def least(self, value: ir.Value, axis: int) -> int | None:
        sizes = self._sizes(value, axis)
        if not sizes:
            return None
        return 0 if self.follows_data(value, axis) else max(min(sizes), 0)

    def fixed(self, value: ir.Value, axis: int) -> int | None:
        """The size of an axis that has only one."""
        most = self.most(value, axis)
        return most if most == self.least(value, axis) else None

    def follows_data(self, value: ir.Value, axis: int | None = None) -> bool:
        """Whether a size (any, with no axis) depends on more than the inputs' shapes."""
        if value.shape is not None and axis is not None and isinstance(value.shape[axis], int):
            return False
        return any(o.follows_data(axis) for o in self.outlines(value))

    def contents(self, value: ir.Value) -> list[Array] | None:
        """What a small tensor that is computed from sizes alone holds, at each point."""
        return self._anywhere(value, lambda o: o.content if o.is_certain else None)

    def elements(self, value: ir.Value) -> int | None:
        if value.shape is not None and value.shape.is_static():
            return math.prod(value.shape.numpy())
        counts = [o.elements for o in self.outlines(value)]
        return None if not counts or None in counts else max(filter(None, counts), default=0)

    def largest_bytes(self, nodes: Iterable[ir.Node]) -> int | None:
        """Of the tensors that the nodes make and the weights that they read, as far as known."""
        values = {
            value
            for node in nodes
            for value in (*node.outputs, *(v for v in node.inputs if v and v.const_value))
        }
        sizes = [
            math.ceil(count * dtype.itemsize)
            for value in values
            if (count := self.elements(value)) is not None and (dtype := self.dtype(value))
        ]
        return max(sizes, default=None)

    def _sizes(self, value: ir.Value, axis: int) -> list[int] | None:
        if value.shape is not None and isinstance(size := value.shape[axis], int):
            return [size]
        return self._anywhere(value, lambda outline: outline.size(axis))


def _counts(shapes: ShapeRange, model: ir.Model) -> dict[Dimension, Input]:
    """The inputs that are one integer with a stated bound, and give a loop its iterations."""
    waiting = [
        node.inputs[0]
        for node in model.graph.all_nodes()
        if node.op_type == "Loop"
        or (node.op_type == "If" and WITHOUT_BRANCH in node.metadata_props)
    ]
    seen = set()
    while waiting:
        if (value := waiting.pop()) and value not in seen:
            seen.add(value)
            if (maker := value.producer()) and maker.op_type not in ("Shape", "Size"):
                waiting += filter(None, maker.inputs)
    names = {value.name for value in seen}
    return {
        Dimension(item.name, item.integer_bounds[0], int(item.high), int(item.high)): item
        for item in shapes.inputs
        if item.name in names and item.high is not None
        if "int" in item.element_type and math.prod(item.largest) == 1
    }
