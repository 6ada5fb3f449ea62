"""Values that are made of tensors: complex, quantized and nested tensors, and dynamic lists."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from modelkiln.tensors import arrays, symbols
from modelkiln.tensors.builder import Value, builder
from modelkiln.tensors.errors import CannotLift
from modelkiln.tensors.number_nodes import onnx_type
from modelkiln.tensors.symbols import Number
from modelkiln.tensors.tensor import Size, Tensor, constant, item, scalar, wrap


@dataclass(frozen=True, eq=False)
class Composite:
    """A tensor of torch's that ONNX has no type for."""

    parts: tuple[Tensor, ...]

    @property
    def shape(self) -> tuple[Size, ...]:
        return self.parts[0].shape

    @property
    def rank(self) -> int:
        return self.parts[0].rank

    @property
    def visible(self) -> bool:
        return all(part.visible for part in self.parts)

    def map(self, change: Callable[[Tensor], Tensor]) -> Any:
        return replace(self, parts=tuple(map(change, self.parts)))


@dataclass(frozen=True, eq=False)
class Complex(Composite):
    """Its real and imaginary parts."""

    @property
    def dtype(self) -> torch.dtype:
        return self.parts[0].dtype.to_complex()


@dataclass(frozen=True, eq=False)
class Quantized(Composite):
    """Its integers, held exactly in one float32 tensor."""

    dtype: torch.dtype
    scale: float
    zero_point: int
    channels_last: bool = False
    """How torch would store it, which decides how its averaging kernels round ties."""


@dataclass(frozen=True, eq=False)
class Nested(Composite):
    """Sequences of different lengths: the padded batch, and a mask of what is real."""

    @property
    def dtype(self) -> torch.dtype:
        return self.parts[0].dtype


def from_torch(tensor: torch.Tensor) -> Tensor | Composite:
    if tensor.is_complex():
        tensor = tensor.resolve_conj()
        return Complex((constant(tensor.real), constant(tensor.imag)))
    if tensor.is_quantized and tensor.qscheme() == torch.per_tensor_affine:
        whole = constant(tensor.int_repr().float())
        return Quantized((whole,), tensor.dtype, tensor.q_scale(), tensor.q_zero_point())
    return constant(tensor)


@dataclass(frozen=True, eq=False)
class DynamicList:
    """A list whose length is known only at run time, as an ONNX sequence."""

    value: Value
    item_shape: tuple[Size | None, ...]
    """None where the items differ."""
    of_numbers: bool
    length: Size

    @classmethod
    def wrap(
        cls, value: Value, shape: Sequence[Size | None], of_numbers: bool, length: Size = None
    ) -> DynamicList:
        value.is_sequence, value.rank = True, None
        if length is None:
            length = symbols.make("length", int, value, bounds=(0, float("inf")))
        return cls(value, tuple(shape), of_numbers, length)

    @classmethod
    def empty(
        cls, dtype: torch.dtype, shape: Sequence[Size | None], of_numbers: bool
    ) -> DynamicList:
        [value] = builder().emit("SequenceEmpty", [], [dtype], dtype=onnx_type(dtype))
        return cls.wrap(value, shape, of_numbers, 0)

    def _emit(self, op: str, *inputs: Tensor, **attributes: Any) -> Value:
        values = [self.value, *(tensor.value for tensor in inputs)]
        return builder().emit(op, values, [self.value.dtype], **attributes)[0]

    def at(self, index: Number) -> Any:
        found = wrap(self._emit("SequenceAt", scalar(index)), self.item_shape)
        return item(found) if self.of_numbers else found

    def inserted(self, new: Any, index: Number = None) -> DynamicList:
        new = scalar(new) if symbols.is_number(new) else new
        same_kind = isinstance(new, Tensor) and new.dtype == self.value.dtype
        if not same_kind or new.rank != len(self.item_shape):
            raise CannotLift("a list of varying length holds items of different ranks or types")
        shape = [a if a == b else None for a, b in zip(self.item_shape, new.shape, strict=True)]
        value = self._emit("SequenceInsert", new, *([] if index is None else [scalar(index)]))
        return self.wrap(value, shape, self.of_numbers, self.length + 1)

    def without(self, index: Number) -> DynamicList:
        value = self._emit("SequenceErase", scalar(index))
        return self.wrap(value, self.item_shape, self.of_numbers, self.length - 1)

    def joined(self, dim: Number, *, stacked: bool) -> Tensor:
        shape = list(self.item_shape)
        axis = int(dim) % (len(shape) + stacked)
        if stacked:
            shape.insert(axis, self.length)
        else:
            shape[axis] = None if shape[axis] is None else shape[axis] * self.length
        return wrap(self._emit("ConcatFromSequence", axis=axis, new_axis=int(stacked)), shape)

    @classmethod
    def split(cls, x: Tensor, axis: int, size: Size | None) -> DynamicList:
        """Into pieces of `size`, or with None into single slices without the axis."""
        inputs = [x.value] if size is None else [x.value, scalar(size).value]
        [value] = builder().emit(
            "SplitToSequence", inputs, [x.dtype], axis=axis, keepdims=int(size is not None)
        )
        if size is None:
            return cls.wrap(value, x.shape[:axis] + x.shape[axis + 1 :], False, x.shape[axis])
        count = symbols.ceil_divide(x.shape[axis], size)
        return cls.wrap(value, x.resized(axis, None), False, count)


def as_real(x: Complex) -> Tensor:
    return arrays.stack(x.parts, -1)
