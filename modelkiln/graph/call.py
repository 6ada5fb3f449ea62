"""Reads a node's operands and attributes. Each table of rules adds what it knows of the values."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from typing import Any

import onnx
import onnx_ir as ir

from modelkiln.graph.inference import small_constant


@dataclass(frozen=True)
class NodeCall:
    node: ir.Node

    @property
    def op(self) -> str:
        return self.node.op_type

    def attribute(self, name: str, default: Any = None) -> Any:
        """The node's attribute; else `default`, or the default in ONNX's latest opset."""
        if (found := self.node.attributes.get(name)) is not None:
            return list(found.value) if isinstance(found.value, tuple) else found.value
        return _defaults(self.op).get(name) if default is None else default

    def has(self, index: int) -> bool:
        """Whether the operand is given."""
        return index < len(self.node.inputs) and self.node.inputs[index] is not None

    def wants(self, index: int) -> bool:
        """Whether anything reads the result."""
        return any(v.uses() or v.is_graph_output() for v in self.node.outputs[index : index + 1])

    def input(self, index: int) -> ir.Value:
        value = self.node.inputs[index]
        assert value is not None
        return value

    def ints(self, index: int) -> list[int] | None:
        """A constant operand, such as axes. It is empty if left out, and None if computed."""
        if not self.has(index):
            return []
        array = small_constant(self.input(index))
        return None if array is None else list(array.reshape(-1).tolist())

    def reduced_axes(self, rank: int) -> list[int] | None:
        """The axes that a reduction or a running sum works along. None if they are computed."""
        if self.op.startswith(("Global", "Instance")):
            return list(range(2, rank))
        if (named := self.ints(1)) is None:
            return None
        if named := named or self.attribute("axes"):
            return sorted({axis % rank for axis in named if rank})
        return [] if self.attribute("noop_with_empty_axes") else list(range(rank))


@cache
def _defaults(op: str) -> dict[str, Any]:
    attributes = onnx.defs.get_schema(op).attributes if onnx.defs.has(op) else {}
    given = {name: a.default_value for name, a in attributes.items() if a.default_value.type}
    return {name: ir.serde.deserialize_attribute(proto).value for name, proto in given.items()}
