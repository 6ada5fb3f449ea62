"""Rewrites the nodes that touch a list into nodes on one tensor and a length."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import onnx_ir as ir

from modelkiln.graph import nesting
from modelkiln.graph.inference import constant
from modelkiln.graph.sizes import Sizes
from modelkiln.repairs.rule import Emitter, RepairDeclined
from modelkiln.repairs.structure import loops
from modelkiln.repairs.structure.copier import Copier, loosen, sides
from modelkiln.repairs.structure.size_conditions import INT64

_END = 2**31 - 1


def place_in_list(node: ir.Node) -> float | None:
    """Where an item is added or removed: None for the end, NaN if that is computed."""
    index = next(iter(node.inputs[1 + (node.op_type == "SequenceInsert") :]), None)
    if index is None:
        return None
    return math.nan if (content := constant(index)) is None else content.item()


@dataclass(frozen=True)
class _Stack:
    rows: ir.Value | None
    """None while it is empty, when the items' shape may not have been computed yet."""
    base: ir.Value | None = None
    more: int = 0
    """The length is `base + more`."""
    is_full: bool = True
    has_capacity: bool = False
    """Whether a loop or a branch around has made capacity for all that is added."""

    def length(self, g: Emitter) -> ir.Value:
        if self.base is None:
            return g.const(self.more)
        return g.Add(self.base, self.more) if self.more else self.base

    def valid(self, g: Emitter) -> ir.Value:
        if self.rows is None:
            raise RepairDeclined("The list is read while it is empty.")
        if self.is_full:
            return self.rows
        return g.Slice(self.rows, [0], g.Reshape(self.length(g), [1]), [0])


class Stacker(Copier):
    def __init__(
        self, items: dict[ir.Value, ir.Value], g: Emitter, known: dict[ir.Value, Any]
    ) -> None:
        super().__init__(g, known)
        self._items = items

    def node(self, node: ir.Node) -> Sequence[Any]:
        op, g, given = node.op_type, self.g, self.get(node.inputs)
        if op in ("If", "Loop") or self._items.keys().isdisjoint((*node.inputs, *node.outputs)):
            return super().node(node)
        axis = node.attributes.get_int("axis", 0)
        call: list[Any] = [op, *given]
        match call:
            case ("SequenceEmpty",):
                return [_Stack(None)]
            case "SequenceConstruct", *items:
                rows = g.Concat(*(g.Unsqueeze(item, [0]) for item in items), axis=0)
                return [_Stack(rows, more=len(items))]
            case "SplitToSequence", x, *_:
                rows = _moved(g, x, axis := axis % g.rank(x), 0)
                if node.attributes.get_int("keepdims", 1):
                    rows = g.Unsqueeze(rows, [axis + 1])
                return [_Stack(rows, g.scalar(g.dim(x, axis)))]
            case "SequenceInsert", stack, item, _ if place_in_list(node) == 0:
                return [self._put_first(stack, g.Unsqueeze(item, [0]))]
            case "SequenceInsert", stack, item, *_:
                return [self._pushed(stack, g.Unsqueeze(item, [0]))]
            case "SequenceErase", stack, _ if place_in_list(node) == 0 and stack.rows:
                first, rest = (
                    g.Slice(stack.rows, [0], [1], [0]),
                    g.Slice(stack.rows, [1], [_END], [0]),
                )
                rows = g.Concat(rest, first, axis=0)
                return [replace(stack, rows=rows, more=stack.more - 1, is_full=False)]
            case "SequenceErase", stack, *_:
                return [replace(stack, more=stack.more - 1, is_full=False)]
            case "SequenceLength", stack:
                return [stack.length(g)]
            case "SequenceAt", stack, index:
                index = g.scalar(g.cast(index, INT64))
                index = g.Add(index, g.Mul(g.cast(g.Less(index, 0), INT64), stack.length(g)))
                return [g.Gather(stack.rows or stack.valid(g), index, axis=0)]
            case "ConcatFromSequence", stack:
                return [_joined(g, stack.valid(g), axis, node.attributes.get_int("new_axis", 0))]
            case "Identity", stack:
                return [stack]
        raise RepairDeclined(f"It cannot rewrite {op} on a list.", node=node)

    def _pushed(self, stack: _Stack, row: ir.Value) -> _Stack:
        g, rows = self.g, stack.rows
        if not stack.has_capacity:
            rows = row if rows is None else g.Concat(rows, row, axis=0)
        if not stack.is_full:
            rows = g.ScatterND(rows, g.Reshape(stack.length(g), [1, 1]), row)
        return replace(stack, rows=rows, more=stack.more + 1)

    def _put_first(self, stack: _Stack, row: ir.Value) -> _Stack:
        rows = row if stack.rows is None else self.g.Concat(row, stack.rows, axis=0)
        if stack.has_capacity:
            rows = self.g.Slice(rows, [0], [-1], [0])
        return replace(stack, rows=rows, more=stack.more + 1)

    def branch(self, node: ir.Node) -> Sequence[Any]:
        g, outer = self.g, self.known.copy()
        passed = [value in self._items for value in node.outputs]
        families = {self._items[value] for value in node.outputs if value in self._items}
        entering = [v for v in nesting.reads(node) if self._items.get(v) in families]
        had_capacity = {self._items[v] for v in entering if self.known[v].has_capacity}
        self.known.update({v: self._with_capacity(self.known[v], v, node) for v in entering})
        then, otherwise = (
            partial(lambda side: _packed(g, self.graph(side)), side) for side in sides(node)
        )
        [condition] = self.get(node.inputs)
        results = _unpacked(g.branch(condition, then, otherwise), passed)
        self.known.update({value: outer[value] for value in entering})
        return [
            replace(result, has_capacity=self._items[value] in had_capacity) if is_list else result
            for result, value, is_list in zip(results, node.outputs, passed, strict=True)
        ]

    def loop(self, node: ir.Node) -> Sequence[Any]:
        g, body = self.g, loops.body_of(node)
        iterations, condition, *start = self.get(node.inputs)
        grown = {
            n: item for n in range(len(start)) if (item := self._each_iteration(node, n, start[n]))
        }
        kept = [n for n in range(len(start)) if n not in grown]
        passed = [isinstance(start[n], _Stack) for n in kept]
        steps: dict[int, int] = {}

        def iteration(number: ir.Value, *values: ir.Value) -> list[Any]:
            given = dict(zip(kept, _unpacked(values, passed), strict=True))
            for n, value in given.items():
                self.known[body.inputs[2 + n]] = value
                if not isinstance(value, _Stack):
                    loosen([value], [body.inputs[2 + n]])
            self.known.update({body.inputs[0]: number, body.inputs[1]: g.const(True)})
            self.nodes(inner for inner in body if inner not in grown.values())
            going, *last = self.get(body.outputs)
            for n, value in given.items():
                if isinstance(value, _Stack) and last[n].base is value.base:
                    steps[n] = last[n].more
            items = self.get(insert.inputs[1] for insert in grown.values())
            return [going, *_packed(g, [last[n] for n in kept]), *items, *last[len(start) :]]

        entering = [self._with_capacity(start[n], body.inputs[2 + n], node) for n in kept]
        packed = _packed(g, entering)
        outputs = g.loop(iterations, condition, packed, iteration)
        results = dict(zip(kept, _unpacked(outputs[: len(packed)], passed), strict=True))
        count = g.Max(g.scalar(iterations), 0) if loops.takes_every_iteration(node) else None
        for n, result in results.items():
            if not isinstance(result, _Stack):
                loosen([result], [node.outputs[n]])
                continue
            results[n] = replace(result, has_capacity=start[n].has_capacity)
            if count and n in steps:  # a size must not come out of a loop
                length = g.Add(start[n].length(g), g.Mul(count, steps[n]))
                results[n] = replace(results[n], base=length)
        for n, rows in zip(grown, outputs[len(packed) :], strict=False):
            is_reversed = place_in_list(grown[n]) == 0
            if is_reversed:
                rows = g.Slice(rows, [-1], [-_END], [0], [-1])
            if (
                start[n].rows is not None
            ):  # after no iteration at all, the items' shape is not known
                shape = g.shape(g.Reshape(count, [1]), g.Shape(start[n].rows, start=1))
                parts = [start[n].valid(g), g.Reshape(rows, shape, allowzero=1)]
                rows = g.Concat(*parts[:: -1 if is_reversed else 1], axis=0)
            results[n] = _Stack(rows, g.Add(start[n].length(g), count))
        return [*(results[n] for n in range(len(start))), *outputs[len(packed) + len(grown) :]]

    def _each_iteration(self, loop: ir.Node, index: int, start: Any) -> ir.Node | None:
        """The node that adds one item to a list that the loop does not read."""
        body = loops.body_of(loop)
        if (
            not isinstance(start, _Stack)
            or start.has_capacity
            or not loops.takes_every_iteration(loop)
        ):
            return None
        last, readers = body.outputs[1 + index], body.inputs[2 + index].consumers()
        insert = last.producer()
        is_only = insert and insert.op_type == "SequenceInsert" and [*readers] == [insert]
        return insert if is_only and not last.uses() else None

    def _with_capacity(self, stack: Any, value: ir.Value, node: ir.Node) -> Any:
        if not isinstance(stack, _Stack) or stack.has_capacity:
            return stack
        g, item = self.g, self._items[value]
        capacity = sum(
            _times_run(inner, node, g.sizes)
            for inner in nesting.inside(node)
            if inner.op_type == "SequenceInsert" and self._items.get(inner.outputs[0]) is item
        )
        if stack.rows is None:
            sizes = [self._size(item, axis, node) for axis in range(g.rank(item))]
        else:
            sizes = [g.dim(stack.rows, axis + 1) for axis in range(g.rank(item))]
        rows = g.Expand(g.const(0, g.dtype(item)), g.shape(max(capacity, 1), *sizes))
        rows = rows if stack.rows is None else g.Concat(stack.rows, rows, axis=0)
        return replace(stack, rows=rows, is_full=False, has_capacity=True)

    def _size(self, item: ir.Value, axis: int, node: ir.Node) -> int | ir.Value:
        """An axis of an item that is yet to be made, from a tensor that already has that size."""
        g = self.g
        if (fixed := g.sizes.fixed(item, axis)) is not None:
            return fixed
        points = [point for point in g.sizes.points if point.outline(item).reached]
        wanted = [point.outline(item).size(axis) for point in points]
        for value in (*nesting.reads(node), *g.context.model.graph.inputs):
            for other in range(0 if value in self._items else g.sizes.rank(value) or 0):
                if wanted == [point.outline(value).size(other) for point in points]:
                    return g.dim(self.known.get(value, value), other)
        raise RepairDeclined(
            "The shape of the list's items is not known until the first item is added.", node=node
        )


def _times_run(inner: ir.Node, outer: ir.Node, sizes: Sizes) -> int:
    around = []
    while inner is not outer and (owner := nesting.owner_of(inner.graph)):
        around.append(inner := owner)
    iterations = [loops.most_iterations(node, sizes) for node in around if node.op_type == "Loop"]
    if None in iterations:
        raise RepairDeclined(
            "The shapes in the spec put no bound on this list's length.", node=outer
        )
    return math.prod(count or 0 for count in iterations)


def _packed(g: Emitter, values: Sequence[Any]) -> list[ir.Value]:
    parts = [(v.rows, v.length(g)) if isinstance(v, _Stack) else (v,) for v in values]
    if not all(part[0] for part in parts):
        raise RepairDeclined("One side of a branch gives a list that is always empty.")
    return [value for part in parts for value in part if value]


def _unpacked(values: Sequence[ir.Value], are_lists: Sequence[bool]) -> list[Any]:
    rest = iter(values)
    return [
        _Stack(next(rest), next(rest), is_full=False, has_capacity=True) if is_list else next(rest)
        for is_list in are_lists
    ]


def _moved(g: Emitter, x: ir.Value, source: int, target: int) -> ir.Value:
    if source == target:
        return x
    order = [axis for axis in range(g.rank(x)) if axis != source]
    return g.Transpose(x, perm=[*order[:target], source, *order[target:]])


def _joined(g: Emitter, rows: ir.Value, axis: int, is_new: int) -> ir.Value:
    rank = g.rank(rows)
    x = _moved(g, rows, 0, axis := axis % (rank - 1 + is_new))
    if is_new:
        return x
    sizes = [g.dim(x, each) for each in range(rank)]
    sizes[axis : axis + 2] = [g.Mul(sizes[axis], sizes[axis + 1])]
    return g.Reshape(x, g.shape(*sizes), allowzero=1)
