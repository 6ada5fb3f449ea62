"""Gathering, scattering, sorting and selecting."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from modelkiln.targets.executorch.translation.call import Call, rule
from modelkiln.targets.executorch.translation.ranges import bounds_of, holds, least
from modelkiln.targets.executorch.translation.rules.shapes import narrowed, now_if_fixed, selected
from modelkiln.targets.executorch.translation.values import (
    Constant,
    Size,
    Untranslatable,
    cast,
    is_fixed,
    plain,
    shape_of,
)


def _positions(call: Call, total: Size) -> Tensor:
    """The second operand, counted from the start of an axis, as the kernels need it."""
    if (known := call.constant(1)) is not None and (is_fixed(total) or (known >= 0).all()):
        return Constant((known % total if (known < 0).any() else known).astype("int64")).tensor
    return _from_the_start(cast(call[1], torch.int64), total)


def _from_the_start(at: Tensor, total: Size) -> Tensor:
    return torch.where(at < 0, at + total, at)


def picked(x: Tensor, axis: int, at: Tensor) -> Tensor:
    axis %= x.ndim
    if at.ndim == 1:
        return selected(x, axis, at)
    rows = selected(x, axis, at.reshape(at.numel()))
    return rows.reshape([*x.shape[:axis], *at.shape, *x.shape[axis + 1 :]])


@rule("Gather")
def gather(call: Call) -> Tensor:
    x, axis, known = call[0], call.attribute("axis"), call.constant(1)
    total = plain(x.shape[axis])
    if known is not None and not known.ndim and holds(total > max(at := int(known), -1 - at)):
        return x.select(axis, at)
    return picked(x, axis, _positions(call, total))


@rule("GatherElements")
def gather_elements(call: Call) -> Tensor:
    x, axis = call[0], call.attribute("axis")
    return torch.gather(x, axis, _positions(call, plain(x.shape[axis])))


def _as_rows(x: Tensor, indices: Tensor, batch: int = 0) -> tuple[Tensor, Tensor]:
    """The indexed axes as one, and the positions on it."""
    sizes, depth = shape_of(x), batch + plain(indices.shape[-1])
    if not is_fixed(depth):
        raise Untranslatable("the number of axes that it indexes is not fixed")
    at = None
    if batch:
        at = torch.arange(math.prod(sizes[:batch]))
        at = at.reshape([*sizes[:batch], *[1] * (indices.ndim - 1 - batch)])
    for column, total in enumerate(sizes[batch:depth]):
        along = _from_the_start(indices.select(-1, column), total)
        at = along if at is None else at * total + along
    assert at is not None
    return x.reshape([math.prod(sizes[:depth]), *sizes[depth:]]), at


@rule("GatherND")
def gather_nd(call: Call) -> Tensor:
    rows, at = _as_rows(call[0], call[1], call.attribute("batch_dims"))
    return picked(rows, 0, at)


def _adds(call: Call) -> bool:
    if (reduction := call.attribute("reduction")) not in ("none", "add"):
        raise Untranslatable(f"it has no scatter with the reduction {reduction}")
    return bool(reduction == "add")


@rule("ScatterND")
def scatter_nd(call: Call) -> Tensor:
    rows, at = _as_rows(call[0], call[1])
    updates = call[2].reshape([at.numel(), *rows.shape[1:]])
    return torch.index_put(rows, (at.reshape(at.numel()),), updates, _adds(call)).reshape(
        call[0].shape
    )


@rule("ScatterElements")
def scatter_elements(call: Call) -> Tensor:
    x, axis = call[0], call.attribute("axis")
    scatter = torch.scatter_add if _adds(call) else torch.scatter
    return scatter(x, axis, _positions(call, plain(x.shape[axis])), call[2])


def nonzero(x: Tensor) -> Tensor:
    found = torch.nonzero(x)
    if math.isfinite(capacity := math.prod(bounds_of(size)[1] for size in shape_of(x))):
        torch._check(found.shape[0] <= int(capacity))
    return found


@rule("NonZero")
def non_zero(call: Call) -> Tensor:
    return nonzero(call[0]).permute(1, 0)


@rule("Compress")
def compress(call: Call) -> Tensor:
    x, axis = call[0], call.attribute("axis")
    return picked(x.flatten() if axis is None else x, axis or 0, nonzero(call[1]).select(1, 0))


@rule("OneHot")
def one_hot(call: Call) -> Tensor:
    [depth], at = call.sizes(1), cast(call[0], torch.int64)
    is_on = _from_the_start(at, plain(depth)).unsqueeze(-1) == torch.arange(plain(depth))
    return torch.where(is_on, call[2][1], call[2][0]).movedim(-1, call.attribute("axis"))


def _starts_a_run(line: Tensor) -> Tensor:
    """Along the last axis, whether an element differs from the one before. The first does not."""
    with now_if_fixed(total := plain(line.shape[-1])):
        before = (torch.arange(total) - 1).clamp(min=0)
    previous = selected(line, -1, before)
    return torch.logical_and(line != previous, torch.logical_or(line == line, previous == previous))


def order_of(x: Tensor, count: Size, *, largest: bool) -> Tensor:
    """Where the first `count` are on the last axis. The kernel alone puts ties in any order."""
    total = plain(x.shape[-1])
    values, at = torch.topk(x, total, largest=largest)
    runs = torch.cumsum(_starts_a_run(values).to(torch.int64), -1)
    _, among = torch.topk(runs * total + at, total, largest=False)
    return torch.gather(at, -1, narrowed(among, -1, 0, count))


@rule("TopK")
def top_k(call: Call) -> tuple[Tensor, Tensor]:
    x, [count], axis = call[0], call.sizes(1), call.attribute("axis")
    x = x.transpose(axis, -1)
    at = order_of(x, least(count, plain(x.shape[-1])), largest=bool(call.attribute("largest")))
    return torch.gather(x, -1, at).transpose(axis, -1), at.transpose(axis, -1)


@rule("Unique")
def unique(call: Call) -> tuple[Tensor, ...]:
    if not call.attribute("sorted"):
        raise Untranslatable("it finds distinct values only in sorted order")
    axis = call.attribute("axis")
    x = call[0].flatten() if axis is None else call[0].movedim(axis, 0)
    total, *rest = shape_of(x)
    if not is_fixed(width := math.prod(rest)):
        raise Untranslatable("the rows that it compares have no fixed length")
    columns, order = x.reshape(total, width).permute(1, 0), torch.arange(total)
    for column in reversed(range(width)):
        keys = picked(columns[column], 0, order)
        order = picked(order, 0, order_of(keys, total, largest=False))
    differs = _starts_a_run(picked(columns, 1, order)).any(0)
    starts = nonzero(torch.logical_or(differs, torch.arange(total) == 0)).select(1, 0)
    firsts = picked(order, 0, starts)
    inverse = torch.scatter(order, 0, order, torch.cumsum(differs.to(torch.int64), 0))
    counts = torch.scatter_add(torch.zeros_like(starts), 0, inverse, torch.ones_like(inverse))
    return picked(x, 0, firsts).movedim(0, axis or 0), firsts, inverse, counts
