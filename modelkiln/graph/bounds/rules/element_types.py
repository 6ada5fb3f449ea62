"""The element type of a result, for a graph that does not declare it."""

from __future__ import annotations

from collections.abc import Callable

import onnx_ir as ir

from modelkiln.graph.graphs import subgraphs

_BOOL = {"Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "IsInf", "IsNaN"}
_INT64 = {"Shape", "Size", "ArgMax", "ArgMin", "NonZero", "NonMaxSuppression", "SequenceLength"}
_INT64_AFTER_THE_FIRST = {"TopK", "Unique", "MaxPool"}
_LIKE_OPERAND = {"Where": 1, "CastLike": 1, "DequantizeLinear": 1, "OneHot": 2, "QuantizeLinear": 2}
_FLOAT_BY_DEFAULT = {"ConstantOfShape", "SequenceEmpty", "RandomUniform", "RandomNormal"}


def element_type(
    node: ir.Node, result: ir.Value, dtype_of: Callable[[ir.Value], ir.DataType | None]
) -> ir.DataType | None:
    op, index, attributes = node.op_type, result.index() or 0, node.attributes
    if op in _BOOL or (op == "Dropout" and index):
        return ir.DataType.BOOL
    if op in _INT64 or (op in _INT64_AFTER_THE_FIRST and index):
        return ir.DataType.INT64
    if named := next(filter(None, map(attributes.get_int, ("to", "dtype", "output_dtype"))), None):
        return ir.DataType(named)
    if op == "ConstantOfShape" and "value" in attributes:
        return attributes["value"].as_tensor().dtype
    if op in _FLOAT_BY_DEFAULT:
        return ir.DataType.FLOAT
    if bodies := subgraphs(node):
        return dtype_of(bodies[0].outputs[index + (op == "Loop")])
    like = next(iter(node.inputs[_LIKE_OPERAND.get(op, 0) :]), None)
    return None if like is None else dtype_of(like)
