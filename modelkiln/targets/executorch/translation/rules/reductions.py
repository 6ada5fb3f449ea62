"""Operators that work along axes."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor

from modelkiln.numerics.sums import EXACT_IN_FLOATS, LONG_SUM
from modelkiln.targets.executorch.translation.call import RULES, Call, Rule, rule
from modelkiln.targets.executorch.translation.ranges import bounds_of, holds
from modelkiln.targets.executorch.translation.rules.shapes import narrowed, padded
from modelkiln.targets.executorch.translation.values import cast, plain, shape_of

Reduction = Callable[[Tensor, list[int]], Tensor]
"""It keeps the axes, which is the only form of a mean that XNNPACK takes."""


def is_long(x: Tensor, axes: list[int]) -> bool:
    """Whether a float32 sum along them may drift: the kernels add one term after another."""
    return x.dtype != torch.float64 and _most_terms(x, axes) > LONG_SUM


def _most_terms(x: Tensor, axes: list[int]) -> float:
    return math.prod(bounds_of(plain(x.shape[axis]))[1] for axis in axes)


def _sum(x: Tensor, axes: list[int]) -> Tensor:
    is_wide = x.is_floating_point() and is_long(x, axes)
    return cast(torch.sum(x, axes, True, dtype=torch.float64 if is_wide else None), x.dtype)


def _integer_sum(x: Tensor, axes: list[int]) -> Tensor:
    """The last of the running sums. The kernel for a sum adds integers in float32."""
    for axis in axes:
        rest = [0] * (x.ndim - 1 - axis)
        longer = padded(x, [1, *rest], [0, *rest])
        x = narrowed(cast(torch.cumsum(longer, axis), x.dtype), axis, plain(x.shape[axis]), 1)
    return x


def mean(x: Tensor, axes: list[int]) -> Tensor:
    if not x.is_floating_point():
        return cast(torch.mean(x.double(), axes, True), x.dtype)
    wide = torch.float64 if is_long(x, axes) else None
    return cast(torch.mean(x, axes, True, dtype=wide), x.dtype)


def _product(x: Tensor, axes: list[int]) -> Tensor:
    for axis in axes:
        x = cast(torch.prod(x, axis, True), x.dtype)
    return x


def _extreme(x: Tensor, axes: list[int], *, largest: bool = True) -> Tensor:
    """The kernels abort on an empty tensor, so an axis that may be empty gets a row that loses."""
    sizes, (low, high) = shape_of(x), _limits(x.dtype)
    added = [int(not holds(size >= 1)) for size in sizes]
    x = padded(x, [0] * x.ndim, added, low if largest else high)
    x = torch.amax(x, axes, True) if largest else torch.amin(x, axes, True)
    for axis, size in enumerate(sizes):
        x = x if axis in axes else narrowed(x, axis, 0, size)
    return x


def _limits(dtype: torch.dtype) -> tuple[float, float]:
    if dtype.is_floating_point:
        return -math.inf, math.inf
    return (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)


def _log_sum_exp(x: Tensor, axes: list[int]) -> Tensor:
    top = _extreme(x, axes)
    top = top.masked_fill(torch.isinf(top), 0)
    return torch.log(_sum(torch.exp(x - top), axes)) + top


def _may_round(call: Call, axes: list[int]) -> bool:
    return call.bounds(0).magnitude * _most_terms(call[0], axes) > EXACT_IN_FLOATS


def _reducing(reduction: Reduction) -> Rule:
    def reduce(call: Call) -> Tensor:
        x = call[0]
        if not x.ndim:
            return reduction(x.reshape(1), [0]).reshape(())
        if not (axes := call.reduced_axes(x.ndim)):
            return reduction(x.unsqueeze(0), [0]).squeeze(0)
        if reduction is _sum and not x.is_floating_point() and _may_round(call, axes):
            result = _integer_sum(x, axes)
        else:
            result = reduction(x, axes)
        return result if call.attribute("keepdims") else result.squeeze(axes)

    return reduce


_REDUCTIONS: dict[str, Reduction] = {
    "Sum": _sum,
    "Mean": mean,
    "Prod": _product,
    "Max": _extreme,
    "Min": lambda x, axes: _extreme(x, axes, largest=False),
    "L1": lambda x, axes: _sum(torch.abs(x), axes),
    "L2": lambda x, axes: torch.sqrt(_sum(x * x, axes)),
    "SumSquare": lambda x, axes: _sum(x * x, axes),
    "LogSum": lambda x, axes: torch.log(_sum(x, axes)),
    "LogSumExp": _log_sum_exp,
}
RULES |= {f"Reduce{name}": _reducing(reduction) for name, reduction in _REDUCTIONS.items()}
RULES |= {
    "GlobalAveragePool": lambda call: mean(call[0], list(range(2, call[0].ndim))),
    "GlobalMaxPool": lambda call: _extreme(call[0], list(range(2, call[0].ndim))),
    "Softmax": lambda call: torch.softmax(call[0], call.attribute("axis")),
    "LogSoftmax": lambda call: torch.log_softmax(call[0], call.attribute("axis")),
}


@rule("ArgMax", "ArgMin")
def arg_extreme(call: Call) -> Tensor:
    x, axis, keeps = call[0], call.attribute("axis"), bool(call.attribute("keepdims"))
    find = torch.argmax if call.op == "ArgMax" else torch.argmin
    if call.attribute("select_last_index"):
        return torch.add(-find(x.flip(axis), axis, keeps), x.shape[axis] - 1)
    return find(x, axis, keeps)


@rule("CumSum")
def cumulative_sum(call: Call) -> Tensor:
    x, [axis] = call[0], call.ints(1)
    x = x.flip(axis) if call.attribute("reverse") else x
    if call.attribute("exclusive"):
        rest = [0] * (x.ndim - 1 - axis % x.ndim)
        x = narrowed(padded(x, [1, *rest], [0, *rest]), axis, 0, x.shape[axis])
    wide = torch.float64 if x.is_floating_point() and is_long(x, [axis]) else None
    sums = cast(torch.cumsum(x, axis, dtype=wide), x.dtype)
    return sums.flip(axis) if call.attribute("reverse") else sums


@rule("LpNormalization")
def lp_normalization(call: Call) -> Tensor:
    norm = _REDUCTIONS[f"L{call.attribute('p')}"](call[0], [call.attribute("axis")])
    return call[0] / norm.masked_fill(norm == 0, 1)
