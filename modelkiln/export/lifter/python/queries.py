"""What a model can ask about a tensor or about torch, answered as in inference on a CPU."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from modelkiln.export.lifter.heap import List
from modelkiln.export.lifter.operators import SCALAR_TYPES
from modelkiln.export.lifter.sequences import HeldList
from modelkiln.tensors import arrays, symbols
from modelkiln.tensors.composites import Complex, DynamicList, Nested, Quantized
from modelkiln.tensors.errors import Raised
from modelkiln.tensors.number_nodes import DTYPES
from modelkiln.tensors.symbols import Number
from modelkiln.tensors.tensor import Tensor, item


def _size(x: Any, dim: Number = None) -> Any:
    if dim is None:
        return List(x.shape)
    if not -x.rank <= (axis := symbols.static(dim)) < x.rank:
        raise Raised("no such dimension")
    return x.shape[axis]


def to_list(x: Tensor) -> Any:
    if x.rank == 0:
        return item(x)
    if x.rank == 1 and isinstance(symbols.simplest(x.shape[0]), symbols.Sym):
        wide = x.to(DTYPES[symbols.kind_of(item(arrays.full([], 0, x.dtype)))])
        numbers = replace(DynamicList.split(wide, 0, None), of_numbers=True)
        return List(HeldList.of(numbers, piece=lambda index: item(arrays.take(x, 0, index))))
    return List(tuple(to_list(arrays.take(x, 0, index)) for index in range(x.shape[0])))


QUERIES: dict[str, Callable[..., Any]] = {
    "size": _size,
    "shape": _size,
    "len": lambda x: _size(x, 0),
    "dim": lambda x: x.rank,
    "numel": lambda x: symbols.product(x.shape),
    "dtype": lambda x: SCALAR_TYPES.index(x.dtype),
    "element_size": lambda x: x.dtype.itemsize,
    "device": lambda x: torch.device("cpu"),
    "get_device": lambda x: -1,
    "layout": lambda x: 0,
    "is_cpu": lambda x: True,
    "is_floating_point": lambda x: x.dtype.is_floating_point,
    "is_complex": lambda x: isinstance(x, Complex),
    "is_quantized": lambda x: isinstance(x, Quantized),
    "is_nested": lambda x: isinstance(x, Nested),
    "q_scale": lambda x: x.scale,
    "q_zero_point": lambda x: x.zero_point,
    **dict.fromkeys(("requires_grad", "is_cuda", "is_sparse", "is_mkldnn"), lambda x: False),
    **dict.fromkeys(("is_meta", "is_mps", "is_xpu", "is_sparse_csr"), lambda x: False),
    **dict.fromkeys(("item", "ScalarImplicit"), item),
    **dict.fromkeys(("Int", "IntImplicit"), lambda x: symbols.to_int(item(x))),
    **dict.fromkeys(("Float", "FloatImplicit"), lambda x: symbols.to_float(item(x))),
    **dict.fromkeys(("Bool", "is_nonzero"), lambda x: symbols.to_bool(item(x))),
}
SETTINGS: dict[str, Any] = {
    **dict.fromkeys(("is_grad_enabled", "is_autocast_enabled", "is_autocast_cpu_enabled"), False),
    **dict.fromkeys(("set_grad_enabled", "warn", "Print", "manual_seed"), None),
    "has_torch_function": False,
}
