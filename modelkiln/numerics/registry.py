"""The table of corrections, and what each is given."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.tensor_adapters import to_torch_dtype

from modelkiln.contracts.domain import ValueRange
from modelkiln.graph.bounds import Bounds, Interval
from modelkiln.graph.call import NodeCall
from modelkiln.graph.sizes import Sizes
from modelkiln.repairs.context import Context
from modelkiln.repairs.lifted import Call, Results
from modelkiln.tensors.tensor import Tensor, emit_many, wrap

_NO_LIMIT = 2**30
"""A model that was found to accept this was not found to reject anything."""
MOVES = ("Identity", "Reshape", "Unsqueeze", "Squeeze", "Expand", "Transpose")
"""Operators whose result has all of their first operand's numbers, and no others."""


@dataclass(frozen=True)
class Subject(NodeCall):
    """A node, with what is known about its operands over the whole domain."""

    context: Context

    @property
    def sizes(self) -> Sizes:
        return self.context.sizes

    def dtype(self, index: int = 0) -> ir.DataType:
        return self.sizes.dtype(self.input(index)) or ir.DataType.UNDEFINED

    def bounds(self, index: int = 0) -> Interval:
        return self.context.once(bounds_of).of(self.input(index))

    def numbers(self, index: int) -> list[Any] | None:
        """An operand that is the same for every input, such as axes. An absent one is empty."""
        if not self.has(index):
            return []
        contents = self.sizes.contents(self.input(index)) or ()
        found = {tuple(each.reshape(-1).tolist()) for each in contents}
        return list(found.pop()) if len(found) == 1 else None

    def ints(self, index: int) -> list[int] | None:
        return self.numbers(index)

    def axes(self) -> list[int]:
        """The axes that a reduction or a global pooling removes; none if they are not known."""
        rank = self.sizes.rank(self.input(0))
        return [] if rank is None else self.reduced_axes(rank) or []

    def lengths(self, axes: list[int]) -> dict[int, int]:
        """The greatest size of each of these axes of the first operand. An unknown one is 0."""
        return {axis: self.sizes.most(self.input(0), axis) or 0 for axis in axes}


Rewrite = Callable[[Call], Results]
Correction = Callable[[Subject], Rewrite | None]
"""Gives the rewrite that a node needs, or None if no value that it gets wrong can reach it."""

CORRECTIONS: defaultdict[str, list[Correction]] = defaultdict(list)


def corrects(*operators: str) -> Callable[[Correction], Correction]:
    def register(correction: Correction) -> Correction:
        for operator in operators:
            CORRECTIONS[operator].append(correction)
        return correction

    return register


def bounds_of(context: Context) -> Bounds:
    """An integer input that neither the spec nor the model bounds may hold all of its type."""
    shapes = context.shapes
    unbounded = {
        item.name: Interval(np.iinfo(item.element_type).min, np.iinfo(item.element_type).max)
        for item in shapes.inputs
        if "int" in item.element_type and _is_open(shapes.value_range(item.name))
    }
    return Bounds(context.model, shapes, unbounded)


def _is_open(values: ValueRange) -> bool:
    return values.basis == "default" or (values.basis == "model" and values.high >= _NO_LIMIT)


def again(call: Call, *first: Tensor, **changes: Any) -> list[Tensor]:
    """Emits the node once more, with other first operands. Its results keep their own types."""
    node = call.node
    inputs = [*first, *(call.optional(index) for index in range(len(first), len(node.inputs)))]
    attributes = {name: attribute.value for name, attribute in node.attributes.items()} | changes
    dtypes = [to_torch_dtype(call.g.dtype(value)) for value in node.outputs]
    results = emit_many(node.op_type, inputs, dtypes, **attributes)
    pairs = zip(results, node.outputs, strict=True)
    return [wrap(new, [None] * call.g.rank(old)) for new, old in pairs]


def is_constant(value: ir.Value, depth: int = 4) -> bool:
    """True for a weight, and for the few nodes in which an exporter wraps a number."""
    if (maker := value.producer()) is None:
        return value.const_value is not None
    inputs = maker.inputs[:1] if maker.op_type == "CastLike" else maker.inputs
    return depth > 0 and all(is_constant(each, depth - 1) for each in inputs if each)
