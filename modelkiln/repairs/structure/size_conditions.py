"""Choosing by a condition that follows from the inputs' sizes, without an If or a Where."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

import numpy as np
import onnx_ir as ir

from modelkiln.graph import nesting
from modelkiln.graph.outlines import Outline
from modelkiln.graph.points import Point
from modelkiln.graph.sizes import Sizes
from modelkiln.repairs.rule import Emitter, RepairDeclined
from modelkiln.repairs.structure.copier import condition_of, sides

INT64 = ir.DataType.INT64


def follows_sizes(node: ir.Node, sizes: Sizes) -> bool:
    return node.op_type == "If" and sizes.contents(condition_of(node)) is not None


def flags(g: Emitter, condition: ir.Value) -> tuple[ir.Value, ir.Value]:
    """For each side, 1 if it is taken and 0 if not."""
    taken = g.scalar(g.cast(condition, INT64))
    return taken, g.Sub(1, taken)


def blend(g: Emitter, weights: Sequence[ir.Value], values: Sequence[ir.Value]) -> ir.Value:
    """The one of some finite tensors whose weight is 1."""
    own, pairs = g.dtype(values[0]), zip(weights, values, strict=True)
    wide = own if own.is_floating_point() else INT64
    return g.cast(reduce(g.Add, (g.Mul(g.cast(w, wide), g.cast(v, wide)) for w, v in pairs)), own)


def _can_be_blended(g: Emitter, value: ir.Value) -> bool:
    """Floats that are made of sizes may give a size, which no tensor of a dynamic length can."""
    if not g.dtype(value).is_floating_point():
        return True
    contents = g.sizes.contents(value)
    return bool(contents) and all(np.isfinite(each).all() for each in contents or ())


def flat_if(g: Emitter, weight: ir.Value, value: ir.Value) -> ir.Value:
    """Its elements in a row, or none."""
    flat = g.Reshape(value, [-1])
    return g.Slice(flat, [0], g.Mul(g.dim(flat, 0), weight))


def chosen(g: Emitter, weights: Sequence[ir.Value], values: Sequence[ir.Value]) -> ir.Value:
    """The one of some tensors of the same rank whose weight is 1."""
    if len(ranks := {g.rank(value) for value in values}) > 1:
        raise RepairDeclined("The results differ in their number of axes.")
    shape: list[int | ir.Value] = []
    for axis in range(ranks.pop()):
        fixed = {g.sizes.fixed(value, axis) for value in values}
        size = fixed.pop() if len(fixed) == 1 else None
        shape.append(blend(g, weights, [g.dim(v, axis) for v in values]) if size is None else size)
    if all(isinstance(size, int) for size in shape) and all(_can_be_blended(g, v) for v in values):
        return blend(g, weights, values)
    flat = g.Concat(*(flat_if(g, *pair) for pair in zip(weights, values, strict=True)), axis=0)
    return g.Reshape(flat, g.shape(*shape), allowzero=1)


def unsteady(side: ir.Graph, sizes: Sizes) -> list[ir.Value]:
    """What it reads from outside whose sizes change with the inputs', or that holds such sizes."""
    return [
        value
        for value in nesting.captured(side)
        if isinstance(value.type, ir.TensorType | None)
        and len({point.outline(value).key for point in sizes.points}) > 1
    ]


def guarded(g: Emitter, node: ir.Node, side: int, taken: ir.Value) -> dict[ir.Value, ir.Value]:
    """What one side of an If may read at any size. `taken` is its flag.

    Where the side is taken, these are its own inputs. Elsewhere they are cut or padded to the
    sizes that they have at one point of the range at which it is taken.
    """
    values = unsteady(sides(node)[side], g.sizes)

    def takes(point: Point) -> bool:
        found = point.outline(condition_of(node))
        return found.reached and found.content is not None and bool(found.content.item()) != side

    def work(point: Point) -> int:
        return sum(point.outline(value).elements or 0 for value in values)

    if (witness := min(filter(takes, g.sizes.points), key=work, default=None)) is None:
        return {}
    weights = [taken, g.Sub(1, taken)]
    return {value: _as_at(g, weights, value, witness.outline(value)) for value in values}


def _as_at(g: Emitter, weights: list[ir.Value], value: ir.Value, there: Outline) -> ir.Value:
    rank = g.rank(value)
    dynamic = [
        a for a in range(rank) if g.sizes.fixed(value, a) is None and not there.follows_data(a)
    ]
    if not dynamic:
        if there.content is None or not there.is_certain:
            return value
        return chosen(g, weights, [value, g.const(there.content)])
    wanted = {a: blend(g, weights, [g.dim(value, a), g.const([there.size(a)])]) for a in dynamic}
    cut = g.Slice(value, [0] * len(dynamic), g.shape(*wanted.values()), dynamic)
    extra = [g.Sub(wanted[a], g.dim(cut, a)) if a in wanted else 0 for a in range(rank)]
    return g.Pad(cut, g.shape(*[0] * rank, *extra))
