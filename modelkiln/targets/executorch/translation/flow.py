"""Branches and loops as torch traces them. Their functions may use only what they are given."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._higher_order_ops.scan import scan_op
from torch._subclasses.fake_tensor import is_fake
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from modelkiln.targets.executorch.translation.ranges import bounds_of, holds
from modelkiln.targets.executorch.translation.values import NoBound, Untranslatable, shape_of

Step = Callable[..., Sequence[Tensor]]


def _fresh(results: Sequence[Tensor]) -> tuple[Tensor, ...]:
    return tuple(x.clone(memory_format=torch.contiguous_format) for x in results)


def branch(condition: Tensor, then: Step, otherwise: Step, operands: Sequence[Any]) -> list[Tensor]:
    kinds: list[list[tuple[torch.dtype, int]]] = []
    capacities: list[list[float]] = []

    def traced(side: Step) -> Step:
        def run(*given: Any) -> Sequence[Tensor]:
            results = _fresh(side(*given))
            kinds.append([(x.dtype, x.ndim) for x in results])
            capacities.append([bounds_of(size)[1] for x in results for size in shape_of(x)])
            if kinds[0] != kinds[-1]:
                raise Untranslatable("its two sides give tensors of different ranks")
            return results

        return run

    operands, spread = _distinct(operands)
    sides = (traced(lambda *given, side=side: side(*spread(given))) for side in (then, otherwise))
    results = list(torch.ops.higher_order.cond(condition.reshape(()), *sides, operands))
    # Where the sides differ in a size, torch bounds it only if each has a plain symbol.
    for size, *capacity in zip(
        (size for x in results for size in x.shape), *capacities, strict=True
    ):
        if has_free_unbacked_symbols(size) and math.isfinite(max(capacity)):
            torch._check(size <= int(max(capacity)))
    return results


def repeat(step: Step, state: Sequence[Tensor], operands: Sequence[Any]) -> list[Tensor]:
    """Runs `step` on the state and the operands, once and then until it says to stop.

    It gives whether to stop, then the new state. ExecuTorch plans memory for no `while_loop`, so
    this is traced as a `scan` of one iteration, which emitting.py writes as the loop that it means.
    """
    operands, spread = _distinct(operands)

    def iteration(_: Tensor, *given: Any) -> Sequence[Tensor]:
        old = given[: len(state)]
        stop, *new = step(*old, *spread(given[len(state) + 1 :]))
        return _fresh([stop.reshape(()), *(_like(a, b) for a, b in zip(new, old, strict=True))])

    start = _fresh([torch.zeros((), dtype=torch.bool), *state])
    return list(scan_op(iteration, list(start), [torch.zeros(1)], operands)[1:])


def _like(new: Tensor, old: Tensor) -> Tensor:
    if new.ndim != old.ndim or not all(
        holds(a == b) for a, b in zip(new.shape, old.shape, strict=True)
    ):
        raise NoBound("a tensor changes its shape between iterations")
    return new.reshape(old.shape)


def _distinct(operands: Sequence[Any]) -> tuple[tuple[Any, ...], Callable[..., list[Any]]]:
    """The operands in a form that torch and ExecuTorch take, and a function that undoes it.

    None may come twice, share memory with another or be a constant, and a size from the data must
    be a tensor's.
    """
    own = {id(x): x for x in operands if not isinstance(x, int)}
    stores = Counter(x.untyped_storage()._cdata for x in own.values() if isinstance(x, Tensor))
    boxed = {
        key
        for key, x in own.items()
        if not isinstance(x, Tensor) and has_free_unbacked_symbols(x) and holds(x >= 0)
    }

    def packed(key: int, x: Any) -> Any:
        if isinstance(x, Tensor):
            return x if is_fake(x) and stores[x.untyped_storage()._cdata] == 1 else x.clone()
        return torch.zeros(x, dtype=torch.bool) if key in boxed else x

    def spread(given: Sequence[Any]) -> list[Any]:
        found = {k: x.shape[0] if k in boxed else x for k, x in zip(own, given, strict=True)}
        return [found.get(id(x), x) for x in operands]

    return tuple(packed(*item) for item in own.items()), spread
