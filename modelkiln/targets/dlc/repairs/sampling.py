"""Grid sampling = gathers of the pixels around each point, weighted by their nearness."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from functools import reduce

import numpy as np
import onnx_ir as ir

from modelkiln.repairs.lifted import attribute
from modelkiln.repairs.rule import Emitter, RepairDeclined
from modelkiln.targets.dlc.repairs.fixed import (
    INT32,
    FixedRule,
    given,
    part,
    permuted,
    reshaped,
    rows_at,
    shape,
    size,
)


class GridSampling(FixedRule):
    code = "grid-sampling"
    summary = "Grid sampling became gathers of the pixels around each point."
    order = 2070
    exact = False
    operators = ("GridSample",)

    def rewrite(self, node: ir.Node, g: Emitter) -> ir.Value:
        if "cubic" in attribute(node, "mode", "linear"):
            raise RepairDeclined("It cannot rewrite bicubic sampling.")
        x, grid = given(node), given(node, 1)
        batch, channels, *sizes = shape(x)
        pixels, points = size(x) // batch // channels, size(grid) // batch // len(sizes)
        table = permuted(g, reshaped(g, x, [batch, channels, pixels]), [0, 2, 1])
        table = reshaped(g, table, [batch * pixels, channels])
        # An infinity times a weight of zero is NaN, so a tap outside then reads a row of zeros.
        has_blank = not g.context.bounds.of(x).is_finite
        if has_blank:
            table = g.Concat(g.const(np.zeros((1, channels)), g.dtype(x)), table, axis=0)
        grid = reshaped(g, grid, [batch, points, len(sizes)])
        # A point names its axes from the last to the first.
        taps = [
            list(_taps(g, node, part(g, grid, 2, len(sizes) - 1 - axis, len(sizes) - axis), count))
            for axis, count in enumerate(sizes)
        ]
        terms = []
        for corner in itertools.product(*taps):
            row = g.const(np.arange(batch).reshape(-1, 1, 1), INT32)
            for (place, _, _), count in zip(corner, sizes, strict=True):
                row = g.Add(g.Mul(row, count), place)
            if has_blank:
                row = g.Mul(g.Add(row, 1), g.cast(reduce(g.And, (tap[2] for tap in corner)), INT32))
            found = reshaped(g, rows_at(g, table, row), [batch, points, channels])
            terms.append(g.Mul(found, reduce(g.Mul, (tap[1] for tap in corner))))
        return reshaped(g, permuted(g, reduce(g.Add, terms), [0, 2, 1]), shape(node.outputs[0]))


def _taps(
    g: Emitter, node: ir.Node, point: ir.Value, count: int
) -> Iterator[tuple[ir.Value, ir.Value, ir.Value]]:
    """Along one axis: each pixel that is read, its weight, and whether it is in the picture."""
    span = count - attribute(node, "align_corners", 0)
    margin = (span - count + 1) / 2
    at = g.Sub(g.Mul(g.Add(point, 1), span / 2), margin)
    outside = attribute(node, "padding_mode", "zeros")
    if outside == "reflection" and span:
        far = g.Abs(g.Add(at, margin))
        folded = g.Sub(far, g.Mul(g.Floor(g.Div(far, 2 * span)), 2 * span))
        at = g.Sub(span - margin, g.Abs(g.Sub(folded, span)))
    at = g.Clip(at, -2, count + 1) if outside == "zeros" else g.Clip(at, 0, count - 1)
    is_nearest = attribute(node, "mode") == "nearest"
    for place in [g.Round(at)] if is_nearest else [low := g.Floor(at), g.Add(low, 1)]:
        inside = g.Clip(place, 0, count - 1)
        weight = g.cast(is_inside := g.Equal(inside, place), g.dtype(at))
        if not is_nearest:
            weight = g.Mul(weight, g.Sub(1, g.Abs(g.Sub(at, place))))
        yield g.cast(inside, INT32), weight, is_inside
