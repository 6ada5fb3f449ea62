"""A tensor of more than 8 axes is kept flat, beside the list of its sizes.

A step along one axis sees it as three: all that come before, that one, and all that come after. A
permutation is a series of such steps, each of which moves one axis to the end. It declines any
other operator on so many axes, and an input or an output that has them.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import ClassVar

import onnx_ir as ir

from modelkiln.graph.inference import constant
from modelkiln.repairs.fault import Kind
from modelkiln.repairs.rule import Context, Emitter, NodeRule, RepairDeclined

MAX_RANK = 8
Size = int | ir.Value
_REDUCTIONS = {f"Reduce{name}" for name in ("Sum", "Mean", "Max", "Min", "Prod", "LogSumExp")}
ELEMENTWISE = {
    *("Abs", "Add", "And", "Cast", "Ceil", "Cos", "Div", "Elu", "Equal", "Erf", "Exp", "Floor"),
    *("Gelu", "Greater", "GreaterOrEqual", "Identity", "LeakyRelu", "Less", "LessOrEqual", "Log"),
    *("Max", "Min", "Mod", "Mul", "Neg", "Not", "Or", "Pow", "Reciprocal", "Relu", "Round"),
    *("Sigmoid", "Sign", "Sin", "Softplus", "Sqrt", "Sub", "Sum", "Tanh", "Where", "Xor", "Clip"),
}


class HighRank(NodeRule):
    code = "high-rank"
    summary = "Steps on a tensor of more than 8 axes now work on fewer axes, by merging some."
    order = 190
    targets = ("tensorrt",)
    cures = frozenset({Kind.TOO_MANY_AXES})
    most: ClassVar[int] = MAX_RANK

    def is_high(self, value: ir.Value, context: Context) -> bool:
        return (context.sizes.rank(value) or 0) > self.most

    def matches(self, node: ir.Node, context: Context) -> bool:
        reads, makes = (
            any(self.is_high(value, context) for value in values if value)
            for values in (node.inputs, node.outputs)
        )
        return reads and not makes

    def rewrite(self, node: ir.Node, g: Emitter) -> ir.Value:
        flat = _Flattener(g, self).made_by(node)
        return g.Reshape(flat.elements, g.shape(*flat.sizes), allowzero=1)


@dataclass(frozen=True)
class _Flat:
    elements: ir.Value
    """In their order, in any shape of few axes."""
    sizes: Sequence[Size]


class _Flattener:
    def __init__(self, g: Emitter, rule: HighRank) -> None:
        self.g, self._most, self._is_high = g, rule.most, rule.is_high
        self._known: dict[ir.Value, _Flat] = {}

    def of(self, value: ir.Value) -> _Flat:
        g, rank = self.g, self.g.rank(value)
        if value in self._known:
            return self._known[value]
        if not self._is_high(value, g.context):
            fixed = [g.sizes.fixed(value, axis) for axis in range(rank)]
            flat = _Flat(value, [g.dim(value, a) if s is None else s for a, s in enumerate(fixed)])
        elif (content := constant(value)) is not None:
            flat = _Flat(g.const(content.reshape(-1)), content.shape)
        elif maker := value.producer():
            with g.standing_for(maker):
                flat = self.made_by(maker)
        else:
            raise RepairDeclined(f"An input has {rank} axes.")
        return self._known.setdefault(value, flat)

    def made_by(self, node: ir.Node) -> _Flat:
        g, op, inputs = self.g, node.op_type, list(filter(None, node.inputs))
        x, axis = self.of(inputs[0]), node.attributes.get_int("axis", int(op == "Flatten"))
        sizes, rank = list(x.sizes), len(x.sizes)
        if op == "Shape":
            sizes = sizes[node.attributes.get_int("start", 0) : node.attributes.get_int("end")]
            return _Flat(g.shape(*sizes), [len(sizes)])
        if op == "Reshape":
            return _Flat(x.elements, self._reshaped(x, node, inputs[1]))
        if op == "Flatten":
            return _Flat(x.elements, [self._product(sizes[:axis]), self._product(sizes[axis:])])
        if op == "Unsqueeze":
            for place in self._axes(node, rank + len(self._axes(node, rank))):
                sizes.insert(place, 1)
            return _Flat(x.elements, sizes)
        if op == "Squeeze" and len(inputs) == 2:
            return _without(x, self._axes(node, rank))
        if op == "Transpose":
            return self._permuted(x, node.attributes.get_ints("perm") or range(rank)[::-1])
        if op == "Expand":
            return self._spread(x, self._broadcast([sizes, self._numbers(inputs[1])]))
        if op in ELEMENTWISE and len(inputs) == len(node.inputs):
            return self._elementwise(node, [self.of(value) for value in inputs])
        if op in _REDUCTIONS:
            for place in (axes := self._axes(node, rank) or list(range(rank))):
                x = self._along(x, place, lambda rows: g.op(op, rows, [1]))
            return x if node.attributes.get_int("keepdims", 1) else _without(x, axes)
        if op in ("Softmax", "LogSoftmax"):
            axis = node.attributes.get_int("axis", -1)
            return self._along(x, axis, lambda rows: g.op(op, rows, axis=1))
        if op == "Concat":
            rest = [self._rows(self.of(value), axis % rank) for value in inputs[1:]]
            return self._along(x, axis, lambda rows: g.Concat(rows, *rest, axis=1))
        if op == "Gather" and g.rank(inputs[1]) <= 1:
            indices = g.Reshape(inputs[1], [-1])
            x = self._along(x, axis, lambda rows: g.Gather(rows, indices, axis=1))
            return x if g.rank(inputs[1]) else _without(x, [axis % rank])
        if op == "Slice" and len(inputs) == len(node.inputs) >= 4:
            return self._sliced(x, inputs)
        raise RepairDeclined(f"It cannot rewrite {op} on more than {self._most} axes.", node=node)

    def _product(self, sizes: Sequence[Size]) -> Size:
        fixed = math.prod(size for size in sizes if isinstance(size, int))
        dynamic = [size for size in sizes if not isinstance(size, int)]
        return reduce(self.g.Mul, dynamic, self.g.const([fixed])) if dynamic else fixed

    def _rows(self, x: _Flat, axis: int) -> ir.Value:
        three = self._product(x.sizes[:axis]), x.sizes[axis], self._product(x.sizes[axis + 1 :])
        return self.g.Reshape(x.elements, self.g.shape(*three), allowzero=1)

    def _along(self, x: _Flat, axis: int, step: Callable[[ir.Value], ir.Value]) -> _Flat:
        axis %= len(x.sizes)
        rows = step(self._rows(x, axis))
        size = self.g.sizes.fixed(rows, 1) or self.g.dim(rows, 1)
        return _Flat(rows, [*x.sizes[:axis], size, *x.sizes[axis + 1 :]])

    def _axes(self, node: ir.Node, rank: int) -> list[int]:
        if not any(node.inputs[1:]):
            return []
        if (axes := constant(node.inputs[1])) is None:
            raise RepairDeclined("Its axes are computed at run time.", node=node)
        return sorted(int(axis) % rank for axis in axes)

    def _numbers(self, vector: ir.Value) -> list[Size]:
        g, contents = self.g, self.g.sizes.contents(vector) or []
        columns = [{int(c[n]) for c in contents} for n in range(g.most(vector, 0))]
        return [
            seen.pop() if len(seen) == 1 else g.Slice(vector, [n], [n + 1])
            for n, seen in enumerate(columns)
        ]

    def _reshaped(self, x: _Flat, node: ir.Node, shape: ir.Value) -> list[Size]:
        sizes = self._numbers(shape)
        if not node.attributes.get_int("allowzero"):
            sizes = [x.sizes[axis] if size == 0 else size for axis, size in enumerate(sizes)]
        if -1 in sizes:
            total, rest = self._product(x.sizes), self._product([s for s in sizes if s != -1])
            if isinstance(total, int) and isinstance(rest, int):
                sizes[sizes.index(-1)] = total // rest
            else:
                sizes[sizes.index(-1)] = self.g.Div(self.g.shape(total), self.g.shape(rest))
        return sizes

    def _permuted(self, x: _Flat, perm: Sequence[int]) -> _Flat:
        """Axes that stay neighbours move together, so most permutations take one step."""
        g, runs = self.g, list[list[int]]()
        moving = [axis for axis in range(len(perm)) if x.sizes[axis] != 1]
        for axis in (axis for axis in perm if axis in moving):
            if runs and moving.index(axis) == moving.index(runs[-1][-1]) + 1:
                runs[-1].append(axis)
            else:
                runs.append([axis])
        order, elements = sorted(runs), x.elements
        size = {run[0]: self._product([x.sizes[axis] for axis in run]) for run in runs}
        if len(runs) > self._most:
            for run in runs:
                rows = self._rows(_Flat(elements, [size[r[0]] for r in order]), order.index(run))
                elements = g.Transpose(rows, perm=[0, 2, 1])
                order.append(order.pop(order.index(run)))
        elif runs != order:
            merged = g.Reshape(elements, g.shape(*(size[r[0]] for r in order)), allowzero=1)
            elements = g.Transpose(merged, perm=[order.index(run) for run in runs])
        return _Flat(elements, [x.sizes[axis] for axis in perm])

    def _broadcast(self, shapes: Sequence[Sequence[Size]]) -> list[Size]:
        rank, result = max(map(len, shapes)), list[Size]()
        aligned: list[list[Size]] = [[*[1] * (rank - len(sizes)), *sizes] for sizes in shapes]
        for column in zip(*aligned, strict=True):
            others = [size for size in column if size != 1] or [1]
            fixed = [size for size in others if isinstance(size, int)]
            result.append(fixed[0] if fixed else reduce(self.g.Max, others))
        return result

    def _spread(self, x: _Flat, sizes: Sequence[Size]) -> _Flat:
        g = self.g
        x = _Flat(x.elements, [1] * (len(sizes) - len(x.sizes)) + [*x.sizes])
        for axis, size in enumerate(sizes):
            if x.sizes[axis] != size:
                rows = g.Expand(self._rows(x, axis), g.shape(1, size, 1))
                x = _Flat(rows, [*x.sizes[:axis], size, *x.sizes[axis + 1 :]])
        return x

    def _elementwise(self, node: ir.Node, operands: Sequence[_Flat]) -> _Flat:
        g, sizes = self.g, self._broadcast([x.sizes for x in operands])
        flat = [
            g.Reshape(self._spread(x, sizes).elements, [-1]) if x.sizes else x.elements
            for x in operands
        ]
        return _Flat(g.like(node, flat)[0], sizes)

    def _sliced(self, x: _Flat, inputs: Sequence[ir.Value]) -> _Flat:
        g = self.g
        for n, axis in enumerate(self._numbers(inputs[3])):
            if not isinstance(axis, int):
                raise RepairDeclined("The axes of its slice are computed at run time.")
            start, end, _, *step = (g.Slice(vector, [n], [n + 1]) for vector in inputs[1:])
            rows = g.Slice(self._rows(x, axis := axis % len(x.sizes)), start, end, [1], *step)
            x = _Flat(rows, [*x.sizes[:axis], g.dim(rows, 1), *x.sizes[axis + 1 :]])
        return x


def _without(x: _Flat, axes: Sequence[int]) -> _Flat:
    return _Flat(x.elements, [size for axis, size in enumerate(x.sizes) if axis not in axes])
