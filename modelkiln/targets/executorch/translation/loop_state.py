"""A loop's state, which torch carries between iterations only in tensors of fixed shapes.

What changes its shape is carried as capacity for the largest, and its sizes. A list that
is only added to and then joined is carried as the tensor that it will become.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import onnx_ir as ir
import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing

from modelkiln.targets.executorch.translation.ranges import bounds_of, holds
from modelkiln.targets.executorch.translation.rules.shapes import concatenated, narrowed
from modelkiln.targets.executorch.translation.values import (
    Join,
    Joined,
    NoBound,
    Size,
    Untranslatable,
    Value,
    is_fixed,
    plain,
    read_size,
    shape_of,
    tensor_of,
)

UNKNOWN_LENGTH = "the length of a list of tensors is not known in advance"


def joined(items: list[Value], join: Join) -> Tensor:
    if any(isinstance(item, Joined) and item.join != join for item in items):
        raise Untranslatable(UNKNOWN_LENGTH)
    axis, stacks = join
    parts = [
        item.whole
        if isinstance(item, Joined)
        else tensor_of(item).unsqueeze(axis)
        if stacks
        else tensor_of(item)
        for item in items
    ]
    return concatenated(parts, axis)


def join_of(sequence: ir.Value) -> Join | None:
    """How the list is joined in the end."""
    for node, index in sequence.uses():
        if node.op_type == "ConcatFromSequence":
            return node.attributes["axis"].as_int(), bool(node.attributes.get_int("new_axis", 0))
        later = {"Identity": 0, "SequenceInsert": 0, "Loop": index - 2}.get(node.op_type)
        if later is not None and (found := join_of(node.outputs[later])):
            return found
    return None


def end_of(value: Value, join: Join | None) -> Tensor:
    """The tensor that a state is, or that it will be joined to."""
    if not isinstance(value, list):
        return tensor_of(value)
    if join is None or not value:
        raise Untranslatable(UNKNOWN_LENGTH)
    return joined(value, join)


@dataclass(frozen=True)
class Carrier:
    start: Tensor
    capacities: dict[int, int]
    """For each axis that changes."""
    growth: int | None
    """Of a list whose items have a fixed length: what the first iteration added."""
    join: Join | None

    @staticmethod
    def between(before: Value, new: Tensor, iterations: float, join: Join | None) -> Carrier:
        """From the state around an iteration. A later one that grows more fails the run."""
        if join and isinstance(before, list) and not before:
            sizes = shape_of(new)
            sizes[join[0]] = 0
            before = [Joined(torch.zeros(sizes, dtype=new.dtype), join)]
        start, capacities, growth = end_of(before, join), {}, None
        if start.ndim != new.ndim:
            raise NoBound("a tensor changes its rank between iterations")
        with disable_proxy_modes_tracing():
            for axis, (a, b) in enumerate(zip(shape_of(start), shape_of(new), strict=True)):
                if not holds(a == b):
                    growth = plain(b - a)
                    capacity = bounds_of(a)[1] + (
                        0 if holds(b <= a) else iterations * bounds_of(growth)[1]
                    )
                    if not math.isfinite(capacity):
                        raise NoBound("a tensor grows between iterations, and nothing bounds it")
                    capacities[axis] = int(capacity)
        return Carrier(start, capacities, growth if join and is_fixed(growth) else None, join)

    def packed(self, value: Value) -> list[Tensor]:
        x, amounts = end_of(value, self.join), list[Size]()
        if not self.capacities:
            return [x]
        for axis, size in enumerate(shape_of(x)):
            torch._check((spare := self.capacities.get(axis, size) - size) >= 0)
            amounts = [0, plain(spare), *amounts]
        sizes: list[Size] = [x.shape[axis] for axis in self.capacities]
        lengths = [torch.scalar_tensor(size, dtype=torch.int64) for size in sizes]
        return [torch.constant_pad_nd(x, amounts), *lengths]

    def unpacked(self, given: Iterator[Tensor], iterations: Size | None = None) -> Value:
        """`iterations` is given if each of so many has added the same."""
        x = next(given)
        for axis, capacity in self.capacities.items():
            count = next(given)
            if iterations is None or self.growth is None:
                x = narrowed(x, axis, 0, read_size(count, 0, capacity))
            else:
                x = narrowed(x, axis, 0, self.start.shape[axis] + iterations * self.growth)
        return [Joined(x, self.join)] if self.join else x
