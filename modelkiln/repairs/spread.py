"""Chooses the sizes at which a graph's tensors are at their largest and smallest.

A size that only grows or only shrinks with each free dimension has its extremes at the corners of
the range. A remainder, such as the last piece of a split, has them where its quotient steps.
"""

from __future__ import annotations

import bisect
import itertools
import random
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np
import onnx_ir as ir

from modelkiln.contracts.dimensions import Dimension
from modelkiln.repairs.points import Point

At = dict[Dimension, int]
_MOST_CORNERS = 8
_POINTS_BETWEEN = 3
_MOST_STEPS = 6
_KEEPS_THE_NUMBER = ("Cast", "Floor", "Ceil", "Identity", "Reshape", "Squeeze", "Unsqueeze")


def spread(
    free: Sequence[Dimension], model: ir.Model, point_at: Callable[[At], Point]
) -> list[Point]:
    """The usual shapes come first."""
    points: dict[tuple[int, ...], Point] = {}

    def point(sizes: tuple[int, ...]) -> Point:
        if sizes not in points:
            points[sizes] = point_at(dict(zip(free, sizes, strict=True)))
        return points[sizes]

    chosen, top = _corners_and_between(free), tuple(d.most for d in free)
    steps = _steps(free, model, lambda axis, size: point(_with(top, axis, size)))
    for axis, first in itertools.islice(steps, _MOST_STEPS):
        chosen += (_with(top, axis, first - 1), _with(top, axis, first))
    return [point(sizes) for sizes in dict.fromkeys(chosen)]


def _corners_and_between(free: Sequence[Dimension]) -> list[tuple[int, ...]]:
    draw, ends = random.Random(0), [(d.least, d.most) for d in free]
    points = [[d.usual for d in free], [d.most for d in free], [d.least for d in free]]
    if 2 ** len(free) <= _MOST_CORNERS:
        points += map(list, itertools.product(*ends))
    else:
        points += ([draw.choice(end) for end in ends] for _ in range(_MOST_CORNERS))
    points += ([draw.randint(*end) for end in ends] for _ in range(_POINTS_BETWEEN))
    return [tuple(point) for point in points]


def _steps(
    free: Sequence[Dimension], model: ir.Model, along: Callable[[int, int], Point]
) -> Iterator[tuple[int, int]]:
    """For each division, a dimension and the least size of it that gives the last quotient."""
    seen = set()
    for node in filter(_leaves_a_remainder, model.graph.all_nodes()):
        for axis, dimension in enumerate(free):
            first = _last_step(node, dimension, partial(along, axis))
            if first is not None and (axis, first) not in seen:
                seen.add((axis, first))
                yield axis, first


def _last_step(node: ir.Node, dimension: Dimension, at: Callable[[int], Point]) -> int | None:
    last = _quotient(node, at(dimension.most))
    if last is None or _quotient(node, at(dimension.least)) == last:
        return None
    sizes = range(dimension.least, dimension.most + 1)
    return sizes[bisect.bisect(sizes, False, key=lambda size: _quotient(node, at(size)) == last)]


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


def _quotient(node: ir.Node, point: Point) -> bytes | None:
    """None unless it follows from sizes."""
    a, b = (point.outline(value).content for value in node.inputs if value)
    if a is None or b is None:
        return None
    rounds_up = any(user.op_type == "Ceil" for user in node.successors())
    with np.errstate(all="ignore"):
        return np.asarray((-a if rounds_up else a) // b).tobytes()


def _with(sizes: tuple[int, ...], axis: int, size: int) -> tuple[int, ...]:
    return (*sizes[:axis], size, *sizes[axis + 1 :])
