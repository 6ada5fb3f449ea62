"""NonMaxSuppression: a box is kept unless a kept box with a better score overlaps it.

For few boxes that sentence is applied to all at once, through the matrix of overlaps, until nothing
changes. For many, one box is kept an iteration, which needs no matrix. Of equal scores the first
wins.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from modelkiln.repairs.padding import counts
from modelkiln.repairs.padding.call import Call, handles
from modelkiln.repairs.padding.consumers.sorting import sort_key
from modelkiln.repairs.padding.sources.selection import compacted, coordinates
from modelkiln.repairs.padding.values import Padded, fit, padded, pinned, places, within
from modelkiln.tensors import arrays, symbols
from modelkiln.tensors.builder import builder
from modelkiln.tensors.tensor import (
    Operand,
    Size,
    Tensor,
    binary,
    emit,
    emit_many,
    scalar,
    where,
    wrap,
)

MOST_PAIRS = 2048**2


@dataclass(frozen=True)
class Boxes:
    """Each field is [images, 1, boxes]."""

    edges: Sequence[Tensor]
    """The two low ones, then the two high ones."""
    area: Tensor

    def each(self, change: Callable[[Tensor], Tensor]) -> Boxes:
        return Boxes([*map(change, self.edges)], change(self.area))

    def overlaps(self, other: Boxes, threshold: Operand) -> Tensor:
        a, b = self.edges, other.edges
        high, wide = (binary("Min", a[i + 2], b[i + 2]) - binary("Max", a[i], b[i]) for i in (0, 1))
        shared = wide * high
        is_over: Tensor = shared / (self.area + other.area - shared) > threshold
        return (high > 0.0) & (wide > 0.0) & is_over


def boxes_of(x: Tensor, *, centred: bool) -> Boxes:
    a, b, c, d = (arrays.unsqueeze(arrays.take(x, 2, column), 1) for column in range(4))
    if centred:
        edges = [a - c / 2, b - d / 2, a + c / 2, b + d / 2]
        return Boxes(edges, c * d)
    edges = [binary(op, *pair) for op in ("Min", "Max") for pair in ((a, c), (b, d))]
    return Boxes(edges, (edges[2] - edges[0]) * (edges[3] - edges[1]))


@handles("NonMaxSuppression")
def suppression(call: Call) -> Padded:
    call.only_along(call[1], [2])
    size = call[1].sizes[2]
    scores = pinned(pinned(pinned(call[1].tensor, 0), 1), 2)
    images, classes, length = scores.shape
    boxes = fit(fit(call[0].tensor, 0, images), 1, length)
    candidates = arrays.expand(within(scores, 2, size), scores.shape)
    for axis in (0, 1):
        if not arrays.is_static(call[1].sizes[axis]):
            candidates &= within(scores, axis, call[1].sizes[axis])
    if (least := call.optional(4)) is not None:
        candidates &= scores > arrays.reshape(least.tensor, [])
    threshold = 0.0 if (given := call.optional(3)) is None else arrays.reshape(given.tensor, [])
    limit = symbols.minimum((call.numbers(2) or [0])[0], length)
    each = max(counts.most(limit), 1)
    found = boxes_of(boxes, centred=bool(call.attribute("center_point_box")))
    key = sort_key(scores, candidates, largest=True)
    if images * classes * length**2 <= MOST_PAIRS:
        order, is_kept = _all_at_once(found, key, candidates, threshold)
    else:
        counts.afford(key.numel, torch.int64.itemsize)
        order, is_kept = one_by_one(found, key, threshold, each)
    is_kept &= arrays.running_sum(is_kept, 2) <= limit
    index, count = compacted(arrays.flat(is_kept), images * classes * each)
    columns = [*coordinates(index, order.shape)[:2], arrays.take(arrays.flat(order), 0, index)]
    return padded(arrays.stack(columns, 1), [count, 3])


def _all_at_once(
    boxes: Boxes, key: Tensor, candidates: Tensor, threshold: Operand
) -> tuple[Tensor, Tensor]:
    """The boxes from best to worst, and which of those are kept."""

    def down(x: Tensor) -> Tensor:
        return arrays.unsqueeze(x, -1)

    def across(x: Tensor) -> Tensor:
        return arrays.unsqueeze(x, -2)

    every = places(key.shape[2])
    is_tied = down(key).equals(across(key)) & (down(every) < every)
    is_better = (down(key) > across(key)) | is_tied
    beats = (is_better & boxes.each(down).overlaps(boxes.each(across), threshold)).floating()
    start = across(candidates).floating()

    def step(_: Tensor, keep: Tensor) -> Sequence[Tensor]:
        new = where(arrays.matmul(keep, beats) > 0.0, 0.0, start)
        return arrays.total(abs(new - keep), None) > 0.0, new

    [keep] = _repeat_while(key.shape[2], [start], step)
    ranks = arrays.total(is_better.floating(), 2).to(torch.int64)
    every = arrays.expand(every, key.shape)
    order = arrays.scatter(every, 2, ranks, every)
    return order, arrays.gather(arrays.squeeze(keep, [2]), 2, order) > 0.0


def one_by_one(boxes: Boxes, key: Tensor, threshold: Operand, most: Size) -> tuple[Tensor, Tensor]:
    """The kept boxes from best to worst, and which of those slots are taken."""
    front, every, slots = key.shape[:2], places(key.shape[2]), places(most)
    spread = boxes.each(lambda x: arrays.expand(x, key.shape))

    def step(iteration: Tensor, left: Tensor, order: Tensor) -> Sequence[Tensor]:
        best = emit("ArgMax", [left], torch.int64, [*front, 1], axis=2, keepdims=1)
        is_found = arrays.gather(left, 2, best) > -math.inf
        chosen = spread.each(lambda x: arrays.gather(x, 2, best))
        left = where(chosen.overlaps(boxes, threshold) | every.equals(best), -math.inf, left)
        go_on = arrays.reduce("ReduceMax", left, None) > -math.inf
        return go_on, left, where(slots.equals(iteration) & is_found, best, order)

    _, order = _repeat_while(most, [key, arrays.full([*front, most], -1, torch.int64)], step)
    return arrays.clamp(order, 0), order >= 0


def _repeat_while(
    most: Size, state: Sequence[Tensor], step: Callable[..., Sequence[Tensor]]
) -> list[Tensor]:
    """`step` takes the iteration and the state, and gives whether to go on, then the new state."""
    with builder().inside(builder().new_scope()) as body:
        iteration, _ = (wrap(builder().carried(dtype), []) for dtype in (torch.int64, torch.bool))
        results = step(iteration, *(wrap(builder().carried(x.dtype), x.shape) for x in state))
        body.outputs = [x.value for x in results]
    ends = emit_many(
        "Loop", [scalar(most), scalar(True), *state], [x.dtype for x in state], body=body
    )
    return [wrap(end, x.shape) for end, x in zip(ends, state, strict=True)]
