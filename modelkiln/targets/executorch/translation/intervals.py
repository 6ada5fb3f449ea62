"""The least and the most that a tensor's elements can be, for a size that is read from one."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import onnx_ir as ir
import torch

from modelkiln.targets.executorch.translation.ranges import bounds_of
from modelkiln.targets.executorch.translation.values import Constant, Symbolic, Value, plain

Interval = tuple[float, float]
ANY: Interval = (-math.inf, math.inf)

_OF_THE_FIRST = {"Identity", "Reshape", "Squeeze", "Unsqueeze", "Flatten", "Transpose", "Expand"}
_OF_THE_FIRST |= {"Tile", "Slice", "Split", "Gather", "GatherElements", "GatherND", "Compress"}
_OF_THE_FIRST |= {"ReduceMax", "ReduceMin", "ReduceMean", "TopK", "Unique"}
_FIXED: dict[str, Interval] = {"Sigmoid": (0, 1), "Softmax": (0, 1), "HardSigmoid": (0, 1)}
_FIXED |= dict.fromkeys(("Tanh", "Sin", "Cos", "Sign"), (-1, 1))
_SLACK = 1e-6
"""For rounding in float32."""


@dataclass
class Intervals:
    values: Mapping[ir.Value, Value]
    known: dict[ir.Value, Interval] = field(default_factory=dict)
    sources: dict[ir.Value, set[ir.Value]] = field(default_factory=dict)
    """For each that is known, the inputs whose `low` and `high` went into it."""
    _met: set[ir.Value] = field(default_factory=set)

    def of(self, value: ir.Value | None) -> Interval:
        if value is None:
            return ANY
        if value not in self.known:
            outer, self._met = self._met, set()
            low, high = self._find(value)
            self.sources[value], self._met = self._met, outer
            self.known[value] = (low, high) if low <= high else ANY  # which NaN is not
        self._met |= self.sources.get(value, set())
        return self.known[value]

    def _find(self, value: ir.Value) -> Interval:
        held, node = self.values.get(value), value.producer()
        if isinstance(held, Constant) and held.array.size:
            return float(held.array.min()), float(held.array.max())
        if isinstance(held, Symbolic):
            low, high = _hull(*map(bounds_of, held.array.flat))
            return low / held.per, high / held.per
        if not isinstance(held, torch.Tensor):
            return ANY
        if held.dtype == torch.bool:
            return 0, 1
        low, high = ANY if node is None else self._made_by(node, value, held.is_floating_point())
        if not held.is_floating_point() and held.dtype != torch.int64:
            limits = torch.iinfo(held.dtype)
            if low < limits.min or high > limits.max:  # it may have wrapped round
                return (limits.min, limits.max) if limits.bits == 8 else ANY
        return low, high

    def _made_by(self, node: ir.Node, value: ir.Value, is_float: bool) -> Interval:
        op = node.op_type
        if op in _FIXED:
            return _FIXED[op]
        if op in ("ArgMax", "ArgMin", "NonZero") or (op in ("TopK", "Unique") and value.index()):
            return 0, self._elements(node.inputs[0])
        if op in ("ReduceSum", "CumSum"):
            return _product(self.of(node.inputs[0]), (0, self._elements(node.inputs[0])), is_float)
        if op in _OF_THE_FIRST:
            return self.of(node.inputs[0])
        if op in ("Cast", "Floor", "Ceil", "Round"):
            low, high = self.of(node.inputs[0])
            return _whole(low, math.floor), _whole(high, math.ceil)
        if op == "Pad":
            fill = node.inputs[2] if len(node.inputs) > 2 else None
            return _hull(self.of(node.inputs[0]), self.of(fill) if fill else (0, 0))
        if op in ("Concat", "Where"):
            return _hull(*map(self.of, node.inputs[op == "Where" :]))
        if op in ("Min", "Max"):
            lows, highs = zip(*map(self.of, node.inputs), strict=True)
            return (min(lows), min(highs)) if op == "Min" else (max(lows), max(highs))
        if op in ("Clip", "Relu", "Abs", "Neg", "Add", "Sub", "Mul", "Div", "Mod"):
            return _arithmetic(node, [*map(self.of, node.inputs)], is_float)
        return ANY

    def _elements(self, value: ir.Value | None) -> float:
        held = self.values.get(value) if value else None
        if isinstance(held, Constant | Symbolic):
            return held.array.size
        return bounds_of(plain(held.numel()))[1] if isinstance(held, torch.Tensor) else math.inf


def _arithmetic(node: ir.Node, given: list[Interval], is_float: bool) -> Interval:
    op, (low, high) = node.op_type, given[0]
    if op == "Clip":
        for operand, limit, pick in zip(node.inputs[1:], given[1:], (max, min), strict=False):
            if operand is not None:
                low, high = pick(low, limit[0]), pick(high, limit[1])
        return low, high
    if op in ("Relu", "Abs"):
        return max(low, 0), max(high, -low if op == "Abs" else 0)
    if op == "Neg":
        return -high, -low
    other_low, other_high = given[1]
    if op == "Add":
        return low + other_low, high + other_high
    if op == "Sub":
        return low - other_high, high - other_low
    if op == "Mul":
        return _product(given[0], given[1], is_float)
    if other_low <= 0:
        return ANY
    if op == "Mod":
        return -other_high if low < 0 else 0, other_high
    low, high = _product(given[0], (1 / other_high, 1 / other_low), True)
    return (low, high) if is_float else (_whole(low, math.floor), _whole(high, math.ceil))


def _product(a: Interval, b: Interval, is_float: bool) -> Interval:
    corners = [x * y if x and y else 0 for x in a for y in b]
    low, high = min(corners), max(corners)
    return (low - abs(low) * _SLACK, high + abs(high) * _SLACK) if is_float else (low, high)


def _hull(*intervals: Interval) -> Interval:
    return min(low for low, _ in intervals), max(high for _, high in intervals)


def _whole(number: float, rounding: Callable[[float], int]) -> float:
    return rounding(number) if math.isfinite(number) else number
