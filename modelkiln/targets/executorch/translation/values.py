"""What stands for an ONNX value while its graph is traced."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
import onnx_ir as ir
import torch
from onnx_ir.tensor_adapters import from_torch_dtype, to_torch_dtype
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from modelkiln.graph.feeds import Array
from modelkiln.graph.size_arithmetic import each, objects

Size: TypeAlias = Any
"""An int or a torch.SymInt. torch's own annotations take only the first in most places."""
MAY_NOT_BE_FINITE = "it is a product of matrices here, which would spread an infinity or a NaN"


class Untranslatable(Exception):
    """Why a node has no form in ExecuTorch, as a clause."""

    node: ir.Node | None = None


class NoBound(Untranslatable):
    """A size depends on the data, and nothing says how much capacity it needs."""


class TraceAgain(Untranslatable):
    """torch has assumed too much, and a note on the node will keep it from doing so again."""


@contextmanager
def eagerly() -> Iterator[None]:
    """What is computed inside is computed now, and is a constant of the program."""
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        yield


@dataclass(frozen=True, eq=False)
class Constant:
    array: Array

    @property
    def dtype(self) -> torch.dtype:
        return to_torch_dtype(ir.DataType.from_numpy(self.array.dtype))

    @property
    def tensor(self) -> Tensor:
        """A new one each time: torch would look for one that it knows in the branch that had it."""
        with eagerly():
            return self._held.detach()

    @cached_property
    def _held(self) -> Tensor:
        with eagerly():
            if self.dtype == torch.bfloat16:
                return torch.tensor(self.array.astype(np.float32)).bfloat16()
            return torch.from_numpy(np.array(self.array, order="C"))


@dataclass(frozen=True, eq=False)
class Symbolic:
    """A few numbers that are formulas of sizes. A truth value is 0 or 1."""

    array: Array
    """Of objects, each a Size."""
    dtype: torch.dtype = torch.int64
    per: int = 1
    """What each is divided by, so that a size times 0.5 stays exact."""

    @property
    def tensor(self) -> Tensor:
        items = [torch.scalar_tensor(item, dtype=torch.int64) for item in self.array.flat]
        whole = torch.stack(items) if len(items) > 1 else items[0]
        whole = cast(whole.reshape(self.array.shape), self.dtype)
        return whole if self.per == 1 else whole / self.per


Join: TypeAlias = tuple[int, bool]
"""The axis, and whether it is a new one."""


@dataclass(frozen=True, eq=False)
class Joined:
    """In a list: any number of its items, joined already."""

    whole: Tensor
    join: Join


Value: TypeAlias = "Tensor | Constant | Symbolic | Joined | list[Value]"


def symbolic(items: Any, dtype: torch.dtype = torch.int64, per: int = 1) -> Constant | Symbolic:
    """`items` is a Size, a list of them or an array of them."""
    if not isinstance(items, np.ndarray):
        items = objects(items) if isinstance(items, list) else objects([items]).reshape(())
    array = each(plain, items)
    if any(isinstance(item, torch.SymInt) for item in array.flat):
        return Symbolic(array, dtype, per)
    return Constant(np.asarray(array if per == 1 else array / per, from_torch_dtype(dtype).numpy()))


def plain(size: Size) -> Size:
    if isinstance(size, torch.SymInt) and not size.node.expr.is_number:
        return size
    return int(size)


def read_size(number: Tensor, low: float, high: float) -> Size:
    """From the data. It is known to lie between the two, which may be infinite."""
    size: Size = number.item()
    if math.isfinite(low):
        torch._check(size >= math.floor(low))
    if math.isfinite(high):
        torch._check(size <= math.ceil(high))
    return size


def is_fixed(*sizes: Size) -> bool:
    return all(isinstance(size, int) for size in sizes)


def shape_of(x: Value) -> list[Size]:
    shape = x.array.shape if isinstance(x, Constant | Symbolic) else tensor_of(x).shape
    return [plain(size) for size in shape]


def tensor_of(value: Value) -> Tensor:
    if isinstance(value, list | Joined):
        raise Untranslatable("it takes a list where a tensor is needed")
    return value if isinstance(value, Tensor) else value.tensor


def constant_of(x: Tensor) -> Constant:
    with eagerly():
        if x.dtype == torch.bfloat16:
            return Constant(x.float().numpy().astype(ir.DataType.BFLOAT16.numpy()))
        return Constant(x.numpy())


def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x if x.dtype == dtype else x.to(dtype)
