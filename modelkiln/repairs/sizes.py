"""How large each tensor gets over the spec's range of shapes.

The graph's sizes are worked out, without its data, at the corners of the range and at points
between. That is exact for a size that only grows or only shrinks with each free dimension.
"""

from __future__ import annotations

import itertools
import math
import random
from collections.abc import Iterable

import onnx_ir as ir

from modelkiln.contracts.dimensions import ShapeRange
from modelkiln.repairs.inference import Array
from modelkiln.repairs.outlines import Outline, Point

_MOST_CORNERS = 8
_POINTS_BETWEEN = 3


class Sizes:
    """Every answer is None where it is not known. Values in subgraphs and new ones work too."""

    def __init__(self, shapes: ShapeRange) -> None:
        self._aliases: dict[ir.Value, ir.Value] = {}
        self.points = [Point(at, self._aliases) for at in _spread(shapes)]

    def alias(self, value: ir.Value, like: ir.Value) -> None:
        """Gives a value that nothing makes yet the sizes of another."""
        self._aliases[value] = like

    def outlines(self, value: ir.Value) -> list[Outline]:
        """One for each point at which the value is computed; the usual shapes come first."""
        return [found for point in self.points if (found := point.outline(value)).reached]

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
        return 0 if self.follows_data(value, axis) else min(sizes)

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
        found = [o.content if o.is_certain else None for o in self.outlines(value)]
        known = [content for content in found if content is not None]
        return known if known and len(known) == len(found) else None

    def elements(self, value: ir.Value) -> int | None:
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
        sizes = [o.size(axis) for o in self.outlines(value)]
        return None if None in sizes else [size for size in sizes if size is not None]


def _spread(shapes: ShapeRange) -> list[dict[str, list[int]]]:
    free, draw = shapes.free, random.Random(0)
    ends = [(d.least, d.most) for d in free]
    points = [[d.usual for d in free], [d.most for d in free], [d.least for d in free]]
    if 2 ** len(free) <= _MOST_CORNERS:
        points += map(list, itertools.product(*ends))
    else:
        points += ([draw.choice(end) for end in ends] for _ in range(_MOST_CORNERS))
    points += ([draw.randint(*end) for end in ends] for _ in range(_POINTS_BETWEEN))
    distinct = dict.fromkeys(map(tuple, points))
    return [shapes.shapes_at(dict(zip(free, point, strict=True))) for point in distinct]
