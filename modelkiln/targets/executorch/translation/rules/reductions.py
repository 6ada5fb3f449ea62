"""Operators that work along axes."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor

from modelkiln.targets.executorch.translation.call import RULES, Call, Rule, rule
from modelkiln.targets.executorch.translation.ranges import holds
from modelkiln.targets.executorch.translation.rules.shapes import narrowed, padded
from modelkiln.targets.executorch.translation.values import cast, shape_of

Reduction = Callable[[Tensor, list[int]], Tensor]
"""It keeps the axes, which is the only form of a mean that XNNPACK takes."""


def _sum(x: Tensor, axes: list[int]) -> Tensor:
    return cast(torch.sum(x, axes, True), x.dtype)


def _mean(x: Tensor, axes: list[int]) -> Tensor:
    return cast(torch.mean(x if x.is_floating_point() else x.double(), axes, True), x.dtype)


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


def _reducing(reduction: Reduction) -> Rule:
    def reduce(call: Call) -> Tensor:
        x = call[0]
        if not x.ndim:
            return reduction(x.reshape(1), [0]).reshape(())
        axes = sorted(axis % x.ndim for axis in call.ints(1))
        if not axes and call.get("noop_with_empty_axes"):
            return reduction(x.unsqueeze(0), [0]).squeeze(0)
        result = reduction(x, axes := axes or list(range(x.ndim)))
        return result if call.get("keepdims", 1) else result.squeeze(axes)

    return reduce


_REDUCTIONS: dict[str, Reduction] = {
    "Sum": _sum,
    "Mean": _mean,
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
    "GlobalAveragePool": lambda call: _mean(call[0], list(range(2, call[0].ndim))),
    "GlobalMaxPool": lambda call: _extreme(call[0], list(range(2, call[0].ndim))),
    "Softmax": lambda call: torch.softmax(call[0], call.get("axis", -1)),
    "LogSoftmax": lambda call: torch.log_softmax(call[0], call.get("axis", -1)),
}


@rule("ArgMax", "ArgMin")
def arg_extreme(call: Call) -> Tensor:
    x, axis, keeps = call[0], call.get("axis", 0), bool(call.get("keepdims", 1))
    find = torch.argmax if call.node.op_type == "ArgMax" else torch.argmin
    if call.get("select_last_index"):
        return torch.add(-find(x.flip(axis), axis, keeps), x.shape[axis] - 1)
    return find(x, axis, keeps)


@rule("CumSum")
def cumulative_sum(call: Call) -> Tensor:
    x, [axis] = call[0], call.ints(1)
    x = x.flip(axis) if call.get("reverse") else x
    if call.get("exclusive"):
        rest = [0] * (x.ndim - 1 - axis % x.ndim)
        x = narrowed(padded(x, [1, *rest], [0, *rest]), axis, 0, x.shape[axis])
    sums = cast(torch.cumsum(x, axis), x.dtype)
    return sums.flip(axis) if call.get("reverse") else sums


@rule("LpNormalization")
def lp_normalization(call: Call) -> Tensor:
    norm = _REDUCTIONS[f"L{call.get('p', 2)}"](call[0], [call.get("axis", -1)])
    return call[0] / norm.masked_fill(norm == 0, 1)
