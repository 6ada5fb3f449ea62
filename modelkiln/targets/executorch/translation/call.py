"""What a rule is given, and the table of rules."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias, TypeVar

import onnx_ir as ir
import torch
from onnx_ir.tensor_adapters import to_torch_dtype
from torch import Tensor

from modelkiln.graph.bounds import Bounds, Interval
from modelkiln.graph.call import NodeCall
from modelkiln.graph.feeds import Array
from modelkiln.targets.executorch.translation.values import (
    Constant,
    Size,
    Untranslatable,
    Value,
    is_fixed,
    tensor_of,
)


class Scope(Protocol):
    values: dict[ir.Value, Value]
    derived: Bounds

    def sizes(self, value: ir.Value) -> list[Size]:
        """Its elements as sizes, read from the data if need be."""
        ...

    def run(
        self,
        graph: ir.Graph,
        given: Mapping[ir.Value, Value],
        bounds: Mapping[ir.Value, Interval] | None = None,
    ) -> list[Value]:
        """The outputs of a graph that sees only `given`, and constants."""
        ...


@dataclass(frozen=True)
class Call(NodeCall):
    scope: Scope

    def type(self, name: str, default: torch.dtype = torch.float32) -> torch.dtype:
        return to_torch_dtype(ir.DataType(number)) if (number := self.attribute(name)) else default

    def value(self, index: int) -> Value:
        return self.scope.values[self.input(index)]

    def __getitem__(self, index: int) -> Tensor:
        return tensor_of(self.value(index))

    def bounds(self, index: int) -> Interval:
        """What an operand may hold, over the inputs' domain."""
        return self.scope.derived.of(self.input(index))

    def optional(self, index: int) -> Tensor | None:
        return self[index] if self.has(index) else None

    def tensors(self) -> list[Tensor]:
        return [self[index] for index in range(len(self.node.inputs))]

    def constant(self, index: int) -> Array | None:
        value = self.value(index) if self.has(index) else None
        return value.array if isinstance(value, Constant) else None

    def number(self, index: int, default: Any = None) -> Any:
        if not self.has(index):
            return default
        if (array := self.constant(index)) is None:
            raise Untranslatable(f"its operand {index} is computed, and must be a constant")
        return array.item()

    def sizes(self, index: int, default: Sequence[Size] = ()) -> list[Size]:
        return self.scope.sizes(self.input(index)) if self.has(index) else list(default)

    def ints(self, index: int, default: Sequence[int] = ()) -> list[int]:
        if not is_fixed(*(found := self.sizes(index, default))):
            raise Untranslatable(f"its operand {index} is computed, and must be a constant")
        return found


Rule: TypeAlias = Callable[[Call], "Value | tuple[Value | None, ...]"]
RULES: dict[str, Rule] = {}
"""By ONNX operator, from opset 18 on. A tuple is several outputs, and a list one sequence."""

R = TypeVar("R", bound=Rule)


def rule(*operators: str) -> Callable[[R], R]:
    def register(function: R) -> R:
        RULES.update(dict.fromkeys(operators, function))
        return function

    return register
