"""Emits the nodes that compute a symbolic number, as a tensor of one element and one axis."""

from __future__ import annotations

from functools import reduce

import onnx_ir as ir
import torch
from onnx_ir.tensor_adapters import from_torch_dtype

from modelkiln.tensors.builder import Value, builder
from modelkiln.tensors.ranges import bounds
from modelkiln.tensors.symbols import Number, Sym, kind_of

DTYPES = {bool: torch.bool, int: torch.int64, float: torch.float64}
_OPERATORS = {"le": "LessOrEqual", "lt": "Less", "eq": "Equal", "select": "Where"}


def onnx_type(dtype: torch.dtype) -> ir.DataType:
    return from_torch_dtype(dtype)


def value_of(number: Number) -> Value:
    if not isinstance(number, Sym):
        return builder().constant(torch.tensor([number], dtype=DTYPES[kind_of(number)]))
    found: Value | None = builder().find(number)
    if found is None:
        found = builder().scope.made[number] = _compute(number)
    return found


def _node(op: str, dtype: torch.dtype, *inputs: Value, **attributes: object) -> Value:
    return builder().emit(op, inputs, [dtype], **attributes)[0]


def _cast(value: Value, dtype: torch.dtype) -> Value:
    return value if value.dtype == dtype else _node("Cast", dtype, value, to=onnx_type(dtype))


def _compute(symbol: Sym) -> Value:
    op, args, dtype = symbol.op, symbol.args, DTYPES[symbol.kind]
    if op in ("dimension", "size"):
        return _node("Shape", dtype, args[0], start=args[1], end=args[1] + 1)
    if op == "length":
        return _node("Reshape", dtype, _node("SequenceLength", dtype, args[0]), value_of(1))
    if op == "item":
        return _cast(_node("Reshape", args[0].dtype, args[0], value_of(1)), dtype)
    if op == "sum":
        products = [[*atoms, factor] if factor != 1 else atoms or [1] for factor, atoms in args]
        terms = [_chain("Mul", [*map(value_of, factors)]) for factors in products]
        return _chain("Add", terms)
    inputs = [value_of(arg) for arg in args]
    if op in ("int", "float"):
        return _cast(inputs[0], dtype)
    if op in ("floordiv", "mod"):
        return _division(symbol, *inputs)
    return _node(_OPERATORS.get(op, op.capitalize()), dtype, *inputs)


def _chain(op: str, values: list[Value]) -> Value:
    return reduce(lambda a, b: _node(op, torch.int64, a, b), values)


def _division(symbol: Sym, a: Value, b: Value) -> Value:
    """ONNX's Div rounds toward zero, and Python's toward minus infinity."""
    dtype, (least, _), (low, high) = a.dtype, *map(bounds, symbol.args)
    if symbol.kind is float:
        whole = _node("Floor", dtype, _node("Div", dtype, a, b))
        return _node("Sub", dtype, a, _node("Mul", dtype, whole, b))
    if low <= 0 <= high:  # the test that guards it may have become a select, which runs both sides
        b = _node("Where", dtype, _node("Equal", torch.bool, b, value_of(0)), value_of(1), b)
    if symbol.op == "mod":
        return _node("Mod", dtype, a, b)
    if least < 0 or low < 0:
        a = _node("Sub", dtype, a, _node("Mod", dtype, a, b))
    return _node("Div", dtype, a, b)
