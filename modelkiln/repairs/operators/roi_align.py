"""RoiAlign = the mean of a grid of bilinear samples in each cell, each of four gathered pixels.

A Loop takes one sample of every cell in an iteration, so the memory is that of the result. With no
fixed sampling ratio it has as many iterations as the largest box has samples in a cell. The number
of boxes may be dynamic. It declines only past the memory limit.
"""

from __future__ import annotations

import math
from functools import partial, reduce

import torch

from modelkiln.repairs.lifted import Call, LiftedRule
from modelkiln.repairs.operators import regions
from modelkiln.tensors import arrays
from modelkiln.tensors.iteration import repeat
from modelkiln.tensors.tensor import Tensor, binary, scalar, where


class _Axis:
    def __init__(self, call: Call, features: regions.Features, boxes: Tensor, axis: int) -> None:
        self._features, self._axis = features, axis
        self.cells = call.attribute(("output_height", "output_width")[axis], 1)
        aligned = call.attribute("coordinate_transformation_mode", "half_pixel") == "half_pixel"
        start, end = (
            regions.corner(boxes, column - axis) * call.attribute("spatial_scale", 1.0)
            - 0.5 * aligned
            for column in (1, 3)
        )
        self._step = (end - start if aligned else arrays.clamp(end - start, 1.0)) / self.cells
        self._edges = start + regions.cells(self.cells, axis) * self._step
        if (ratio := call.attribute("sampling_ratio", 0)) > 0:
            self.samples = scalar(ratio)
        else:
            is_real = (self._step > 0) & (self._step < math.inf)
            self.samples = where(is_real, self._step.apply("Ceil"), 0.0).to(torch.int64)

    def sample(self, number: Tensor) -> tuple[Tensor, list[tuple[Tensor, Tensor]]]:
        """Whether it is on the map, and its two pixels with their weights."""
        size, count = self._features.sizes[self._axis], arrays.clamp(self.samples, 1)
        place = self._edges + (number.to(torch.float32) + 0.5) * self._step / count
        inside = self._features.inside(place, self._axis)
        low, share = inside.to(torch.int64), inside - inside.apply("Floor")
        high = arrays.clamp(low + 1, None, size - 1)
        return (place >= -1) & (place <= size), [(low, 1 - share), (high, share)]


class RoiAlign(LiftedRule):
    code = "roi-align"
    summary = "RoI align became gathers of the pixels around each sample."
    order = 1200
    exact = False
    operators = ("RoiAlign",)

    def compute(self, call: Call) -> Tensor:
        x, boxes, is_max = call[0], call[1], call.attribute("mode") == "max"
        features = regions.Features(x, call[2])
        down, across = (_Axis(call, features, boxes, axis) for axis in (0, 1))
        counts, width = down.samples * across.samples, arrays.clamp(across.samples, 1)
        combine = partial(binary, "Max" if is_max else "Add")

        def add_sample(iteration: Tensor, so_far: Tensor) -> list[Tensor]:
            on_rows, rows = down.sample(binary("Div", iteration, width))
            on_columns, columns = across.sample(binary("Mod", iteration, width))
            taps = [
                features.at(row, column) * arrays.unsqueeze(a * b, -1).to(x.dtype)
                for row, a in rows
                for column, b in columns
            ]
            sample = where(arrays.unsqueeze(on_rows & on_columns, -1), reduce(combine, taps), 0.0)
            if not counts.rank:
                return [combine(so_far, sample)]
            return [
                where(arrays.unsqueeze(iteration < counts, -1), combine(so_far, sample), so_far)
            ]

        shape = [boxes.shape[0], down.cells, across.cells, features.channels]
        iterations = (
            regions.largest(counts) if counts.rank else call.attribute("sampling_ratio") ** 2
        )
        start = arrays.full(shape, -math.inf if is_max else 0.0, x.dtype)
        [total], counts = repeat(iterations, [start], add_sample), arrays.unsqueeze(counts, -1)
        result = where(counts > 0, total, 0.0) if is_max else total / arrays.clamp(counts, 1)
        return arrays.move(result, -1, 1)
