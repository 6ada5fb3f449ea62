"""The two operators of detectors for which ExecuTorch has no kernel."""

from __future__ import annotations

import itertools

import numpy as np
import torch
from torch import Tensor

from modelkiln.targets.executorch.translation import flow
from modelkiln.targets.executorch.translation.call import Call, rule
from modelkiln.targets.executorch.translation.ranges import holds, least
from modelkiln.targets.executorch.translation.rules.indexing import nonzero, order_of, picked
from modelkiln.targets.executorch.translation.rules.shapes import concatenated, narrowed
from modelkiln.targets.executorch.translation.values import (
    MAY_NOT_BE_FINITE,
    Constant,
    Size,
    Untranslatable,
    cast,
    is_fixed,
    plain,
    shape_of,
)

_MOST_SUPPRESSIONS = 100


@rule("NonMaxSuppression")
def non_max_suppression(call: Call) -> Tensor:
    boxes, scores, [limit] = call[0], call[1], call.sizes(2, [0])
    images, classes, _ = shape_of(scores)
    if not is_fixed(images, classes) or images * classes > _MOST_SUPPRESSIONS:
        raise Untranslatable(
            "the number of images times the number of classes must be fixed, and at most "
            f"{_MOST_SUPPRESSIONS}"
        )
    first, second = boxes.narrow(2, 0, 2), boxes.narrow(2, 2, 2)
    if call.attribute("center_point_box"):
        corners = concatenated([first - second / 2, first + second / 2], 2)
    else:
        corners = concatenated([torch.minimum(first, second), torch.maximum(first, second)], 2)
    rows = []
    for image, label in itertools.product(range(images), range(classes)):
        kept = _kept(call, corners[image], scores[image][label])
        if not holds(limit >= scores.shape[2]):
            kept = narrowed(kept, 0, 0, least(plain(kept.shape[0]), limit))
        # Not a stack, whose kernel loses the width where no box is kept.
        place, owner = (Constant(np.array(row)).tensor for row in ([0, 0, 1], [image, label, 0]))
        rows.append(kept.unsqueeze(1) * place + owner)
    return concatenated(rows, 0)


def _kept(call: Call, corners: Tensor, scores: Tensor) -> Tensor:
    """Each iteration keeps the best box that is left, and drops those that overlap it."""
    count = plain(scores.shape[0])
    order = order_of(scores, count, largest=True)
    left = torch.ones_like(order, dtype=torch.bool)
    if call.has(4):
        left = picked(scores, 0, order) > call[4].reshape(())
    # One more box, which is never kept, gives the first iteration something to look at.
    left = torch.cat([left, left.new_zeros(1)])
    corners = torch.cat([picked(corners, 0, order), corners.new_zeros(1, 4)]).permute(1, 0)
    areas = (corners[2] - corners[0]) * (corners[3] - corners[1])

    def step(
        left: Tensor, kept: Tensor, corners: Tensor, areas: Tensor, most: Tensor
    ) -> list[Tensor]:
        best = torch.argmax(left.to(torch.int64), 0, True)
        box = picked(corners, 1, best)
        sides = torch.relu(
            torch.minimum(corners[2:], box[2:]) - torch.maximum(corners[:2], box[:2])
        )
        shared = sides[0] * sides[1]
        overlaps = shared / (areas + picked(areas, 0, best) - shared) > most
        is_best = torch.arange(left.shape[0]) == best
        kept = torch.logical_or(kept, torch.logical_and(left, is_best))
        left = torch.logical_and(left, torch.logical_not(torch.logical_or(overlaps, is_best)))
        return [torch.logical_not(left.any(0)), left, kept]

    threshold = call[3].reshape(()) if call.has(3) else torch.zeros(())
    _, kept = flow.repeat(step, [left, torch.zeros_like(left)], [corners, areas, threshold])
    return picked(order, 0, nonzero(narrowed(kept, 0, 0, count)).select(1, 0))


@rule("RoiAlign")
def roi_align(call: Call) -> Tensor:
    """A mean of bilinear samples on a grid is one matrix for the rows and one for the columns."""
    x, regions = call[0], call[1] * call.attribute("spatial_scale")
    if call.attribute("mode") != "avg" or call.attribute("sampling_ratio") <= 0:
        raise Untranslatable("it takes only the mean of a fixed `sampling_ratio` of samples")
    if not call.bounds(0).is_finite:
        raise Untranslatable(MAY_NOT_BE_FINITE)
    (images, channels, height, width), count = shape_of(x), plain(regions.shape[0])
    rows, columns = call.attribute("output_height"), call.attribute("output_width")
    down = _shares(call, regions.select(1, 1), regions.select(1, 3), rows, height)
    across = _shares(call, regions.select(1, 0), regions.select(1, 2), columns, width)
    is_own = cast(call[2].unsqueeze(1) == torch.arange(images), x.dtype)
    down = down.unsqueeze(2) * is_own.reshape(count, 1, images, 1)
    planes = x.transpose(1, 2).reshape(images * height, channels * width)
    strips = torch.mm(down.reshape(count * rows, images * height), planes)
    bins = torch.bmm(strips.reshape(count, rows * channels, width), across.transpose(1, 2))
    return bins.reshape(count, rows, channels, columns).transpose(1, 2)


def _shares(call: Call, start: Tensor, end: Tensor, bins: int, total: Size) -> Tensor:
    """Of each pixel along an axis in each bin: [regions, bins, pixels]."""
    samples, length = call.attribute("sampling_ratio"), end - start
    if call.attribute("coordinate_transformation_mode") == "half_pixel":
        start = start - 0.5
    else:
        length = length.clamp(min=1)
    steps = (cast(torch.arange(bins * samples), start.dtype) + 0.5) / samples
    at = (start.unsqueeze(1) + steps * (length / bins).unsqueeze(1)).unsqueeze(2)
    is_inside = cast(torch.logical_and(at >= -1, at <= total), at.dtype)
    distances = at.clamp(0, total - 1) - cast(torch.arange(total), at.dtype)
    shares: Tensor = torch.relu(1 - torch.abs(distances)) * is_inside
    return torch.div(shares.reshape(start.shape[0], bins, samples, total).sum(2), samples)
