"""Sampling at far or infinite coordinates, and resizing what may be infinite."""

from __future__ import annotations

import math
from functools import partial

from modelkiln.bounds import Interval
from modelkiln.export.lifter import arrays, symbols
from modelkiln.export.lifter.rules.arithmetic import clamp, isnan
from modelkiln.export.lifter.rules.resizing import Axis, interpolated
from modelkiln.export.lifter.tensor import Tensor, where
from modelkiln.numerics.registry import Rewrite, Subject, again, corrects
from modelkiln.repairs.operators.lifted import Call, attribute

_FAR = 1e4
"""Runtimes hold a pixel's position in 32 bits, and an image is narrower than 2**31 / _FAR."""
_OUTSIDE = 8.0
"""From here on, all taps of a sample are outside any image."""
_PERIOD = 4
"""Of a reflected image, in the grid's units."""


@corrects("GridSample")
def grid_sample(subject: Subject) -> Rewrite | None:
    """A far coordinate becomes a near one that samples the same value."""
    bounds = subject.bounds(1)
    return None if bounds.is_within(-_FAR, _FAR) else partial(_sampled, bounds)


def _sampled(bounds: Interval, call: Call) -> Tensor:
    given, padding = call[1], call.attribute("padding_mode", "zeros")
    mode = call.attribute("mode", "linear").removeprefix("bi")
    if padding == "reflection":
        grid = given - (given / _PERIOD).apply("Round") * _PERIOD
    else:
        grid = clamp(given, -_OUTSIDE, _OUTSIDE)
    if bounds.is_finite:
        return again(call, call[0], grid)[0]
    # torch takes a NaN for the least coordinate, and is left with NaN weights if it does not clip.
    is_lost = isnan(given) if padding == "border" else ~(abs(given) < math.inf)
    grid = where(is_lost, -1.0 if padding == "reflection" else -_OUTSIDE, grid)
    [result] = again(call, call[0], grid)
    if mode == "nearest" or (mode == "linear" and padding != "zeros"):
        return result
    return result + arrays.unsqueeze(arrays.total(given * 0, -1), 1)


@corrects("Resize")
def resize(subject: Subject) -> Rewrite | None:
    """An infinity with a weight of 0 gives NaN, so each result must have just torch's taps."""
    node = subject.node
    mode, placing = attribute(node, "mode"), attribute(node, "coordinate_transformation_mode")

    def rewrite(call: Call) -> Tensor:
        return interpolated(mode, call[0], _axes(call), placing == "align_corners")

    is_smooth = mode in ("linear", "cubic") and not attribute(node, "antialias")
    is_exposed = is_smooth and subject.bounds().may_be_infinite
    return rewrite if is_exposed and subject.numbers(2) is not None else None


def _axes(call: Call) -> list[Axis]:
    olds, scales = call[0].shape[2:], call.optional(2)
    if scales is None or scales.numel == 0:
        return [(old, new, None) for old, new in zip(olds, call.sizes(3)[2:], strict=True)]
    factors = (Subject(call.node, call.g.context).numbers(2) or [])[2:]
    return [(old, symbols.to_int(old * f), f) for old, f in zip(olds, factors, strict=True)]
