"""Sees each operator that a torch model runs, whether it is TorchScript or an exported program."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode


class Watcher(TorchDispatchMode):
    """Use it as a context around `Source.run`. It sees nothing of an ONNX file."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.higher_order.cond:
            holds, on_true, on_false, operands = args
            with self:
                return (on_true if holds else on_false)(*operands)
        if not hasattr(func, "_schema"):
            return func(*args, **kwargs or {})
        return self.call(func._schema.name, func, args, kwargs or {})

    def call(self, name: str, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return func(*args, **kwargs)


def tensors_in(tree: Any) -> Iterator[torch.Tensor]:
    """Those that are plain: not sparse, nested or quantized."""
    return filter(is_plain, pytree.tree_leaves(tree))


def is_plain(value: Any) -> bool:
    return (
        isinstance(value, torch.Tensor)
        and value.layout == torch.strided
        and not (value.is_nested or value.is_quantized)
    )
