"""Flattens what a torch model returns into arrays."""

from __future__ import annotations

from typing import Any

import torch

from modelkiln.contracts.codes import Code
from modelkiln.contracts.refusal import Refusal
from modelkiln.sources.base import ResultPath, Results


def flatten(result: Any, path: ResultPath = ()) -> Results:
    if result is None:
        return {}
    if isinstance(result, dict):
        parts = list(result.items())
    elif isinstance(result, list | tuple):
        parts = list(zip(getattr(result, "_fields", range(len(result))), result, strict=True))
    else:
        return {path: _array(result)}
    return {
        inner: array for key, part in parts for inner, array in flatten(part, (*path, key)).items()
    }


def _array(value: Any) -> Any:
    if not isinstance(value, torch.Tensor | bool | int | float | complex):
        raise Refusal(
            Code.UNSUPPORTED_OUTPUT,
            f"The model returns a {type(value).__name__}, and a graph returns only tensors.",
            "Return the numbers that it is made from, and build it in the calling program.",
        )
    tensor = torch.as_tensor(value).detach().resolve_conj().resolve_neg()
    try:
        # A copy, since the tensor may be a buffer that the next call overwrites.
        return (torch.view_as_real(tensor) if tensor.is_complex() else tensor).numpy().copy()
    except (TypeError, RuntimeError) as error:
        raise Refusal(
            Code.UNSUPPORTED_OUTPUT,
            f"A result is a {tensor.layout} tensor of {tensor.dtype}, which cannot be checked.",
            "Return a plain tensor: end with .float(), .dequantize() or .to_dense().",
        ) from error
