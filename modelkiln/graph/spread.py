"""Chooses the sizes at which a graph's tensors are at their largest and smallest.

A size that only grows or only shrinks with each dynamic dimension has its extremes at the corners
of the range. A remainder, such as the last piece of a split, and a size that rises and then falls,
have them inside it, where they are searched for.
"""

from __future__ import annotations

import bisect
import itertools
import math
import random
from collections.abc import Callable, Sequence
from functools import cache

import numpy as np
import onnx_ir as ir

from modelkiln.contracts.dimensions import Dimension
from modelkiln.graph.points import Point

At = dict[Dimension, int]
_Sizes = tuple[int, ...]
"""One for each dynamic dimension."""

_MOST_CORNERS = 8
_POINTS_BETWEEN = 3
_MOST_SEARCHED = 4096
_KEEPS_THE_NUMBER = ("Cast", "Floor", "Ceil", "Identity", "Reshape", "Squeeze", "Unsqueeze")
_TURNING: dict[str, Callable[[float, float], float]] = {
    "Min": min,
    "Max": max,
    "Mul": lambda a, b: a * b,
}
"""What may rise and then fall, if its operands move in opposite ways."""


def spread(
    dynamic: Sequence[Dimension], model: ir.Model, point_at: Callable[[At], Point]
) -> list[Point]:
    """The points of the range to run the graph at. The usual shapes come first."""

    @cache
    def point(sizes: _Sizes) -> Point:
        return point_at(dict(zip(dynamic, sizes, strict=True)))

    chosen = dict.fromkeys(_corners_and_between(dynamic))
    for node in model.graph.all_nodes() if dynamic else ():
        if _leaves_a_remainder(node) or (node.op_type in _TURNING and _is_on_numbers(node)):
            for element in range(len(_operands(node, point(next(iter(chosen)))))):
                search = _Search(node, element, dynamic, point)
                chosen |= dict.fromkeys(search.extremes([*chosen]))
    return [*map(point, chosen)]


def _corners_and_between(dynamic: Sequence[Dimension]) -> list[_Sizes]:
    draw, ends = random.Random(0), [(d.least, d.most) for d in dynamic]
    points = [[d.usual for d in dynamic], [d.most for d in dynamic], [d.least for d in dynamic]]
    if 2 ** len(dynamic) <= _MOST_CORNERS:
        points += map(list, itertools.product(*ends))
    else:
        points += ([draw.choice(end) for end in ends] for _ in range(_MOST_CORNERS))
    points += ([draw.choice(sizes_of(d)) for d in dynamic] for _ in range(_POINTS_BETWEEN))
    return [tuple(point) for point in points]


def sizes_of(dimension: Dimension) -> range:
    """Every size of a dimension that is not a sum."""
    return range(dimension.least, dimension.most + 1, dimension.step)


class _Search:
    """Finds where one element of a node's result is least and greatest."""

    def __init__(
        self,
        node: ir.Node,
        element: int,
        dynamic: Sequence[Dimension],
        point: Callable[[_Sizes], Point],
    ) -> None:
        self._node, self._element, self._point = node, element, point
        self._lines, self._top = [*map(sizes_of, dynamic)], tuple(d.most for d in dynamic)
        self._sign = -1 if any(user.op_type == "Ceil" for user in node.successors()) else 1
        self._seen: dict[_Sizes, float] = {}

    def extremes(self, known: Sequence[_Sizes]) -> list[_Sizes]:
        """The sizes to add to `known`, or those of it that serve already."""
        if self._node.op_type in _TURNING:
            self._visit_iterations()
        else:
            for sizes in known:
                self._visit(sizes)
            self._visit_wraps()
        return [pick(self._seen, key=self._seen.__getitem__) for pick in (min, max) if self._seen]

    def _visit_wraps(self) -> None:
        """A remainder of one dimension has both ends where its quotient steps."""
        moving = [axis for axis in range(len(self._top)) if self._moves(axis)]
        for axis in moving:
            self._visit_change(axis, lambda sizes: self._divided(sizes)[0])
        if not moving or self._top not in self._seen:
            return
        # Multiples and products may step over those. They repeat within as many as the divisor.
        divisor = math.ceil(abs(self._pair(self._top)[1]))
        lines = [
            line[::-1][: divisor if axis in moving else 1] for axis, line in enumerate(self._lines)
        ]
        for sizes in itertools.islice(itertools.product(*lines), _MOST_SEARCHED):
            if max(self._seen.values()) - min(self._seen.values()) >= divisor - 1:
                break
            self._visit(sizes)

    def _visit_iterations(self) -> None:
        for axis, line in enumerate(self._lines):
            (a, b), (c, d) = (self._pair(self._along(axis, line[end])) for end in (0, -1))
            if not (c - a) * (d - b) < 0:
                continue

            def side(sizes: _Sizes, axis: int = axis, line: range = line) -> bool:
                if self._node.op_type != "Mul":
                    return self._pair(sizes)[0] < self._pair(sizes)[1]
                before = self._along(axis, max(sizes[axis] - line.step, line.start))
                return self._value(sizes) < self._value(before)

            self._visit_change(axis, side)

    def _visit_change(self, axis: int, state: Callable[[_Sizes], object]) -> None:
        """Visits both sides of the last size at which the state changes."""
        line, last = self._lines[axis], state(self._top)
        first = bisect.bisect(line, False, key=lambda size: state(self._along(axis, size)) == last)
        for size in line[max(first - 1, 0) : first + 1]:
            self._visit(self._along(axis, size))

    def _visit(self, sizes: _Sizes) -> None:
        if not math.isnan(value := self._value(sizes)):
            self._seen.setdefault(sizes, value)

    def _moves(self, axis: int) -> bool:
        return self._pair(self._along(axis, self._lines[axis][0])) != self._pair(self._top)

    def _along(self, axis: int, size: int) -> _Sizes:
        return (*self._top[:axis], size, *self._top[axis + 1 :])

    def _value(self, sizes: _Sizes) -> float:
        """NaN where it does not follow from the sizes."""
        if self._node.op_type in _TURNING:
            return _TURNING[self._node.op_type](*self._pair(sizes))
        return self._divided(sizes)[1]

    def _divided(self, sizes: _Sizes) -> tuple[float, float]:
        a, b = self._pair(sizes)
        return divmod(self._sign * a, b or math.nan)

    def _pair(self, sizes: _Sizes) -> tuple[float, float]:
        found = _operands(self._node, self._point(sizes))
        return found[self._element] if self._element < len(found) else (math.nan, math.nan)


def _operands(node: ir.Node, point: Point) -> list[tuple[float, float]]:
    """A pair for each element of the result, or none unless it follows from sizes."""
    a, b = (point.outline(value).content for value in node.inputs if value)
    if a is None or b is None:
        return []
    return [(float(x), float(y)) for x, y in np.broadcast(a, b)]


def _is_on_numbers(node: ir.Node) -> bool:
    """Whether it takes two operands that are not weights, and may give sizes."""
    shape = node.outputs[0].shape
    given = [value for value in node.inputs if value and not value.is_initializer()]
    return len(given) == len(node.inputs) == 2 and (shape is None or len(shape) <= 1)


def _leaves_a_remainder(node: ir.Node) -> bool:
    """`n % k`, or the division in `n - n // k * k`."""
    if node.op_type not in ("Mod", "Div"):
        return False
    shape = node.outputs[0].shape
    return (shape is None or len(shape) <= 1) and (node.op_type == "Mod" or _is_multiplied(node))


def _is_multiplied(node: ir.Node) -> bool:
    return any(
        user.op_type == "Mul" or (user.op_type in _KEEPS_THE_NUMBER and _is_multiplied(user))
        for user in node.successors()
    )
