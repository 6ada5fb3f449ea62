"""Combines the updates that land on each place of a scatter, without scattering them."""

from __future__ import annotations

import math

import torch

from modelkiln.repairs.lifted import Call
from modelkiln.tensors import arrays
from modelkiln.tensors.iteration import repeat
from modelkiln.tensors.operators.sorting import sort
from modelkiln.tensors.symbols import Number
from modelkiln.tensors.tensor import Size, Tensor, binary, constant, scalar, where

MOST_PAIRS = 2**22
"""Up to this many, each update is compared with each place, which one kernel can do."""
_REDUCERS = {"Add": "ReduceSum", "Mul": "ReduceProd", "Max": "ReduceMax", "Min": "ReduceMin"}


def targets(call: Call, axis: int, size: Size) -> Tensor:
    """The indices of a ScatterElements, as a vector if they only vary along its axis."""
    index, maker = call[1], call.input(1).producer()
    if maker is not None and maker.op_type == "Expand" and (narrow := maker.inputs[0]):
        line = call.lift(narrow)
        shape = [*[1] * (index.rank - line.rank), *line.shape]
        if all(length == 1 for other, length in enumerate(shape) if other != axis):
            index = arrays.expand(arrays.flat(line), [index.shape[axis]])
    elif index.constant is not None and index.numel:
        rows = index.constant.movedim(axis, -1).reshape(-1, index.shape[axis])
        index = constant(rows[0]) if (rows == rows[0]).all() else index
    return from_start(index.to(torch.int64), size)


def from_start(index: Tensor, size: Size) -> Tensor:
    if index.constant is not None and arrays.is_static(size):
        return constant(torch.where(index.constant < 0, index.constant + size, index.constant))
    return where(index < 0, index + size, index)


def neutral(op: str, dtype: torch.dtype) -> Number:
    if op in ("Add", "Mul"):
        return int(op == "Mul")
    if dtype.is_floating_point:
        return -math.inf if op == "Max" else math.inf
    return torch.iinfo(dtype).min if op == "Max" else torch.iinfo(dtype).max


def pick(x: Tensor, axis: int, index: Tensor) -> Tensor:
    return arrays.take(x, axis, index) if index.rank == 1 else arrays.gather(x, axis, index)


def spread(x: Tensor, axis: int, rank: int) -> Tensor:
    return arrays.along(x, axis, rank) if x.rank == 1 else x


def one_more(x: Tensor, axis: int, value: Number) -> Tensor:
    """With a last element along the axis, so that it is never empty."""
    filler = constant(torch.tensor(value, dtype=x.dtype)) if arrays.is_static(value) else None
    shape = [*x.shape[:axis], 1, *x.shape[axis + 1 :]]
    if x.constant is not None and filler is not None and filler.constant is not None:
        return arrays.cat([x, constant(filler.constant.expand(shape))], axis)
    return arrays.cat([x, arrays.full(shape, value if filler is None else filler, x.dtype)], axis)


def grown(x: Tensor, like: Tensor, value: Number) -> Tensor:
    """A scatter's indices may cover only a corner of its data."""
    for axis, (size, wanted) in enumerate(zip(x.shape, like.shape, strict=True)):
        if size != wanted:
            shape = [*x.shape[:axis], wanted - size, *x.shape[axis + 1 :]]
            x = arrays.cat([x, arrays.full(shape, value, x.dtype)], axis)
    return x


def totals(op: str, index: Tensor, updates: Tensor, axis: int, size: Size, few: bool) -> Tensor:
    """`updates` with `size` places along the axis. `index` has its shape, or is a vector."""
    own, nothing = (0 if index.rank == 1 else axis), neutral(op, updates.dtype)
    index, updates = one_more(index, own, size), one_more(updates, axis, nothing)
    if few and updates.dtype != torch.int64:  # runtimes reduce int64 through floats
        places = arrays.along(arrays.arange(size), axis, updates.rank + 1)
        index = index if index.rank == 1 else arrays.unsqueeze(index, axis)
        hits = spread(index, axis + 1, updates.rank + 1).equals(places)
        chosen = where(hits, arrays.unsqueeze(updates, axis), nothing, updates.dtype)
        return arrays.reduce(_REDUCERS[op], chosen, axis + 1)
    keys, order, steps = _sorted(index, own, size)
    count = keys.shape[own]
    places = arrays.arange(count)

    def double(iteration: Tensor, sums: Tensor) -> list[Tensor]:
        earlier = places - arrays.take(_powers(), 0, iteration)
        inside = arrays.clamp(earlier, 0)
        joins = arrays.take(keys, own, inside).equals(keys) & spread(earlier >= 0, own, keys.rank)
        joined = binary(op, arrays.take(sums, axis, inside), sums)
        return [where(spread(joins, axis, sums.rank), joined, sums)]

    [sums] = repeat(steps, [pick(updates, axis, order)], double)
    # The end of each run notes its place at its target, and each of the others at a spare slot.
    is_end = ~arrays.take(keys, own, arrays.clamp(places + 1, None, count - 1)).equals(keys)
    places = arrays.expand(spread(places, own, keys.rank), keys.shape)
    shape = [*keys.shape[:own], size + count, *keys.shape[own + 1 :]]
    slots = where(is_end, keys, places + size)
    ends = arrays.scatter(arrays.full(shape, -1, torch.int64), own, slots, places)
    ends = arrays.narrow(ends, own, 0, size)
    found = pick(sums, axis, arrays.clamp(ends, 0))
    return where(spread(ends >= 0, axis, sums.rank), found, nothing, sums.dtype)


def _powers() -> Tensor:
    return constant(2 ** torch.arange(31))


def _sorted(index: Tensor, axis: int, size: Size) -> tuple[Tensor, Tensor, Tensor | int]:
    """The targets in order, that order, and how many doublings cover a run of equal ones."""
    if index.constant is not None:
        known, places = index.constant.sort(dim=axis, stable=True)
        longest = int(known.unique(return_counts=True)[1].max()) if known.numel() else 1
        return constant(known), constant(places), (longest - 1).bit_length()
    keys, order = sort(arrays.clamp(index, 0, size).to(torch.int32), axis)
    if arrays.is_static(count := index.shape[axis]):
        return keys.to(torch.int64), order, (count - 1).bit_length()
    return keys.to(torch.int64), order, arrays.total(_powers() < scalar(count), 0)


def are_few(call: Call, places: int | None) -> bool:
    updates = call.g.sizes.elements(call.input(2))
    return places is not None and updates is not None and places * updates <= MOST_PAIRS
