"""Sorting, selection by order, and distinct values."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import torch

from modelkiln.tensors import arrays, symbols
from modelkiln.tensors.errors import NoRule
from modelkiln.tensors.operators.arithmetic import isnan
from modelkiln.tensors.operators.bins import searchsorted
from modelkiln.tensors.operators.indexing import true_places
from modelkiln.tensors.operators.reductions import position
from modelkiln.tensors.operators.registry import RULES, rule
from modelkiln.tensors.symbols import Number
from modelkiln.tensors.tensor import (
    Operand,
    Size,
    Tensor,
    as_tensor,
    binary,
    emit_many,
    ints,
    scalar,
    where,
    wrap,
)

Pair = tuple[Tensor, Tensor]


@rule("topk")
def topk(
    x: Tensor, count: Size, dim: Number = -1, largest: Number = True, _sorted: Number = True
) -> Pair:
    if not x.rank:
        return x, scalar(0)
    axis, wide = x.axis(dim), x.widened()
    values, places = emit_many(
        "TopK",
        [wide, ints([count])],
        [wide.dtype, torch.int64],
        axis=axis,
        largest=int(bool(largest)),
    )
    return wrap(values, x.resized(axis, count)).to(x.dtype), wrap(places, x.resized(axis, count))


@rule("sort")
def sort(x: Tensor, dim: Number = -1, descending: Number = False, stable: Any = None) -> Pair:
    return topk(x, x.shape[x.axis(dim)] if x.rank else 1, dim, descending)


RULES["argsort"] = lambda *arguments, **options: sort(*arguments, **options)[1]


@rule("kthvalue")
def kthvalue(x: Tensor, k: Size, dim: Number = -1, keepdim: Number = False) -> Pair:
    if not x.rank:
        return x, scalar(0)
    place = ints([k - 1]) if keepdim else scalar(k - 1)
    values, places = sort(x, dim)
    return arrays.take(values, dim, place), arrays.take(places, dim, place)


@rule("median.dim")
def median_along(x: Tensor, dim: Number, keepdim: Number = False) -> Pair:
    """Of an even count, torch takes the lower of the middle two. The first NaN beats them."""
    middle = (x.shape[x.axis(dim)] + 1) // 2 if x.rank else 1
    if not x.is_float or not x.rank:
        return kthvalue(x, middle, dim, keepdim)
    size = x.shape[axis := x.axis(dim)]
    places = where(isnan(x), arrays.along(arrays.arange(size), axis, x.rank), size)
    first = arrays.reduce("ReduceMin", places, axis, True)
    return _picked(x, dim, where(first < size, first, kthvalue(x, middle, dim, True)[1]), keepdim)


@rule("nanmedian.dim")
def nanmedian_along(x: Tensor, dim: Number, keepdim: Number = False) -> Pair:
    if not x.is_float or not x.rank:
        return median_along(x, dim, keepdim)
    _, order = sort(where(isnan(x), math.inf, x), dim)
    middle = binary("Div", arrays.clamp(arrays.total(~isnan(x), dim, True) - 1, 0), 2)
    return _picked(x, dim, arrays.gather(order, dim, middle), keepdim)


RULES["median"] = lambda x: median_along(arrays.flat(x), 0)[0]
RULES["nanmedian"] = lambda x: nanmedian_along(arrays.flat(x), 0)[0]


def _quantile(
    skips_nan: bool,
    x: Tensor,
    q: Operand,
    dim: Number = None,
    keepdim: Number = False,
    interpolation: str = "linear",
) -> Tensor:
    q, axes = as_tensor(q, x.dtype), arrays.axes_of(x, dim)
    rows = arrays.flat(x) if dim is None or not x.rank else arrays.move(x, dim, -1)
    count = arrays.total(~isnan(rows), -1, True)
    ordered, _ = sort(where(isnan(rows), math.inf, rows))
    places = arrays.flat(q) * arrays.clamp(count - 1, 0)
    if rounding := {"lower": "Floor", "higher": "Ceil", "nearest": "Round"}.get(interpolation):
        result = arrays.gather(ordered, -1, places.apply(rounding))
    else:
        below, above = (arrays.gather(ordered, -1, places.apply(op)) for op in ("Floor", "Ceil"))
        weight = (
            places - places.apply("Floor") if interpolation == "linear" else scalar(0.5, x.dtype)
        )
        gap = above - below
        result = where(weight < 0.5, below + weight * gap, above - gap * (1 - weight))
    result = where(count < (1 if skips_nan else rows.shape[-1]), math.nan, result)
    shape = [1 if a in axes else size for a, size in enumerate(x.shape) if keepdim or a not in axes]
    return arrays.reshape(arrays.move(result, -1, 0), [*q.shape, *shape])


RULES |= {"quantile": partial(_quantile, False), "nanquantile": partial(_quantile, True)}


def _picked(x: Tensor, dim: Number, places: Tensor, keepdim: Number) -> Pair:
    axes = [] if keepdim else [x.axis(dim)]
    return arrays.squeeze(arrays.gather(x, dim, places), axes), arrays.squeeze(places, axes)


@rule("mode")
def mode(x: Tensor, dim: Number = -1, keepdim: Number = False) -> Pair:
    """The least of the commonest values. Where it occurs is open, and this gives the last place."""
    if not x.rank:
        return x, scalar(0)
    values, order = sort(arrays.move(x, dim, -1))
    so_far = arrays.arange(values.shape[-1]) - searchsorted(values, values)
    places = arrays.gather(order, -1, position("ArgMax", so_far, -1, True))
    return _picked(x, dim, arrays.move(places, -1, dim), keepdim)


def _unique(x: Tensor, axis: int) -> tuple[Tensor, Tensor, Tensor]:
    wide = x.to(torch.int64) if not x.is_float else x
    values, _, inverse, counts = emit_many(
        "Unique", [wide], [wide.dtype, *[torch.int64] * 3], axis=axis
    )
    distinct = wrap(values, x.resized(axis, None), x.shape[axis])
    return (
        distinct.to(x.dtype),
        wrap(inverse, [x.shape[axis]]),
        wrap(counts, [distinct.shape[axis]]),
    )


@rule("_unique2")
def unique(x: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    values, inverse, counts = _unique(arrays.flat(x), 0)
    return values, arrays.reshape(inverse, x.shape), counts


RULES["_unique"] = lambda x, *_: unique(x)[:2]
RULES["unique_dim"] = lambda x, dim, *_: _unique(x, x.axis(dim))


@rule("unique_consecutive")
def unique_consecutive(
    x: Tensor, _inverse: Any, _counts: Any, dim: Number = None
) -> tuple[Tensor, ...]:
    if dim is not None and x.rank > 1:
        raise NoRule("it compares whole slices")
    line, count = arrays.flat(x), x.numel
    places = arrays.arange(count)
    is_new = ~line.equals(arrays.take(line, 0, arrays.clamp(places - 1, 0))) | places.equals(0)
    starts = arrays.take(true_places(is_new), 0, 0)
    ends = arrays.narrow(arrays.cat([starts, ints([count])]), 0, 1, starts.shape[0])
    inverse = arrays.reshape(arrays.running_sum(is_new, 0) - 1, x.shape)
    return arrays.take(line, 0, starts), inverse, ends - starts


@rule("isin")
def isin(x: Any, among: Any, assume_unique: bool = False, invert: bool = False) -> Tensor:
    x, among = (scalar(value) if symbols.is_number(value) else value for value in (x, among))
    found = arrays.total(arrays.unsqueeze(x, -1).equals(arrays.flat(among)), -1) > 0
    return ~found if invert else found
