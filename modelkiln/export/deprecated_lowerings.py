"""What the deprecated exporter lacks for torchvision's scripted transforms."""

from __future__ import annotations

from typing import Any

import torch
from onnx import TensorProto
from torch.onnx._internal.torchscript_exporter import symbolic_helper, symbolic_opset9

from modelkiln.contracts.spec import OLDEST_OPSET

_INT64, _BOOL = TensorProto.INT64, TensorProto.BOOL


def _contains(graph: Any, items: Any, item: Any) -> Any:
    """Its own takes no constant list, as in `dtype in [torch.float32, torch.float64]`."""
    if not (symbolic_helper._is_constant(items) and symbolic_helper._is_constant(item)):
        return symbolic_opset9.__contains_(graph, items, item)
    wanted, among = (symbolic_helper._maybe_get_const(value, "t") for value in (item, items))
    return graph.op("Constant", value_t=torch.isin(wanted, among))


def _equal(graph: Any, a: Any, b: Any) -> Any:
    """Its own compares two lists item by item, and gives a list."""
    if graph.original_node.inputsAt(0).type().kind() != "ListType":
        return symbolic_opset9.eq(graph, a, b)
    each = symbolic_opset9.eq(graph, _as_tensor(graph, a), _as_tensor(graph, b))
    least = graph.op("ReduceMin", graph.op("Cast", each, to_i=_INT64), keepdims_i=0)
    return graph.op("Cast", least, to_i=_BOOL)


def _as_tensor(graph: Any, items: Any) -> Any:
    if not symbolic_helper._is_packed_list(items):
        return items
    row = graph.op("Constant", value_t=torch.tensor([1]))
    parts = [graph.op("Reshape", part, row) for part in symbolic_helper._unpack_list(items)]
    return graph.op("Concat", *parts, axis_i=0)


def register() -> None:
    lowerings: dict[str, Any] = {"__contains_": _contains, "eq": _equal}
    lowerings["cpu"] = lambda _graph, tensor: tensor
    for name, lowering in lowerings.items():
        torch.onnx.register_custom_op_symbolic(f"aten::{name}", lowering, OLDEST_OPSET)
