"""Fills test inputs with the kinds of values that people send, which noise alone lacks."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np

from modelkiln.contracts.domain import PIXELS, ValueRange
from modelkiln.contracts.inputs import Input
from modelkiln.graph.feeds import Array

Scale = Literal[
    "unit", "0 to 1", "0 to 255", "offset", "negative offset", "far offset", "quiet", "loud",
    "negative",
]  # fmt: skip
Texture = Literal[
    "noise", "padding", "regions", "zeros", "tones", "ends", "repeats", "steps", "constant",
    "lowest", "highest", "all zero", "spike", "ramp", "columns", "boxes",
]  # fmt: skip
SCALES: tuple[Scale, ...] = get_args(Scale)
TEXTURES: tuple[Texture, ...] = get_args(Texture)

Rng = np.random.Generator
_NOISE_SPAN = 4
"""Standard deviations, for noise that is drawn between two bounds."""
_FEW_INTEGERS = 2**17
_OF_BOUNDS: dict[Scale, tuple[float, float]] = {
    "negative": (0, 0.5),
    "0 to 1": (0.5, 1),
    "negative offset": (0, 0.05),
    "offset": (0.6, 0.7),
    "far offset": (0.996, 1),
}


@dataclass(frozen=True)
class Pattern:
    """How large the values are, and how they are laid out."""

    scale: Scale = "unit"
    texture: Texture = "noise"


NOISE = Pattern()


def values(
    item: Input, within: ValueRange, shape: list[int], pattern: Pattern, rng: Rng, layout: int
) -> Array:
    """Inputs that share a `layout` are padded alike, as ids and their mask are."""
    if within.axis is not None:
        rest = [1 if axis == within.axis else size for axis, size in enumerate(shape)]
        columns = [values(item, own, rest, pattern, rng, layout) for own in within.of_columns()]
        return np.concatenate(columns, within.axis)
    is_float = "float" in item.element_type
    low, high, is_normal = (_floats if is_float else _integers)(within, pattern.scale, rng)

    def noise(size: list[int]) -> Array:
        if not is_float:
            return np.asarray(rng.integers(int(low), int(high), size, endpoint=True))
        if is_normal:
            draws = np.asarray(rng.standard_normal(size, np.float32))
            return np.asarray((low + high) / 2 + draws * (high - low) / (2 * _NOISE_SPAN))
        return np.asarray(low + (high - low) * rng.random(size))

    if not math.prod(shape):
        return np.zeros(shape, item.array_type)
    if pattern.texture == "columns" and shape:
        array = _columns(item, within, shape, rng)
    else:
        array = _textured(pattern.texture, noise, shape, (low, high), within, rng, layout)
    if is_float and pattern.scale == "0 to 255" and pattern.texture != "noise" and high - low > 16:
        array = np.round(array)
    return np.asarray(np.clip(array, within.low, within.high), item.array_type)


def clipped(array: Array, within: ValueRange) -> Array:
    if within.axis is None:
        return np.asarray(np.clip(array, within.low, within.high))
    lows, highs = np.array(within.columns).T.reshape(2, -1, *[1] * (array.ndim - 1 - within.axis))
    return np.asarray(np.clip(array, lows, highs))


def _floats(within: ValueRange, scale: Scale, rng: Rng) -> tuple[float, float, bool]:
    """The span to draw from, and whether the draws are normal and not uniform."""
    low, high = within.low, within.high
    if within.basis == "default":
        centre, spread = {
            "offset": (rng.uniform(8, 24), 1),
            "negative offset": (-rng.uniform(16, 24), 1),
            "far offset": (high * rng.uniform(0.9, 0.98), rng.uniform(0.3, 1)),
            "quiet": (0, 10 ** rng.uniform(-4, -1.5)),
            "loud": (0, rng.uniform(4, 40)),
        }.get(scale, (0, 1))
        even = {"0 to 1": (0, 1), "0 to 255": (0, PIXELS), "negative": (-3, 0)}
        if scale in even:
            return *even[scale], False
        return centre - _NOISE_SPAN * spread, centre + _NOISE_SPAN * spread, True
    if scale == "quiet":
        centre, reach = min(max(0, low), high), (high - low) * 10 ** rng.uniform(-4, -1.5)
        return max(low, centre - reach), min(high, centre + reach), False
    start, end = _OF_BOUNDS.get(scale, (0, 1))
    return low + (high - low) * start, low + (high - low) * end, False


def _integers(within: ValueRange, scale: Scale, rng: Rng) -> tuple[int, int, bool]:
    low, high = int(within.low), int(within.high)
    if high - low <= 2:  # none is left out: a mask of all zeros is not what 0 to 1 asks for
        return low, high, False
    small = {"quiet": (0, 1), "0 to 1": (0, 9), "0 to 255": (0, PIXELS), "negative": (-9, 9)}
    if within.basis != "spec" and high - low > _FEW_INTEGERS:
        middle = 2 ** int(rng.integers(10, 25))
        small |= {"unit": (0, 9), "offset": (0, middle), "negative offset": (-middle, 0)}
    if scale in small and max(low, small[scale][0]) < min(high, small[scale][1]):
        return max(low, small[scale][0]), min(high, small[scale][1]), False
    start, end = _OF_BOUNDS.get(scale, (0, 1))
    return low + int((high - low) * start), high - int((high - low) * (1 - end)), False


def _textured(
    texture: Texture,
    noise: Callable[[list[int]], Array],
    shape: list[int],
    span: tuple[float, float],
    within: ValueRange,
    rng: Rng,
    layout: int,
) -> Array:
    array, (low, high) = noise(shape), span
    is_mask = (within.low, within.high) == (0, 1) and array.dtype.kind != "f"
    ends = span if within.basis == "default" else (within.low, within.high)
    match texture:
        case "padding":
            return np.where(unpadded(shape, layout), 1 if is_mask else array, 0)
        case "regions":
            blocks = [int(rng.integers(1, max(size // 2, 1) + 1)) for size in shape]
            coarse = [-(-size // block) for size, block in zip(shape, blocks, strict=True)]
            at = np.ix_(*(np.arange(n) // block for n, block in zip(shape, blocks, strict=True)))
            is_flat = np.asarray(rng.random(coarse) < 0.7)[at] | is_mask
            return np.where(is_flat, noise(coarse)[at], array)
        case "zeros":
            return np.where(rng.random(shape) < rng.uniform(0.3, 0.9), 0, array)
        case "tones" | "ramp" if shape:
            axis = int(np.argmax(shape[::-1]) + 1) * -1
            lines = [1 if index - len(shape) == axis else size for index, size in enumerate(shape)]
            time = np.arange(shape[axis]).reshape(-1, *[1] * (-1 - axis))
            if texture == "ramp":
                share = np.broadcast_to(time / max(shape[axis] - 1, 1), shape)
            else:
                rates = 10 ** rng.uniform(-2, 0.3, lines)
                share = 0.5 + 0.5 * np.sin(time * rates + rng.uniform(0, 2 * math.pi, lines))
            return _like(array, low + (high - low) * share)
        case "ends":
            return np.where(rng.random(shape) < 0.5, *ends)
        case "repeats" if shape:
            axis = int(rng.integers(len(shape)))
            return np.asarray(array.take(rng.integers(0, -(-shape[axis] // 3), shape[axis]), axis))
        case "steps" if array.dtype.kind == "f" and high > low:
            step = min(rng.choice([0.5, 1]), 2.0 ** math.floor(math.log2((high - low) / 4)))
            return np.asarray(np.round(array / step) * step)
        case "constant":
            return np.full(shape, noise([]))
        case "lowest" | "highest":
            return np.full(shape, ends[texture == "highest"])
        case "all zero":
            return np.zeros_like(array)
        case "spike":
            peak = within.high if rng.random() < 0.7 else within.low
            array.flat[rng.integers(array.size)] = peak
        case "boxes" if shape and shape[-1] >= 4:
            corners = array[..., -4:] if shape[-1] == 5 else array[..., :4]
            corners[:] = np.sort(corners.reshape(*shape[:-1], 2, 2), -2).reshape(corners.shape)
            array[..., 0] *= shape[-1] != 5  # a region's first column is the index of its image
    return array


def _like(array: Array, floats: Array) -> Array:
    return floats if array.dtype.kind == "f" else np.round(floats)


def _columns(item: Input, within: ValueRange, shape: list[int], rng: Rng) -> Array:
    """Each column has a scale of its own, as the features of a table have."""
    scales = rng.choice(len(SCALES), 3)
    draws = [values(item, within, shape, Pattern(SCALES[index]), rng, 0) for index in scales]
    return np.asarray(np.choose(rng.integers(0, len(draws), shape[-1]), draws))


def unpadded(shape: list[int], layout: int, *, may_be_empty: bool = True) -> Array:
    """True for a prefix of each row, along the axis that is likeliest to be a sequence."""
    if not shape:
        return np.ones([], bool)
    rng = np.random.default_rng(layout)
    takes_last = rng.random() < 0.5 or len(shape) != 3
    axis = len(shape) - 1 if takes_last and shape[-1] > 1 else min(1, len(shape) - 1)
    rows = shape[0] if axis else 1
    lengths = np.ceil(rng.uniform(0.1, 0.9, rows) * shape[axis])
    if may_be_empty and rows > 1:  # one row or more is full, has one item, or has none
        edges = rng.permutation([shape[axis], 1, 0])[: rows - 1]
        lengths[rows - len(edges) :] = edges
    places = np.arange(shape[axis]).reshape(-1, *[1] * (len(shape) - 1 - axis))
    return np.broadcast_to(places < lengths.reshape(-1, *[1] * (len(shape) - 1)), shape)
