"""MaxRoiPool = the maximum over the pixels of each cell, or 0 for a cell that has none.

A Loop reads one pixel of every cell in an iteration, for as many iterations as the largest cell has
pixels. It declines only past the memory limit.
"""

from __future__ import annotations

import math

import torch

from modelkiln.repairs.lifted import Call, LiftedRule
from modelkiln.repairs.operators import regions
from modelkiln.tensors import arrays
from modelkiln.tensors.iteration import repeat
from modelkiln.tensors.tensor import Tensor, binary, where


class RoiPool(LiftedRule):
    code = "roi-pool"
    summary = "RoI pooling became gathers of the pixels of each cell."
    order = 1210
    operators = ("MaxRoiPool",)

    def compute(self, call: Call) -> Tensor:
        x, boxes = call[0], call[1]
        features = regions.Features(x, arrays.take(boxes, 1, 0))
        (top, height), (left, width) = (_cells(call, boxes, x, axis) for axis in (0, 1))
        areas, wide = height * width, arrays.clamp(width, 1)
        tall, widest = arrays.clamp(height, 1), arrays.clamp(regions.largest(width), 1)

        def read_pixel(iteration: Tensor, so_far: Tensor) -> list[Tensor]:
            rows = top + binary("Mod", binary("Div", iteration, widest), tall)
            columns = left + binary("Mod", binary("Mod", iteration, widest), wide)
            return [binary("Max", so_far, features.at(rows, columns))]

        shape = [boxes.shape[0], *call.attribute("pooled_shape"), features.channels]
        iterations = regions.largest(height) * widest
        [most] = repeat(iterations, [arrays.full(shape, -math.inf, x.dtype)], read_pixel)
        return arrays.move(where(arrays.unsqueeze(areas > 0, -1), most, 0.0), -1, 1)


def _cells(call: Call, boxes: Tensor, x: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    """The first pixel of each cell along an axis, and how many it has."""
    size, count = x.shape[2 + axis], call.attribute("pooled_shape")[axis]
    ends = (
        regions.corner(boxes, at - axis) * call.attribute("spatial_scale", 1.0) for at in (2, 4)
    )
    start, end = (place.apply("Sign") * (abs(place) + 0.5).apply("Floor") for place in ends)
    step, cells = arrays.clamp(end - start + 1, 1.0) / count, regions.cells(count, axis)
    edges = ((cells * step).apply("Floor") + start, ((cells + 1) * step).apply("Ceil") + start)
    first, past = (where(e > 0, arrays.clamp(e, None, size), 0.0).to(torch.int64) for e in edges)
    return arrays.clamp(first, None, size - 1), arrays.clamp(past - first, 0)
