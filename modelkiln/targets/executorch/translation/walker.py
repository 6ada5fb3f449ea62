"""Runs a graph's nodes through their rules, under torch's tracer."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor
from torch.fx import traceback
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from modelkiln.contracts.refusal import gist, lacks_memory
from modelkiln.graph.bounds import Bounds, Interval
from modelkiln.graph.size_arithmetic import objects
from modelkiln.targets.executorch.translation import formulas
from modelkiln.targets.executorch.translation.call import Call
from modelkiln.targets.executorch.translation.intervals import Intervals
from modelkiln.targets.executorch.translation.ranges import bounds_of
from modelkiln.targets.executorch.translation.rules import RULES
from modelkiln.targets.executorch.translation.undelegated import WITHHELD, Withholding
from modelkiln.targets.executorch.translation.values import (
    Constant,
    NoBound,
    Size,
    Symbolic,
    Untranslatable,
    Value,
    cast,
    constant_of,
    eagerly,
    is_fixed,
    read_size,
    shape_of,
    symbolic,
)

ORIGIN = "onnx_node"
"""In a traced node's custom metadata: the name of the ONNX node that it is part of."""
_CONTROL = ("If", "Loop", "Scan")
_FILLS = ("Expand", "ConstantOfShape", "Tile")
_MOST_FILLED = 4096
_MOST_BYTES = 2**32


class Walker:
    def __init__(
        self,
        constants: Mapping[ir.Value, Constant],
        bounds: Mapping[ir.Value, Interval],
        derived: Bounds,
        withholding: Withholding,
        outer: Walker | None = None,
        counters: Mapping[ir.Value, Interval] | None = None,
    ) -> None:
        """`bounds` are those that the spec gives the inputs' values. `counters` hold regardless."""
        self.derived, self._withholding = derived, withholding
        self._constants, self._bounds = constants, bounds
        self.values: dict[ir.Value, Value] = {}
        always, assumed = (outer._always, outer._assumed) if outer else (None, None)
        self._always: Intervals = Intervals(self.values, counters or {}, always)
        self._assumed: Intervals = Intervals(self.values, {**bounds, **(counters or {})}, assumed)
        self._read: dict[ir.Value, Constant | Symbolic] = {}

    def run(
        self,
        graph: ir.Graph,
        given: Mapping[ir.Value, Value],
        bounds: Mapping[ir.Value, Interval] | None = None,
    ) -> list[Value]:
        inner = Walker(self._constants, self._bounds, self.derived, self._withholding, self, bounds)
        inner.values.update(self._constants)
        inner.values.update(given)
        for node in graph:
            try:
                is_withheld = self._withholding.applies_to(node)
                with traceback.annotate({ORIGIN: node.name, WITHHELD: is_withheld}):
                    inner._step(node)
            except Exception as error:
                if lacks_memory(error):
                    raise
                found = _explained(error)
                found.node = found.node or node
                raise found from found.__cause__
        return [inner.values[value] for value in graph.outputs]

    def _step(self, node: ir.Node) -> None:
        call = Call(node, self)
        given = [value and self.values[value] for value in node.inputs]
        results: Any = None
        if any(isinstance(value, Symbolic) for value in given):
            results = formulas.computed(call, given)
        elif node.op_type not in _CONTROL and all(isinstance(v, Constant | None) for v in given):
            results = _folded(call)
        if results is None:
            results = RULES[node.op_type](call)
        results = results if isinstance(results, tuple) else (results,)
        for index, output in enumerate(node.outputs):
            if index < len(results) and results[index] is not None:
                self.values[output] = _with_capacity(results[index])
            elif call.wants(index):
                raise Untranslatable(f"it does not give the operator's output {index}")

    def sizes(self, value: ir.Value) -> list[Size]:
        found = self._as_sizes(value)
        if isinstance(found, Constant):
            return list(found.array.reshape(-1).tolist())
        if found.per != 1:
            raise Untranslatable("one of its sizes is not a whole number")
        return list(found.array.flat)

    def _as_sizes(self, value: ir.Value) -> Constant | Symbolic:
        """Reads as little as it can from the data, so that what is known of the rest is kept."""
        held, node = self.values[value], value.producer()
        if isinstance(held, Constant | Symbolic):
            return held
        if not isinstance(held, Tensor) or held.is_floating_point() or not _is_short(held):
            raise Untranslatable("it takes sizes from data that is not a few integers")
        if value not in self._read:
            found = None
            if (
                node is not None
                and node.op_type in formulas.OPERATORS
                and all(v is None or _holds_sizes(self.values.get(v)) for v in node.inputs)
            ):
                given = [operand and self._as_sizes(operand) for operand in node.inputs]
                found = formulas.computed(Call(node, self), given)
            self._read[value] = found or self._items(value)
        return self._read[value]

    def _items(self, value: ir.Value) -> Constant | Symbolic:
        held, (low, high) = self.values[value], self._assumed.of(value).ends
        assert isinstance(held, Tensor)
        line = cast(held, torch.int64).reshape(-1)
        if self._always.of(value).ends != (low, high):
            line = _failing_outside(line, low, high)
        items = [read_size(line[index], low, high) for index in range(held.numel())]
        return symbolic(objects(items).reshape(held.shape), held.dtype)


def _failing_outside(line: Tensor, low: float, high: float) -> Tensor:
    """The same numbers. One past the bounds, which the spec gave, makes an index out of range.

    The runtime keeps none of torch's assertions, and would go on with the size that was assumed.
    """
    inside = line if math.isinf(low) else line.clamp(min=math.floor(low))
    inside = inside if math.isinf(high) else inside.clamp(max=math.ceil(high))
    places = torch.arange(line.numel()) + cast(inside != line, torch.int64) * line.numel()
    return torch.index_select(line, 0, places)


def _is_short(x: Tensor) -> bool:
    return is_fixed(*shape_of(x)) and x.numel() <= formulas.MOST_ELEMENTS


def _holds_sizes(value: Value | None) -> bool:
    if isinstance(value, Tensor):  # arithmetic on a narrower type may wrap round
        return _is_short(value) and value.dtype in (torch.int64, torch.int32, torch.bool)
    return isinstance(value, Constant | Symbolic)


def _folded(call: Call) -> Any:
    """XNNPACK takes a weight only as a constant, and not as the result of a step."""
    with eagerly():
        results = RULES[call.op](call)
        if call.op in _FILLS and np.prod(getattr(results, "shape", ())) > _MOST_FILLED:
            return None
        return _as_constants(results)


def _as_constants(results: Any) -> Any:
    if isinstance(results, tuple | list):
        return type(results)(map(_as_constants, results))
    return constant_of(results) if isinstance(results, Tensor) else results


def _with_capacity(value: Value) -> Value:
    """The runtime allocates nothing, so each tensor has the capacity of its largest size."""
    if isinstance(value, Tensor) and not is_fixed(*(shape := shape_of(value))):
        capacity = math.prod(bounds_of(size)[1] for size in shape) * value.element_size()
        if capacity == math.inf:
            raise NoBound("the size of its result has no bound")
        if capacity >= _MOST_BYTES:
            raise NoBound(f"its result would need a capacity of {capacity / 2**30:,.0f} GB")
    return value


def _explained(error: Exception) -> Untranslatable:
    if isinstance(error, Untranslatable):
        return error
    found: Untranslatable
    if isinstance(error, GuardOnDataDependentSymNode):
        found = NoBound("it must know in advance a size that depends on the data")
    else:
        found = Untranslatable(f"torch cannot trace it: {gist(error).rstrip('.')}")
    found.__cause__ = error
    return found
