"""A Loop for the rules' own algorithms, which keeps their graphs small and quick to build."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch

from modelkiln.tensors.builder import builder
from modelkiln.tensors.tensor import Operand, Tensor, as_tensor, emit_many, scalar, wrap


def repeat(
    count: Operand, state: Sequence[Tensor], step: Callable[..., Sequence[Tensor]]
) -> Sequence[Tensor]:
    """`step` takes the iteration's number and the state, and keeps each tensor's shape and type."""
    if isinstance(count, int) and count <= 1:
        return step(scalar(0), *state) if count == 1 else state
    scope = builder().new_scope()
    with builder().inside(scope):
        iteration = wrap(builder().carried(torch.int64, 0), [])
        going = builder().carried(torch.bool, 0)
        inner = [wrap(builder().carried(x.dtype, x.rank), x.shape) for x in state]
        scope.outputs = [going, *(x.value for x in step(iteration, *inner))]
    inputs = [as_tensor(count, torch.int64), scalar(True), *state]
    results = emit_many("Loop", inputs, [x.dtype for x in state], body=scope)
    return [wrap(value, x.shape) for value, x in zip(results, state, strict=True)]
