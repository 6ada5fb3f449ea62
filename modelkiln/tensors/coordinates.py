"""Where ONNX's Resize reads its input, for symbolic tensors and for torch's alike.

torch's own interpolation multiplies by a step where ONNX divides by a scale, and rounds in another
way, so operators/resizing.py has that.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch

from modelkiln.tensors import symbols
from modelkiln.tensors.tensor import Size, scalar, where

T = TypeVar("T", bound=Any)
PLACINGS = (
    "asymmetric",
    "align_corners",
    "half_pixel",
    "pytorch_half_pixel",
    "half_pixel_symmetric",
)
"""The values of `coordinate_transformation_mode` that need no region."""
ROUNDINGS = {
    "round_prefer_floor": (-0.5, "Ceil"),
    "round_prefer_ceil": (0.5, "Floor"),
    "floor": (0.0, "Floor"),
    "ceil": (0.0, "Ceil"),
}
"""For each `nearest_mode`: what is added to a coordinate, and the operator that then rounds it."""
OPEN_TIES = (
    "with its symmetric coordinate mode, two pixels are equally near at some sizes of the range"
)


class Arithmetic(NamedTuple):
    """What a kind of tensor lacks an operator for."""

    number: Callable[[Size], Any]
    """Makes a size a float32 tensor."""
    maximum: Callable[[Size, Size], Size]
    if_several: Callable[[Size, Any], Any]
    """Gives the tensor if the size is more than 1, and otherwise zeros."""


SYMBOLIC = Arithmetic(
    lambda size: scalar(size, torch.float32),
    symbols.maximum,
    lambda size, x: where(scalar(size > 1), x, 0.0),
)


def has_open_ties(placing: str, factor: float | None, *, is_fixed: bool) -> bool:
    """Whether the nearest pixel may be another than ONNX Runtime's, at a size that no test meets.

    A symmetric placing has exact ties, which ONNX Runtime breaks in float64. `factor` is the scale,
    if that is a constant.
    """
    is_whole = factor is not None and factor % 1 == 0
    return placing == "half_pixel_symmetric" and not (is_fixed or is_whole)


def sources(
    placing: str, places: T, old: Size, new: Size, scale: T, using: Arithmetic = SYMBOLIC
) -> T:
    """Where each new pixel lies among the old ones. `places` has the floats 0, 1, 2 and so on."""
    number = using.number
    if placing == "asymmetric":
        places = places / scale
    elif placing == "align_corners":
        places = places * number(old - 1) / number(using.maximum(new - 1, 1))
    else:
        places = (places + 0.5) / scale - 0.5
    if placing == "half_pixel_symmetric":
        places = number(old) / 2 * (1 - number(new) / (scale * number(old))) + places
    elif placing == "pytorch_half_pixel":
        places = using.if_several(new, places)
    return places
