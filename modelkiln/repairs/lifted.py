"""Lets a rule be written on symbolic tensors, so that it shares the lifter's algorithms."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from onnx_ir.tensor_adapters import to_torch_dtype

from modelkiln.graph import inference
from modelkiln.graph.call import NodeCall
from modelkiln.repairs.rule import Context, Emitter, NodeRule, RepairDeclined
from modelkiln.tensors import arrays, symbols
from modelkiln.tensors.builder import Scope, Value, builder, building
from modelkiln.tensors.errors import CannotLift, NeedsCase
from modelkiln.tensors.number_nodes import onnx_type
from modelkiln.tensors.onnx_model import prune, tensor_of
from modelkiln.tensors.tensor import Size, Tensor, constant

Results = Tensor | Sequence[Tensor | None]
_SAMPLING_MODES_SINCE_20 = {"bilinear": "linear", "bicubic": "cubic"}


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    return node.attributes[name].value if name in node.attributes else default


def operand(node: ir.Node, index: int) -> ir.Value | None:
    return node.inputs[index] if index < len(node.inputs) else None


@dataclass(frozen=True)
class Call(NodeCall):
    """A node's inputs as symbolic tensors.

    The known bounds of sizes are sampled, so a dynamic size is taken to be any size at all, and the
    result is right whatever it is. Bounds only choose between methods.
    """

    g: Emitter
    values: dict[Value, ir.Value] = field(default_factory=dict)

    def __getitem__(self, index: int) -> Tensor:
        return self.lift(self.input(index))

    def optional(self, index: int) -> Tensor | None:
        return self[index] if self.has(index) else None

    def lift(self, value: ir.Value, *, bounded: bool = False) -> Tensor:
        """`bounded` is for a method whose own size must be chosen in advance."""
        try:
            dtype = to_torch_dtype(self.g.dtype(value))
        except TypeError:
            raise RepairDeclined(
                f"It cannot rewrite a tensor of type {self.g.dtype(value).name.lower()}."
            ) from None
        if dtype != torch.bfloat16 and (array := inference.constant(value)) is not None:
            return constant(torch.tensor(array))
        self.values[source := Value(builder().root, dtype)] = value
        axes = range(self.g.rank(value))
        source.rank = len(axes)
        shape = (self._size(source, value, axis, bounded) for axis in axes)
        return Tensor(dtype, tuple(shape), source)

    def _size(self, source: Value, value: ir.Value, axis: int, bounded: bool) -> Size:
        if value.shape is not None and isinstance(size := value.shape[axis], int):
            return size
        is_sure = bounded or not self.g.context.shapes.dynamic
        if is_sure and (fixed := self.g.sizes.fixed(value, axis)) is not None:
            return fixed
        most = self.g.most(value, axis) if bounded else math.inf
        return symbols.make("size", int, source, axis, bounds=(0, most))

    def sizes(self, index: int, *, bounded: bool = False) -> list[Size]:
        """An input that holds sizes."""
        value = self.input(index)
        line = arrays.flat(self[index])
        if line.constant is not None:
            return list(line.constant.tolist())
        known = self.g.sizes.contents(value)
        if known is not None and not self.g.context.shapes.dynamic:
            return list(known[0].reshape(-1).tolist())
        most = max(int(each.max()) for each in known) if known and bounded else math.inf
        parts = (arrays.take(line, 0, at) for at in range(self.g.sizes.elements(value) or 0))
        return [symbols.make("item", int, part.value, bounds=(0, most)) for part in parts]


class LiftedRule(NodeRule):
    """Computes a node on symbolic tensors.

    It waits until no size of the node's inputs depends on the data, since it may emit a Loop.
    """

    @abstractmethod
    def compute(self, call: Call) -> Results: ...

    def matches(self, node: ir.Node, context: Context) -> bool:
        return super().matches(node, context) and not _reads_a_count(node, context)

    def awaits_padding(self, node: ir.Node, context: Context) -> bool:
        return super().matches(node, context) and _reads_a_count(node, context)

    def rewrite(self, node: ir.Node, g: Emitter) -> Sequence[ir.Value | None]:
        return emitted(self.compute, g)


def emitted(compute: Callable[[Call], Results], g: Emitter) -> list[ir.Value | None]:
    """Emits what `compute` makes of the emitter's node, and gives a value for each used output."""
    with building() as records:
        call = Call(g.origin, g)
        try:
            results = compute(call)
        except CannotLift as error:
            raise RepairDeclined(f"It cannot be rewritten: {error}.") from error
        except NeedsCase as error:
            raise RepairDeclined(
                "It needs a fixed size where the graph has a dynamic one."
            ) from error
        given = [results] if isinstance(results, Tensor) else results
        values = [
            new.value if new is not None and (old.uses() or old.is_graph_output()) else None
            for old, new in zip(g.origin.outputs, given, strict=False)
        ]
        records.root.outputs = [value for value in values if value]
        prune(records.root, set())
        copier = _Copier(g, call.values)
        copier.copy(records.root)
        return [copier.made(value) if value else None for value in values]


class _Copier:
    """Hands each record to the emitter, which spells it for the graph's opset and counts it."""

    def __init__(self, g: Emitter, values: dict[Value, ir.Value]) -> None:
        self._g, self._values = g, values

    def made(self, value: Value) -> ir.Value:
        if value not in self._values:
            assert value.constant is not None
            self._values[value] = self._g.const(
                np.array(tensor_of(value.constant).numpy(), order="C")
            )
        return self._values[value]

    def copy(self, scope: Scope) -> None:
        for node in scope.nodes:
            inputs = [value and self.made(value) for value in node.inputs]
            attributes = dict(node.attributes)
            if node.op == "GridSample" and self._g.context.opset >= 20:
                mode = attributes["mode"]
                attributes["mode"] = _SAMPLING_MODES_SINCE_20.get(mode, mode)
            if node.op == "Loop":
                outputs = self._loop(attributes["body"], *inputs)
            else:
                outputs = self._g.multi(node.op, len(node.outputs), *inputs, **attributes)
            for value, output in zip(node.outputs, outputs, strict=True):
                output.dtype = onnx_type(value.dtype)
                if output.shape is None and value.rank is not None:
                    output.shape = ir.Shape([None] * value.rank)
                self._values[value] = output

    def _loop(self, body: Scope, iterations: Any, going: Any, *carried: Any) -> list[ir.Value]:
        def step(iteration: ir.Value, *state: ir.Value) -> list[ir.Value]:
            self._values.update(zip(body.inputs, (iteration, going, *state), strict=True))
            self.copy(body)
            return [*map(self.made, body.outputs)]

        return self._g.loop(iterations, going, carried, step)


def _reads_a_count(node: ir.Node, context: Context) -> bool:
    return any(context.sizes.follows_data(value) for value in node.inputs if value)
