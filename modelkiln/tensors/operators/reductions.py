"""Reductions and running reductions."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from modelkiln.tensors import arrays, symbols
from modelkiln.tensors.operators.arithmetic import isnan, power
from modelkiln.tensors.operators.registry import RULES, rule
from modelkiln.tensors.symbols import Number, static
from modelkiln.tensors.tensor import Tensor, emit, item, where

Dims = Number | Sequence[Number] | None
Dtype = torch.dtype | None


def _accumulating(
    op: str, x: Tensor, dim: Dims = None, keepdim: Number = False, dtype: Dtype = None
) -> Tensor:
    x = x.to(dtype or (x.dtype if x.is_float else torch.int64))
    return arrays.reduce(op, x, dim, bool(keepdim))


def _extreme(op: str, x: Tensor, dim: Dims = None, keepdim: Number = False) -> Tensor:
    return arrays.reduce(op, x, dim, bool(keepdim))


def position(op: str, x: Tensor, dim: Number = None, keepdim: Number = False) -> Tensor:
    if dim is None or not x.rank:
        return arrays.reshape(position(op, arrays.flat(x), 0), [1] * x.rank if keepdim else [])
    shape = _extreme("ReduceMax", x, dim, keepdim).shape
    return emit(
        op, [x.widened()], torch.int64, shape, axis=x.axis(dim), keepdims=int(bool(keepdim))
    )


def _with_position(
    end: str, x: Tensor, dim: Number, keepdim: Number = False
) -> tuple[Tensor, Tensor]:
    return _extreme(f"Reduce{end}", x, dim, keepdim), position(f"Arg{end}", x, dim, keepdim)


for _end in ("Max", "Min"):
    RULES[_end.lower()] = RULES[f"a{_end.lower()}"] = partial(_extreme, f"Reduce{_end}")
    RULES[f"{_end.lower()}.dim"] = partial(_with_position, _end)
    RULES[f"arg{_end.lower()}"] = partial(position, f"Arg{_end}")
RULES |= {
    "sum": partial(_accumulating, "ReduceSum"),
    "mean": partial(_accumulating, "ReduceMean"),
    "prod": partial(_accumulating, "ReduceProd"),
    "cumsum": lambda x, dim, dtype=None: arrays.running_sum(x.to(dtype), dim).to(dtype),
    "count_nonzero": lambda x, dim=None: arrays.total(x.to(torch.bool), dim),
}


@rule("any")
def any_(x: Tensor, dim: Dims = None, keepdim: Number = False) -> Tensor:
    found = x.to(torch.bool)
    found = found if dim == [] else arrays.total(found, dim, bool(keepdim)) > 0
    return found.to(torch.uint8 if x.dtype == torch.uint8 else None)


@rule("all")
def all_(x: Tensor, dim: Dims = None, keepdim: Number = False) -> Tensor:
    return (~any_(~x, dim, keepdim)).to(torch.uint8 if x.dtype == torch.uint8 else None)


@rule("equal")
def equal(a: Tensor, b: Tensor) -> Number:
    if a.rank != b.rank or not all(map(symbols.equal, a.shape, b.shape)):
        return False
    return item(all_(a.equals(b)))


@rule("logsumexp")
def logsumexp(x: Tensor, dim: Dims, keepdim: Number = False) -> Tensor:
    x = x.floating()
    top = arrays.reduce("ReduceMax", x, dim, True)
    top = where(abs(top) < math.inf, top, 0.0)
    summed = arrays.total((x - top).apply("Exp"), dim, bool(keepdim)).apply("Log")
    return summed + arrays.reshape(top, summed.shape)


def _moments(
    x: Tensor, *others: Any, correction: Number = None, keepdim: Number = False
) -> tuple[Tensor, Tensor]:
    """Every overload: (unbiased), (dim, unbiased, keepdim), and (dim) with keywords."""
    dim, unbiased = (
        (None, others[0]) if others and isinstance(others[0], bool) else (*others, None, None)[:2]
    )
    keepdim = others[2] if len(others) == 3 else keepdim
    if correction is None:
        correction = 1 if unbiased is None else int(bool(unbiased))
    centre = arrays.mean(x, dim, True)
    squares = arrays.total((x - centre) * (x - centre), dim, bool(keepdim))
    count = symbols.product(x.shape[axis] for axis in arrays.axes_of(x, dim))
    return squares / symbols.maximum(count - correction, 0), arrays.reshape(centre, squares.shape)


@rule("std_mean")
def std_mean(*arguments: Any, **options: Any) -> tuple[Tensor, Tensor]:
    variance, centre = _moments(*arguments, **options)
    return variance.apply("Sqrt"), centre


RULES["var_mean"] = _moments
RULES["var"] = lambda *arguments, **options: _moments(*arguments, **options)[0]
RULES["std"] = lambda *arguments, **options: std_mean(*arguments, **options)[0]


@rule("linalg_vector_norm", "norm")
def norm(
    x: Tensor, order: Number = 2, dim: Dims = None, keepdim: Number = False, dtype: Dtype = None
) -> Tensor:
    x, order, keep = x.to(dtype), 2 if order is None else static(order), bool(keepdim)
    if order == 2:
        return arrays.total(x * x, dim, keep).apply("Sqrt")
    if math.isinf(order):
        return arrays.reduce("ReduceMax" if order > 0 else "ReduceMin", abs(x), dim, keep)
    if order in (0, 1):
        return arrays.total(abs(x) if order else x.to(torch.bool).to(x.dtype), dim, keep)
    return power(arrays.total(power(abs(x), order), dim, keep), 1 / order)


def scan(
    parts: Sequence[Tensor], dim: Number, combine: Callable[..., Sequence[Tensor]]
) -> Sequence[Tensor]:
    """An associative running reduction in log2(length) steps, each over the whole tensor."""
    if not parts[0].rank:
        return parts
    axis, size = parts[0].axis(dim), parts[0].shape[parts[0].axis(dim)]
    places = arrays.arange(size)
    for bit in range(((arrays.most_of(size) or 2**31) - 1).bit_length()):
        earlier = [arrays.take(part, axis, arrays.clamp(places - 2**bit, 0)) for part in parts]
        reached = arrays.along(places >= 2**bit, axis, parts[0].rank)
        parts = [
            where(reached, new, old)
            for new, old in zip(combine(earlier, parts), parts, strict=True)
        ]
    return parts


@rule("diff")
def diff(
    x: Tensor, times: Number, dim: Number, before: Tensor | None, after: Tensor | None
) -> Tensor:
    if times == 0:  # torch then leaves out `before` and `after` too
        return x
    x = arrays.cat([part for part in (before, x, after) if part is not None], dim)
    for _ in range(times):
        length = symbols.maximum(x.shape[dim] - 1, 0)
        earlier, later = (arrays.narrow(x, dim, start, length) for start in (0, 1))
        x = later ^ earlier if x.dtype == torch.bool else later - earlier
    return x


@rule("cumprod")
def cumprod(x: Tensor, dim: Number, dtype: Dtype = None) -> Tensor:
    x = x.to(dtype or (x.dtype if x.is_float else torch.int64))
    return scan([x], dim, lambda earlier, later: [earlier[0] * later[0]])[0]


@rule("logcumsumexp")
def logcumsumexp(x: Tensor, dim: Number) -> Tensor:
    return scan([x], dim, lambda a, b: [logsumexp(arrays.stack([*a, *b]), 0)])[0]


def _running_extreme(
    wins: Callable[[Tensor, Tensor], Tensor], x: Tensor, dim: Number
) -> tuple[Tensor, ...]:
    def combine(earlier: Sequence[Tensor], later: Sequence[Tensor]) -> list[Tensor]:
        is_new = wins(later[0], earlier[0])
        is_new = is_new | isnan(later[0]) if x.is_float else is_new
        return [where(is_new, b, a) for a, b in zip(earlier, later, strict=True)]

    places = arrays.along(arrays.arange(x.shape[x.axis(dim)]), x.axis(dim), x.rank) if x.rank else 0
    return tuple(scan([x, arrays.full(x.shape, places, torch.int64)], dim, combine))


RULES["cummax"] = partial(_running_extreme, Tensor.__ge__)
RULES["cummin"] = partial(_running_extreme, Tensor.__le__)
