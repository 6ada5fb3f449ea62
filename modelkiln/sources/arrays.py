"""Copies torch's tensors into arrays."""

from __future__ import annotations

import torch

from modelkiln.graph.feeds import Array


def array_of(tensor: torch.Tensor) -> Array:
    """Gives a copy, since the tensor may be a buffer that the next call overwrites."""
    tensor = tensor.detach()
    return tensor.float().numpy() if tensor.dtype == torch.bfloat16 else tensor.numpy().copy()


def type_name(tensor: torch.Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")
