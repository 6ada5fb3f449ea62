"""How a loop's state goes from turn to turn, which torch takes only in tensors of fixed shapes.

What changes its shape is carried as room for the largest, and its sizes. A list that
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
    rooms: dict[int, int]
    """For each axis that changes."""
    growth: int | None
    """Of a list whose items have a fixed length: what the first turn added."""
    join: Join | None

    @staticmethod
    def between(before: Value, new: Tensor, turns: float, join: Join | None) -> Carrier:
        """From the state before and after a turn. A later turn that grows more fails the run."""
        if join and isinstance(before, list) and not before:
            sizes = shape_of(new)
            sizes[join[0]] = 0
            before = [Joined(torch.zeros(sizes, dtype=new.dtype), join)]
        start, rooms, growth = end_of(before, join), {}, None
        if start.ndim != new.ndim:
            raise NoBound("a tensor changes its rank from turn to turn")
        with disable_proxy_modes_tracing():
            for axis, (a, b) in enumerate(zip(shape_of(start), shape_of(new), strict=True)):
                if not holds(a == b):
                    growth = plain(b - a)
                    room = bounds_of(a)[1] + (0 if holds(b <= a) else turns * bounds_of(growth)[1])
                    if not math.isfinite(room):
                        raise NoBound("a tensor grows from turn to turn, and nothing bounds it")
                    rooms[axis] = int(room)
        return Carrier(start, rooms, growth if join and is_fixed(growth) else None, join)

    def packed(self, value: Value) -> list[Tensor]:
        x, amounts = end_of(value, self.join), list[Size]()
        if not self.rooms:
            return [x]
        for axis, size in enumerate(shape_of(x)):
            torch._check((spare := self.rooms.get(axis, size) - size) >= 0)
            amounts = [0, plain(spare), *amounts]
        sizes: list[Size] = [x.shape[axis] for axis in self.rooms]
        lengths = [torch.scalar_tensor(size, dtype=torch.int64) for size in sizes]
        return [torch.constant_pad_nd(x, amounts), *lengths]

    def unpacked(self, given: Iterator[Tensor], turns: Size | None = None) -> Value:
        """`turns` is given if each of so many has added the same."""
        x = next(given)
        for axis, room in self.rooms.items():
            count = next(given)
            if turns is None or self.growth is None:
                x = narrowed(x, axis, 0, read_size(count, 0, room))
            else:
                x = narrowed(x, axis, 0, self.start.shape[axis] + turns * self.growth)
        return [Joined(x, self.join)] if self.join else x
