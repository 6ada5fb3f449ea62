"""Reading and writing by index and by mask."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from modelkiln.tensors import arrays
from modelkiln.tensors.errors import NoRule
from modelkiln.tensors.operators import arithmetic
from modelkiln.tensors.operators.creation import copy
from modelkiln.tensors.operators.registry import RULES, rule
from modelkiln.tensors.symbols import Number, product
from modelkiln.tensors.tensor import (
    Operand,
    Size,
    Tensor,
    as_tensor,
    constant,
    emit_many,
    where,
    wrap,
)

Indices = Sequence[Tensor | None]
_MASKS = (torch.bool, torch.uint8)
_REDUCTIONS = {"sum": "add", "add": "add", "mean": "add", "prod": "mul", "multiply": "mul"}
_REDUCTIONS |= {"amax": "max", "amin": "min"}


def true_places(mask: Tensor) -> Tensor:
    """As [rank, count]."""
    if mask.constant is not None:
        return constant(mask.constant.nonzero().T)
    [found] = emit_many("NonZero", [mask.to(torch.bool)], [torch.int64])
    return wrap(found, [mask.rank, None], mask.numel)


@rule("nonzero", "argwhere")
def nonzero(x: Tensor) -> Tensor:
    if not x.rank:
        return arrays.narrow(nonzero(arrays.flat(x)), 1, 0, 0)
    return arrays.transpose(true_places(x))


@rule("nonzero_numpy", "where")
def nonzero_columns(x: Tensor) -> list[Tensor]:
    places = true_places(x if x.rank else arrays.flat(x))
    return [arrays.take(places, 0, axis) for axis in range(places.shape[0])]


def _by_axis(x: Tensor, indices: Indices) -> dict[int, Tensor]:
    """Each mask becomes one vector of positions for each of its axes."""
    columns: list[Tensor | None] = []
    for index in indices:
        if index is not None and index.dtype in _MASKS:
            if not index.rank:
                raise NoRule("it indexes with a mask that has no axes")
            columns += nonzero_columns(index)
        else:
            columns.append(index)
    return {axis: index.to(torch.int64) for axis, index in enumerate(columns) if index is not None}


def _positive(index: Tensor, size: Size) -> Tensor:
    return where(index < 0, index + size, index)


def _merged(x: Tensor, chosen: dict[int, Tensor]) -> tuple[Tensor, Tensor, list[int], int]:
    """`x` with the indexed axes as one, the index into that, the axes' order, and its place."""
    axes = list(chosen)
    others = [axis for axis in range(x.rank) if axis not in chosen]
    # Indexed axes that are apart go to the front.
    place = axes[0] if axes[-1] - axes[0] == len(axes) - 1 else 0
    order = [*others[:place], *axes, *others[place:]]
    index = _positive(chosen[axes[0]], x.shape[axes[0]]) if len(axes) > 1 else chosen[axes[0]]
    for axis in axes[1:]:
        index = index * x.shape[axis] + _positive(chosen[axis], x.shape[axis])
    shape = [x.shape[axis] for axis in others]
    shape.insert(place, product(x.shape[axis] for axis in axes))
    return arrays.reshape(arrays.permute(x, order), shape), index, order, place


@rule("index", "_unsafe_index")
def index(x: Tensor, indices: Indices) -> Tensor:
    merged, places, _, axis = _merged(x, _by_axis(x, indices))
    return arrays.take(merged, axis, places)


@rule("index_put", "_unsafe_index_put", "_index_put_impl")
def index_put(
    x: Tensor, indices: Indices, values: Tensor, accumulate: Number = False, *_: Any
) -> Tensor:
    given = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    first, mask = given[0]
    if len(given) == 1 and mask.dtype in _MASKS and values.numel == 1:
        mask = arrays.reshape(mask, [*mask.shape, *[1] * (x.rank - first - mask.rank)])
        values = arrays.reshape(values, [])
        return where(mask, x + values if accumulate else values, x, x.dtype)
    merged, places, order, axis = _merged(x, _by_axis(x, indices))
    values = copy(arrays.take(merged, axis, places), values)
    values = arrays.reshape(values, merged.resized(axis, places.numel))
    merged = arrays.put(merged, axis, arrays.flat(places), values, "add" if accumulate else "none")
    apart = arrays.reshape(merged, [x.shape[axis] for axis in order])
    return arrays.permute(apart, [order.index(axis) for axis in range(x.rank)])


def _at_least_1d(x: Tensor) -> Tensor:
    return x if x.rank else arrays.flat(x)


@rule("index_select")
def index_select(x: Tensor, dim: Number, index: Tensor) -> Tensor:
    return arrays.take(x, dim, arrays.flat(index)) if x.rank else x


@rule("gather")
def gather(x: Tensor, dim: Number, index: Tensor, sparse_grad: bool = False) -> Tensor:
    return arrays.reshape(arrays.gather(_at_least_1d(x), dim, _at_least_1d(index)), index.shape)


RULES |= {
    "embedding": lambda weight, ids, *_: arrays.take(weight, 0, ids),
    "take": lambda x, places: arrays.take(arrays.flat(x), 0, places),
}


@rule("scatter")
def scatter(
    x: Tensor, dim: Number, index: Tensor, source: Operand, reduce: str | None = None
) -> Tensor:
    index, source = _at_least_1d(index), as_tensor(source, x.dtype)
    for axis in range(source.rank):  # the source may be larger than the index
        source = arrays.narrow(source, axis, 0, index.shape[axis])
    how = "none" if reduce is None else _REDUCTIONS[reduce]
    written = arrays.scatter(_at_least_1d(x), dim, index, arrays.expand(source, index.shape), how)
    return arrays.reshape(written, x.shape)


RULES["scatter_add"] = partial(scatter, reduce="add")


@rule("scatter_reduce")
def scatter_reduce(
    x: Tensor, dim: Number, index: Tensor, source: Tensor, reduce: str, include_self: bool = True
) -> Tensor:
    start = x
    if not include_self:
        limits = (
            (-math.inf, math.inf)
            if x.is_float
            else (torch.iinfo(x.dtype).min, torch.iinfo(x.dtype).max)
        )
        start = scatter(
            x, dim, index, {"amax": limits[0], "amin": limits[1], "prod": 1}.get(reduce, 0)
        )
    result = scatter(start, dim, index, source, reduce)
    if reduce != "mean":
        return result
    counts = scatter(arrays.full(x.shape, int(include_self), x.dtype), dim, index, 1, "add")
    return arithmetic.div(result, arrays.clamp(counts, 1), None if x.is_float else "floor")


def _spread(x: Tensor, dim: Number, index: Tensor) -> Tensor:
    shape = _at_least_1d(x).resized(x.axis(dim), index.numel)
    return arrays.expand(arrays.along(index, x.axis(dim), len(shape)), shape)


@rule("index_add")
def index_add(x: Tensor, dim: Number, index: Tensor, source: Tensor, alpha: Number = 1) -> Tensor:
    return scatter(x, dim, _spread(x, dim, index), source if alpha == 1 else source * alpha, "add")


@rule("index_copy", "index_fill")
def index_copy(x: Tensor, dim: Number, index: Tensor, source: Operand) -> Tensor:
    return scatter(x, dim, _spread(x, dim, index), source)


@rule("index_reduce")
def index_reduce(x: Tensor, dim: Number, index: Tensor, *rest: Any, **options: Any) -> Tensor:
    return scatter_reduce(x, dim, _spread(x, dim, index), *rest, **options)


@rule("put")
def put(x: Tensor, places: Tensor, source: Tensor, accumulate: Number = False) -> Tensor:
    line, places, source = map(arrays.flat, (x, places, source))
    return arrays.reshape(scatter(line, 0, places, source, "add" if accumulate else None), x.shape)


def _scatter_into_view(view: str, x: Tensor, source: Tensor, *arguments: Any) -> Tensor:
    return put(x, RULES[view](arrays.reshape(arrays.arange(x.numel), x.shape), *arguments), source)


for _view in ("slice", "select", "diagonal"):
    RULES[f"{_view}_scatter"] = partial(_scatter_into_view, _view)


@rule("masked_select")
def masked_select(x: Tensor, mask: Tensor) -> Tensor:
    x, mask = map(arrays.flat, arrays.broadcast(x, mask))
    return index(x, [mask])


@rule("masked_scatter")
def masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    x, mask = arrays.broadcast(x, mask)
    places = arrays.reshape(arrays.running_sum(arrays.flat(mask), 0), x.shape)
    return where(mask, arrays.take(arrays.pad(arrays.flat(source), [(1, 0)]), 0, places), x)
