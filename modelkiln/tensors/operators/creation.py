"""Making, copying and converting tensors."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from modelkiln.tensors import arrays, symbols
from modelkiln.tensors.errors import NoRule
from modelkiln.tensors.operators.registry import RULES, rule
from modelkiln.tensors.symbols import Number, kind_of
from modelkiln.tensors.tensor import Operand, Size, Tensor, as_tensor, ints, scalar, where

Dtype = torch.dtype | None
_DEFAULT = {bool: torch.bool, int: torch.int64, float: torch.float32}


@rule("full")
def full(size: Sequence[Size], value: Number, dtype: Dtype = None) -> Tensor:
    return arrays.full(size, value, dtype or _DEFAULT[kind_of(value)])


@rule("full_like", "fill")
def full_like(x: Tensor, value: Operand, dtype: Dtype = None) -> Tensor:
    return arrays.full(x.shape, value, dtype or x.dtype)


@rule("new_full")
def new_full(x: Tensor, size: Sequence[Size], value: Number, dtype: Dtype = None) -> Tensor:
    return arrays.full(size, value, dtype or x.dtype)


for _name, _value in {"zeros": 0.0, "ones": 1.0, "empty": 0.0}.items():
    RULES[_name] = partial(full, value=_value)
    RULES[f"{_name}_like"] = partial(full_like, value=_value)
    RULES[f"new_{_name}"] = partial(new_full, value=_value)
RULES |= {
    "zero": partial(full_like, value=0),
    "empty_strided": lambda size, _, dtype=None: full(size, 0.0, dtype),
    "empty_permuted": lambda size, _, dtype=None: full(size, 0.0, dtype),
    "new_empty_strided": lambda x, size, _, dtype=None: new_full(x, size, 0, dtype),
    "scalar_tensor": lambda value, dtype=None: scalar(value, dtype or torch.float32),
    "type_as": lambda x, other: x.to(other.dtype),
    "to.other": lambda x, other, *_: x.to(other.dtype),
    "prims::convert_element_type": Tensor.to,
    "sym_size": lambda x, dim: x.shape[dim],
    "sym_numel": lambda x: x.numel,
    "_shape_as_tensor": lambda x: ints(x.shape),
}


@rule("clone", "contiguous", "detach", "alias", "cpu", "prim::data", "lift_fresh_copy", "positive")
@rule("resolve_conj", "resolve_neg", "conj", "_conj", "conj_physical", "real", "lift_fresh")
def same(x: Tensor) -> Tensor:
    return x


@rule("to", "_to_copy")
def to(x: Tensor, *others: Any, dtype: Dtype = None, copy: bool = False) -> Tensor:
    return x.to(next((other for other in others if isinstance(other, torch.dtype)), dtype))


@rule("copy")
def copy(x: Tensor, source: Operand, _non_blocking: bool = False) -> Tensor:
    source = as_tensor(source, x.dtype)
    extra = list(range(source.rank - x.rank))  # leading axes of one element
    return arrays.expand(arrays.squeeze(source, extra), x.shape)


@rule("tensor", "as_tensor")
def tensor(data: Any, dtype: Dtype = None) -> Tensor:
    if isinstance(data, Tensor):
        return data.to(dtype)
    if isinstance(data, list):
        return arrays.stack([tensor(part, dtype) for part in data])
    return scalar(data, dtype or _DEFAULT[kind_of(data)])


@rule("arange")
def arange(*bounds: Number, dtype: Dtype = None) -> Tensor:
    start, end, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    if float in map(kind_of, bounds):
        count = -symbols.to_int(symbols.function("floor", (start - end) / step))
        dtype, exact = dtype or torch.float32, torch.float64
    else:
        count, exact = -((start - end) // step), torch.int64
    steps = arrays.arange(symbols.maximum(count, 0), exact)
    return (steps if (start, step) == (0, 1) else steps * step + start).to(dtype)


@rule("linspace")
def linspace(start: Operand, end: Operand, steps: Size, dtype: Dtype = None) -> Tensor:
    """torch counts the second half back from the end."""
    if dtype is not None and not dtype.is_floating_point:
        raise NoRule("it makes integers with a dynamic number of steps")
    dtype = dtype or torch.float32
    start, end, index = as_tensor(start, dtype), as_tensor(end, dtype), arrays.arange(steps, dtype)
    step = (end - start) / symbols.maximum(steps - 1, 1)
    first_half = index < symbols.maximum(steps // 2, 1)
    return where(first_half, start + step * index, end - step * (steps - 1 - index))


@rule("eye")
def eye(rows: Size, columns: Size = None, dtype: Dtype = None) -> Tensor:
    across = arrays.arange(rows if columns is None else columns)
    return arrays.unsqueeze(arrays.arange(rows), 1).equals(across).to(dtype or torch.float32)


@rule("prims::iota")
def iota(length: Size, start: Size, step: Size, dtype: Dtype = None) -> Tensor:
    return as_tensor(arrays.arange(length) * step + start, dtype)
