"""A tensor that is known only at run time, with torch's broadcasting and type promotion."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import zip_longest
from typing import Any

import torch

from modelkiln.tensors import symbols
from modelkiln.tensors.builder import Value, builder
from modelkiln.tensors.errors import NoRule
from modelkiln.tensors.number_nodes import DTYPES, onnx_type, value_of
from modelkiln.tensors.symbols import Number, Sym, known

Size = Any
"""An int or a Sym."""
Operand = Any
"""A Tensor or a Number."""

# ONNX Runtime and TensorRT have few kernels for these, so arithmetic on them is done in int32.
NARROW = (torch.bool, torch.uint8, torch.int8, torch.int16)
_COMPARISONS = ("Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Equal")


@dataclass(frozen=True, eq=False)
class Tensor:
    """It never changes; heap.py models writes. Its rank and type are always known."""

    dtype: torch.dtype
    shape: tuple[Size, ...]
    source: Value | torch.Tensor
    number: Sym | None = None
    """Its one element, if that is known as a symbol. Traces compute sizes in such tensors."""

    @property
    def constant(self) -> torch.Tensor | None:
        return self.source if isinstance(self.source, torch.Tensor) else None

    @property
    def value(self) -> Value:
        return self.source if isinstance(self.source, Value) else builder().constant(self.source)

    @property
    def visible(self) -> bool:
        return not isinstance(self.source, Value) or self.source.scope.is_open

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> Size:
        return symbols.product(self.shape)

    @property
    def is_float(self) -> bool:
        return self.dtype.is_floating_point

    def axis(self, dim: Number, extra: int = 0) -> int:
        return int(symbols.static(dim)) % max(self.rank + extra, 1)

    def resized(self, axis: int, size: Size | None) -> list[Size | None]:
        return [*self.shape[:axis], size, *self.shape[axis + 1 :]]

    def to(self, dtype: torch.dtype | None) -> Tensor:
        if dtype is None or dtype == self.dtype:
            return self
        if self.constant is not None:
            return constant(self.constant.to(dtype))
        if dtype.is_complex:
            raise NoRule("it converts to a complex type")
        cast = emit("Cast", [self], dtype, self.shape, to=onnx_type(dtype))
        exact = self.number is not None and dtype in (torch.int64, torch.int32)
        return with_number(cast, symbols.to_int(self.number)) if exact else cast

    def floating(self) -> Tensor:
        return self if self.is_float else self.to(torch.float32)

    def widened(self) -> Tensor:
        return self.to(torch.int32) if self.dtype in NARROW else self

    def apply(self, op: str, **attributes: Any) -> Tensor:
        """An ONNX operator that keeps the shape and the type."""
        return emit(op, [self], self.dtype, self.shape, **attributes)

    def __add__(self, other: Operand) -> Tensor:
        return binary("Add", self, other)

    def __radd__(self, other: Operand) -> Tensor:
        return binary("Add", other, self)

    def __sub__(self, other: Operand) -> Tensor:
        return binary("Sub", self, other)

    def __rsub__(self, other: Operand) -> Tensor:
        return binary("Sub", other, self)

    def __mul__(self, other: Operand) -> Tensor:
        return binary("Mul", self, other)

    def __rmul__(self, other: Operand) -> Tensor:
        return binary("Mul", other, self)

    def __truediv__(self, other: Operand) -> Tensor:
        return binary("Div", self, other, float_type(self, other))

    def __rtruediv__(self, other: Operand) -> Tensor:
        return binary("Div", other, self, float_type(self, other))

    def __neg__(self) -> Tensor:
        return self.widened().apply("Neg").to(self.dtype)

    def __abs__(self) -> Tensor:
        return self.widened().apply("Abs").to(self.dtype)

    def __lt__(self, other: Operand) -> Tensor:
        return binary("Less", self, other)

    def __le__(self, other: Operand) -> Tensor:
        return binary("LessOrEqual", self, other)

    def __gt__(self, other: Operand) -> Tensor:
        return binary("Greater", self, other)

    def __ge__(self, other: Operand) -> Tensor:
        return binary("GreaterOrEqual", self, other)

    def equals(self, other: Operand) -> Tensor:
        return binary("Equal", self, other)

    def __and__(self, other: Operand) -> Tensor:
        return binary("And", self, other, torch.bool)

    def __or__(self, other: Operand) -> Tensor:
        return binary("Or", self, other, torch.bool)

    def __xor__(self, other: Operand) -> Tensor:
        return binary("Xor", self, other, torch.bool)

    def __invert__(self) -> Tensor:
        return self.to(torch.bool).apply("Not")

    def __bool__(self) -> bool:
        raise TypeError("a lifted tensor has no truth value")


def constant(tensor: torch.Tensor) -> Tensor:
    return Tensor(tensor.dtype, tuple(tensor.shape), tensor.detach())


def wrap(value: Value, shape: Sequence[Size | None], most: Size = math.inf) -> Tensor:
    """A None in `shape` is a size to be read from the tensor, of at most `most`."""
    bounds = (0, symbols.extremes(most)[1])
    sizes = [
        symbols.make("size", int, value, axis, bounds=bounds) if size is None else size
        for axis, size in enumerate(shape)
    ]
    value.rank = len(sizes)
    return Tensor(value.dtype, tuple(sizes), value)


def emit(
    op: str,
    inputs: Sequence[Tensor | None],
    dtype: torch.dtype,
    shape: Sequence[Size | None],
    **attributes: Any,
) -> Tensor:
    return wrap(emit_many(op, inputs, [dtype], **attributes)[0], shape)


def emit_many(
    op: str, inputs: Sequence[Tensor | None], dtypes: Sequence[torch.dtype], **attributes: Any
) -> Sequence[Value]:
    values = [None if tensor is None else tensor.value for tensor in inputs]
    while values and values[-1] is None:
        values.pop()
    return builder().emit(op, values, dtypes, **attributes)


def with_number(tensor: Tensor, number: Number) -> Tensor:
    if not isinstance(number, Sym):
        return constant(torch.full([1] * tensor.rank, number, dtype=tensor.dtype))
    return Tensor(tensor.dtype, tensor.shape, tensor.source, number)


def scalar(number: Number, dtype: torch.dtype | None = None) -> Tensor:
    """A tensor with no axes."""
    own = DTYPES[symbols.kind_of(number)]
    if not isinstance(number, Sym):
        return constant(torch.tensor(number, dtype=own).to(dtype or own))
    one = wrap(value_of(number), [1])
    return with_number(emit("Squeeze", [one, ints([0])], own, []), number).to(dtype)


def item(x: Tensor) -> Number:
    if x.constant is not None:
        return x.constant.item()
    if x.number is not None:
        return x.number
    kind = float if x.is_float else bool if x.dtype == torch.bool else int
    return symbols.make("item", kind, x.value)


def ints(sizes: Sequence[Size]) -> Tensor:
    if not any(isinstance(size, Sym) for size in sizes):
        return constant(torch.tensor(list(sizes), dtype=torch.int64))
    parts = [wrap(value_of(symbols.to_int(size)), [1]) for size in sizes]
    return parts[0] if len(parts) == 1 else emit("Concat", parts, torch.int64, [len(parts)], axis=0)


def as_tensor(operand: Operand, dtype: torch.dtype | None = None) -> Tensor:
    return operand.to(dtype) if isinstance(operand, Tensor) else scalar(operand, dtype)


def result_type(a: Operand, b: Operand) -> torch.dtype:
    return _promoted(*(_category(x) for x in (a, b)))


def _category(x: Operand) -> Any:
    return (x.dtype, min(x.rank, 1)) if isinstance(x, Tensor) else symbols.kind_of(x)


@cache
def _promoted(a: Any, b: Any) -> torch.dtype:
    examples = [x(1) if isinstance(x, type) else torch.ones([1] * x[1], dtype=x[0]) for x in (a, b)]
    return torch.result_type(*examples)


def float_type(a: Operand, b: Operand) -> torch.dtype:
    dtype = result_type(a, b)
    return dtype if dtype.is_floating_point else torch.float32


def broadcast_shape(*shapes: Sequence[Size]) -> list[Size]:
    result: list[Size] = []
    for shape in shapes:
        pairs = zip_longest(reversed(result), reversed(shape), fillvalue=1)
        result = [_broadcast_size(a, b) for a, b in pairs][::-1]
    return result


def _broadcast_size(a: Size, b: Size) -> Size:
    if a == b or b == 1:
        return a
    if a == 1:
        return b
    for size in sorted((a, b), key=lambda size: isinstance(size, Sym)):
        if known(symbols.negation(symbols.equal(size, 1))):
            return size
    return a if known(symbols.equal(a, b)) else symbols.select(symbols.equal(a, 1), b, a)


def binary(
    op: str, a: Operand, b: Operand, dtype: torch.dtype | None = None, **more: Any
) -> Tensor:
    dtype = dtype or result_type(a, b)
    x, y = as_tensor(a, dtype), as_tensor(b, dtype)
    if op not in ("And", "Or", "Xor"):
        x, y = x.widened(), y.widened()
    shape = broadcast_shape(x.shape, y.shape)
    if op in _COMPARISONS:
        return emit(op, [x, y], torch.bool, shape)
    return emit(op, [x, y], x.dtype, shape, **more).to(dtype)


def where(condition: Tensor, a: Operand, b: Operand, dtype: torch.dtype | None = None) -> Tensor:
    dtype = dtype or result_type(a, b)
    x, y = as_tensor(a, dtype).widened(), as_tensor(b, dtype).widened()
    shape = broadcast_shape(condition.shape, x.shape, y.shape)
    return emit("Where", [condition.to(torch.bool), x, y], x.dtype, shape).to(dtype)
