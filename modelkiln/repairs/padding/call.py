"""One node of the original graph with its operands, and the table of what handles each operator."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir.tensor_adapters import to_torch_dtype

from modelkiln.graph.call import NodeCall
from modelkiln.repairs.context import RepairDeclined
from modelkiln.repairs.padding.counts import bounded, capacity, ledger
from modelkiln.repairs.padding.values import Padded, padded
from modelkiln.tensors.builder import Node, Value, builder
from modelkiln.tensors.symbols import Number
from modelkiln.tensors.tensor import Size, Tensor, wrap


@dataclass(frozen=True)
class Site:
    """What an emitted node stands for."""

    node: ir.Node
    source: ir.Node | None = None
    """The latest node to have made a count, if this one had to be rewritten."""
    is_copy: bool = False


@dataclass(frozen=True)
class Call(NodeCall):
    operands: Sequence[Padded | None]

    def __getitem__(self, index: int) -> Padded:
        operand = self.operands[index]
        assert operand is not None
        return operand

    def optional(self, index: int) -> Padded | None:
        return self.operands[index] if index < len(self.operands) else None

    @property
    def given(self) -> list[Padded]:
        return [operand for operand in self.operands if operand is not None]

    @property
    def tensors(self) -> list[Tensor | None]:
        return [None if x is None else x.tensor for x in self.operands]

    def axis(self, *, rank: int | None = None) -> int:
        """The attribute, counted from the start of the first operand or of `rank` axes."""
        return int(self.attribute("axis") or 0) % (rank or self[0].rank)

    def numbers(self, index: int) -> list[Number]:
        """An operand that holds sizes. It is empty if left out."""
        if (operand := self.optional(index)) is None:
            return []
        if operand.numbers is None:
            raise self.decline("the number of sizes that it takes is not fixed")
        return list(operand.numbers.flat)

    def ints(self, index: int) -> list[int]:
        numbers = self.numbers(index)
        if not all(isinstance(number, int) for number in numbers):
            raise self.decline("its axes or steps are computed at run time")
        return numbers

    def decline(self, why: str) -> RepairDeclined:
        return RepairDeclined(f"Padding cannot pass through {self.op} here: {why}.", node=self.node)

    def only_along(self, x: Padded | None, axes: Sequence[int]) -> None:
        if x is not None and (others := set(x.padded_axes) - set(axes)):
            raise self.decline(f"the size of axis {min(others)} depends on the data")

    def again(self, tensors: Sequence[Tensor | None], *sizes: Sequence[Size]) -> list[Padded]:
        """The same operator on other tensors, given the sizes of each result.

        Each result must come out with the capacity that its sizes have.
        """
        shapes = [[*map(bounded, shape)] for shape in sizes]
        values = copy(self.node, values_of(tensors))
        pairs = zip(values, shapes, strict=False)
        return [padded(wrap(value, [*map(capacity, shape)]), shape) for value, shape in pairs]


def values_of(tensors: Sequence[Tensor | None]) -> list[Value | None]:
    return [None if tensor is None else tensor.value for tensor in tensors]


def copy(node: ir.Node, inputs: Sequence[Value | None], **graphs: Any) -> list[Value]:
    scope = builder().scope
    outputs = [Value(scope, dtype_of(value)) for value in node.outputs]
    site = Site(node, builder().site.source, is_copy=True)
    scope.nodes.append(Node(node.op_type, inputs, outputs, graphs, site))
    return outputs


def dtype_of(value: ir.Value) -> torch.dtype:
    if (dtype := value.dtype or ledger().context.sizes.dtype(value)) is None:
        if value.uses() or value.is_graph_output():
            raise RepairDeclined(
                "The type of one of the tensors is not known.", node=value.producer()
            )
        return torch.float32
    try:
        return to_torch_dtype(dtype)
    except TypeError:
        return torch.bits8  # only copied nodes can read such a tensor


Handler = Callable[[Call], Padded | Sequence[Padded]]
HANDLERS: dict[str, Handler] = {}


def handles(ops: str) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        HANDLERS.update(dict.fromkeys(ops.split(), handler))
        return handler

    return register
