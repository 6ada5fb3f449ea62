"""Sampling at far or infinite coordinates, and resizing what may be infinite."""

from __future__ import annotations

from modelkiln.graph.bounds import Interval
from modelkiln.numerics.registry import Rewrite, Subject, again, corrects
from modelkiln.repairs.lifted import Call, attribute
from modelkiln.tensors import arrays, symbols
from modelkiln.tensors.operators.arithmetic import clamp, isnan
from modelkiln.tensors.operators.resizing import Axis, interpolated, sampled
from modelkiln.tensors.tensor import Tensor, where

_PADDINGS = ("zeros", "border", "reflection")
_FAR = 1e4
"""Runtimes hold a pixel's position in 32 bits, and an image is narrower than 2**31 / _FAR."""
_OUTSIDE = 8.0
"""From here on, all taps of a sample are outside any image."""
_PERIOD = 4
"""Of a reflected image, in the grid's units."""


@corrects("GridSample")
def grid_sample(subject: Subject) -> Rewrite | None:
    """A far coordinate becomes a near one that samples the same value.

    An infinity with a weight of 0 gives NaN, so an image that may hold one gets just torch's taps.
    """
    node, places = subject.node, subject.bounds(1)
    mode = attribute(node, "mode", "linear").removeprefix("bi")
    padding = attribute(node, "padding_mode", "zeros")
    by_taps = mode == "linear" and subject.bounds().may_be_infinite
    is_near = places.is_within(-_FAR, _FAR)

    def rewrite(call: Call) -> Tensor:
        x, grid = call[0], call[1] if is_near else _near(call[1], padding, places)
        if by_taps:
            corners = bool(call.attribute("align_corners"))
            result = sampled(x, grid, 0, _PADDINGS.index(padding), corners)
        else:
            [result] = again(call, x, grid)
        if places.is_finite or mode == "nearest" or (mode == "linear" and padding != "zeros"):
            return result
        # torch is left with weights of NaN where it has not clipped such a coordinate.
        return result + arrays.unsqueeze(arrays.total(call[1] * 0, -1), 1)

    return None if is_near and not by_taps else rewrite


def _near(given: Tensor, padding: str, bounds: Interval) -> Tensor:
    if padding == "reflection":
        grid = given - (given / _PERIOD).apply("Round") * _PERIOD
    else:
        grid = clamp(given, -_OUTSIDE, _OUTSIDE)
    if bounds.is_finite:
        return grid
    is_lost = isnan(grid if padding == "reflection" else given)  # torch takes the least coordinate
    return where(is_lost, -1.0 if padding == "reflection" else -_OUTSIDE, grid)


@corrects("Resize")
def resize(subject: Subject) -> Rewrite | None:
    """An image that may hold an infinity gets just torch's taps here too."""
    node = subject.node
    mode, placing = attribute(node, "mode"), attribute(node, "coordinate_transformation_mode")

    def rewrite(call: Call) -> Tensor:
        return interpolated(mode, call[0], _axes(call), placing == "align_corners")

    is_smooth = mode in ("linear", "cubic") and not attribute(node, "antialias")
    is_exposed = is_smooth and placing is not None and subject.bounds().may_be_infinite
    return rewrite if is_exposed and subject.numbers(2) is not None else None


def _axes(call: Call) -> list[Axis]:
    olds, scales = call[0].shape[2:], call.optional(2)
    if scales is None or scales.numel == 0:
        return [(old, new, None) for old, new in zip(olds, call.sizes(3)[2:], strict=True)]
    factors = (Subject(call.node, call.g.context).numbers(2) or [])[2:]
    return [(old, symbols.to_int(old * f), f) for old, f in zip(olds, factors, strict=True)]
