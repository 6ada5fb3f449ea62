"""Searching, counting into bins, and spreading rows by counts."""

from __future__ import annotations

from typing import Any

import torch

from modelkiln.tensors import arrays, symbols
from modelkiln.tensors.operators.indexing import index_reduce, scatter
from modelkiln.tensors.operators.registry import RULES, rule
from modelkiln.tensors.symbols import Number, product
from modelkiln.tensors.tensor import (
    Operand,
    Size,
    Tensor,
    as_tensor,
    binary,
    ints,
    item,
    result_type,
    where,
)

_MOST_EDGES_COUNTED = 64


def _is_below(edge: Tensor, value: Tensor, or_equal: bool) -> Tensor:
    return ~(edge > value if or_equal else edge >= value)


def _bisected(edges: Tensor, values: Tensor, or_equal: bool) -> Tensor:
    """torch's own search, step for step, so that the two agree on unsorted edges too."""
    count = edges.shape[-1]
    low, high = (arrays.full(values.shape, end, torch.int64) for end in (0, count))
    edges = arrays.pad(edges, [(0, 1)])  # a finished search looks one past the end
    for _ in range((arrays.most_of(count) or 2**31).bit_length()):
        middle = binary("Div", low + high, 2)
        edge = (
            arrays.take(edges, 0, middle) if edges.rank == 1 else arrays.gather(edges, -1, middle)
        )
        onward = _is_below(edge, values, or_equal) & (low < high)
        low, high = where(onward, middle + 1, low), where(onward, high, middle)
    return low


@rule("searchsorted")
def searchsorted(
    edges: Tensor,
    values: Operand,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Tensor:
    edges = edges if sorter is None else arrays.gather(edges, -1, sorter)
    dtype, right, fixed = result_type(edges, values), right or side == "right", edges.constant
    edges, values = edges.to(dtype), as_tensor(values, dtype)
    few = fixed is not None and edges.rank == 1 and edges.numel <= _MOST_EDGES_COUNTED
    if fixed is not None and few and (fixed[1:] >= fixed[:-1]).all():
        found = arrays.total(_is_below(edges, arrays.unsqueeze(values, -1), right), -1)
    else:
        found = _bisected(edges, values, right)
    return found.to(torch.int32 if out_int32 else None)


RULES["bucketize"] = lambda values, edges, **options: searchsorted(edges, values, **options)


@rule("histc")
def histc(x: Tensor, bins: Size = 100, low: Number = 0, high: Number = 0) -> Tensor:
    x = arrays.flat(x)
    start, end = as_tensor(low, x.dtype), as_tensor(high, x.dtype)
    if symbols.equal(low, high):  # the data's own range
        if x.numel != 0:
            start, end = (arrays.reduce(op, x, None) for op in ("ReduceMin", "ReduceMax"))
        margin = start.equals(end).to(x.dtype)
        start, end = start - margin, end + margin
    inside = (x >= start) & (x <= end)
    places = where(inside, (x - start) * bins / (end - start), 0.0).to(torch.int64)
    counts = arrays.full([bins], 0, x.dtype)
    return arrays.scatter(counts, 0, arrays.clamp(places, None, bins - 1), inside, "add")


def _owners(ends: Tensor, count: Size) -> Tensor:
    """For each of `count` positions, how many of the ascending `ends` are at or before it."""
    marks = arrays.scatter(
        arrays.full([count + 1], 0, torch.int64),
        0,
        ends,
        arrays.full(ends.shape, 1, torch.int64),
        "add",
    )
    return arrays.narrow(arrays.running_sum(marks, 0), 0, 0, count)


@rule("repeat_interleave.Tensor")
def repeated_places(counts: Tensor, output_size: Size = None) -> Tensor:
    total = (
        symbols.maximum(item(arrays.total(counts, 0)), 0) if output_size is None else output_size
    )
    return _owners(arrays.running_sum(counts, 0), total)


@rule("repeat_interleave")
def repeat_interleave(
    x: Tensor, counts: Operand, dim: Number = None, output_size: Size = None
) -> Tensor:
    x, axis = (arrays.flat(x), 0) if dim is None else (x, x.axis(dim))
    if isinstance(counts, Tensor) and counts.numel != 1:
        counts = arrays.expand(counts, [x.shape[axis]])
        return arrays.take(x, axis, repeated_places(counts, output_size))
    count = item(counts) if isinstance(counts, Tensor) else counts
    apart = arrays.unsqueeze(x, axis + 1)
    repeated = arrays.expand(apart, apart.resized(axis + 1, count))
    return arrays.reshape(repeated, x.resized(axis, x.shape[axis] * count))


@rule("one_hot")
def one_hot(labels: Tensor, classes: Size = -1) -> Tensor:
    if classes == -1:
        classes = item(arrays.reduce("ReduceMax", labels, None)) + 1
    return arrays.unsqueeze(labels, -1).equals(arrays.arange(classes)).to(torch.int64)


@rule("bincount")
def bincount(labels: Tensor, weights: Tensor | None = None, minlength: Size = 0) -> Tensor:
    largest = item(
        arrays.reduce("ReduceMax", arrays.pad(labels.to(torch.int64), [(0, 1)], -1), None)
    )
    if weights is not None and weights.dtype != torch.float32:
        weights = weights.to(torch.float64)
    dtype = torch.int64 if weights is None else weights.dtype
    empty = arrays.full([symbols.maximum(largest + 1, minlength)], 0, dtype)
    return scatter(empty, 0, labels, 1 if weights is None else weights, "add")


@rule("embedding_bag.padding_idx")
def padded_embedding_bag(weight: Tensor, *others: Any) -> tuple[Any, ...]:
    """This overload counts a negative padding index from the end. To the others it means none."""
    padding: Any = None if others[-1] is None else others[-1] % weight.shape[0]
    return embedding_bag(weight, *[*others[:-1], padding])


@rule("embedding_bag", "_embedding_bag", "_embedding_bag_forward_only")
def embedding_bag(
    weight: Tensor,
    ids: Tensor,
    offsets: Tensor,
    _scale_gradients: bool = False,
    mode: int = 0,
    _sparse: bool = False,
    gains: Tensor | None = None,
    include_last_offset: bool = False,
    padding: int | None = None,
) -> tuple[Any, ...]:
    bags, rows = offsets.shape[0] - include_last_offset, arrays.take(weight, 0, ids)
    owners = _owners(offsets.to(torch.int64), ids.shape[0]) - 1
    if padding is not None and padding >= 0:
        owners = where(ids.equals(padding), bags, owners)  # a spare bag, dropped below
    rows = rows if gains is None else rows * arrays.unsqueeze(gains, 1)
    empty = arrays.full([bags + 1, weight.shape[1]], 0, weight.dtype)
    pooled = index_reduce(empty, 0, owners, rows, ("sum", "mean", "amax")[mode], include_self=False)
    return arrays.narrow(pooled, 0, 0, bags), None, None, None  # the rest serve gradients


@rule("nonzero_static")
def nonzero_static(x: Tensor, size: Size, fill_value: Number = -1) -> Tensor:
    """The k-th true element is where the running count of them first reaches k."""
    counts = arrays.running_sum(arrays.flat(x).to(torch.bool), 0)
    places = arrays.unsqueeze(_bisected(counts, arrays.arange(size), True), 1)
    steps = ints([symbols.maximum(product(x.shape[axis + 1 :]), 1) for axis in range(x.rank)])
    sizes = ints([symbols.maximum(length, 1) for length in x.shape])
    return where(places < x.numel, binary("Mod", binary("Div", places, steps), sizes), fill_value)
