"""A list of tensors of different shapes is a fixed row of tensors, each with a flag for presence.

Joining the list joins them all, with no elements from those that are absent. It applies once no
loop carries the list. It declines an insertion or a removal at a place that is not known.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import numpy as np
import onnx_ir as ir

from modelkiln.graph import nesting
from modelkiln.graph.inference import constant
from modelkiln.repairs.fault import Kind
from modelkiln.repairs.rule import Context, Emitter, RepairDeclined, Rule
from modelkiln.repairs.structure import sequences, size_conditions
from modelkiln.repairs.structure.copier import Copier, sides
from modelkiln.repairs.structure.size_conditions import INT64

_NODES_FOR_A_PIECE = 12


class RaggedSequence(Rule):
    code = "list-as-slots"
    summary = "A list of tensors of different shapes is kept as separate tensors."
    order = 130
    cures = frozenset({Kind.LIST})

    def matches(self, node: ir.Node, context: Context) -> bool:
        if not sequences.is_about_sequences(node):
            return False
        return not context.once(_outside_loops).isdisjoint((*node.inputs, *node.outputs))

    def apply(self, nodes: Sequence[ir.Node], context: Context) -> None:
        values = context.once(_outside_loops)
        sequences.rewrite(context, values, partial(_Slotter, values))


def _outside_loops(context: Context) -> set[ir.Value]:
    return {
        value
        for family in sequences.families(context.model)
        if all(member.producer() for member in family)
        for value in family
    }


@dataclass(frozen=True, eq=False)
class _Slot:
    item: ir.Value
    present: ir.Value | None = None
    """1 or 0; None if it always is."""
    follows_all: bool = False
    """Whether it is present only when every slot before it is."""

    def flag(self, g: Emitter) -> ir.Value:
        return self.present or g.const(1)


class _Slotter(Copier):
    def __init__(
        self, values: Collection[ir.Value], g: Emitter, known: dict[ir.Value, Any]
    ) -> None:
        super().__init__(g, known)
        self._values = values

    def node(self, node: ir.Node) -> Sequence[Any]:
        op, g = node.op_type, self.g
        if op in ("If", "Loop") or not any(
            v in self._values for v in (*node.inputs, *node.outputs)
        ):
            return super().node(node)
        axis = node.attributes.get_int("axis", 0)
        call: list[Any] = [op, *(value for value in self.get(node.inputs) if value is not None)]
        match call:
            case "SequenceEmpty" | "SequenceConstruct", *items:
                return [tuple(map(_Slot, items))]
            case "SplitToSequence", x, *split:
                return [_pieces(g, x, axis, node.attributes.get_int("keepdims", 1), *split)]
            case "SequenceInsert", slots, item:
                return [(*slots, _Slot(item))]
            case "SequenceInsert", slots, item, index if constant(index) == 0:
                return [(_Slot(item), *slots)]
            case "SequenceInsert", slots, item, index if (
                at := _place(g, slots, index)
            ) is not None:
                return [(*slots[:at], _Slot(item), *slots[at:])]
            case "SequenceErase", slots, *index if (at := _place(g, slots, *index)) is not None:
                return [(*slots[:at], *slots[at + 1 :])]
            case "SequenceLength", slots:
                return [_length(g, slots)]
            case "SequenceAt", slots, index if slots:
                return [_item(g, slots, index)]
            case "ConcatFromSequence", slots if slots:
                return [_joined(g, slots, axis, bool(node.attributes.get_int("new_axis")))]
            case "Identity", slots:
                return [slots]
        raise RepairDeclined(f"It cannot rewrite this {op}.", node=node)

    def branch(self, node: ir.Node) -> Sequence[Any]:
        """Slots that a side adds come out of the If. The other side gives a stand-in for each."""
        g, starts, results = self.g, [], []
        for graph in sides(node):
            with g.aside() as nodes:
                results.append(self.graph(graph))
            starts.append(nodes)
        rows: list[tuple[Any, ...]] = []
        plans: list[Any] = []
        for pair in zip(*results, strict=True):
            if not isinstance(pair[0], tuple):
                plans.append(len(rows))
                rows.append(pair)
                continue
            shared = next(
                (n for n, (a, b) in enumerate(zip(*pair, strict=False)) if a is not b), None
            )
            shared = min(map(len, pair)) if shared is None else shared
            plans.append((pair[0][:shared], added := []))
            for side, slots in enumerate(pair):
                for slot in slots[shared:]:
                    added.append((side, len(rows), slot.present is not None))
                    rows.append((slot.item, _stand_in(g, slot.item))[:: -1 if side else 1])
                    if slot.present is not None:
                        rows.append((slot.present, g.const(0))[:: -1 if side else 1])

        def finish(side: int) -> list[ir.Value]:
            g.resume(starts[side])
            return [row[side] for row in rows]

        [condition] = self.get(node.inputs)
        outputs = g.branch(condition, partial(finish, 0), partial(finish, 1)) if rows else []
        if outputs and any(isinstance(plan, tuple) for plan in plans):
            g.mark(outputs[0], nesting.WITHOUT_BRANCH)
        flags = size_conditions.flags(g, condition)

        def slot_of(side: int, row: int, has_flag: bool) -> _Slot:
            return _Slot(outputs[row], outputs[row + 1] if has_flag else flags[side])

        return [
            outputs[plan] if isinstance(plan, int) else (*plan[0], *(slot_of(*s) for s in plan[1]))
            for plan in plans
        ]


def _stand_in(g: Emitter, item: ir.Value) -> ir.Value:
    shape = [g.sizes.fixed(item, axis) or 0 for axis in range(g.rank(item))]
    return g.const(np.zeros(shape, g.dtype(item).numpy()))


def _pieces(
    g: Emitter, x: ir.Value, axis: int, keepdims: int, split: ir.Value | None = None
) -> tuple[_Slot, ...]:
    if split is not None and g.rank(split):
        if (count := g.sizes.fixed(split, 0)) is None:
            raise RepairDeclined("The number of pieces is not fixed.")
        return tuple(map(_Slot, g.multi("Split", count, x, g.cast(split, INT64), axis=axis)))
    step = g.const([1]) if split is None else g.Reshape(g.cast(split, INT64), [1])
    counts = g.sizes.contents(g.Div(g.Add(g.dim(x, axis), g.Sub(step, 1)), step))
    if counts is None:
        raise RepairDeclined("The shapes in the spec put no bound on the number of pieces.")
    least, most = (extreme(int(count.item()) for count in counts) for extreme in (min, max))
    g.context.afford(nodes=most * _NODES_FOR_A_PIECE)
    slots = []
    for number in range(most):
        start, size = g.Mul(step, number), g.dim(x, axis)
        if split is None and not keepdims:
            piece = g.Gather(x, g.scalar(g.Min(start, g.Sub(size, 1))), axis=axis)
        else:
            piece = g.Slice(x, start, g.Add(start, step), [axis])
        present = None if number < least else size_conditions.flags(g, g.Less(start, size))[0]
        slots.append(_Slot(piece, present, follows_all=True))
    return tuple(slots)


def _place(g: Emitter, slots: Sequence[_Slot], index: ir.Value | None = None) -> int | None:
    """Which slot an index means, if that is always the same one."""
    places = {-1} if index is None else {int(c.item()) for c in g.sizes.contents(index) or ()}
    if len(places) != 1:
        return None
    if (place := places.pop()) < 0:
        return None if any(slot.present for slot in slots[place:]) else len(slots) + place
    is_dense = place < len(slots) and slots[place].follows_all
    return place if is_dense or not any(slot.present for slot in slots[: place + 1]) else None


def _length(g: Emitter, slots: Sequence[_Slot]) -> ir.Value:
    flags = [slot.present for slot in slots if slot.present]
    return reduce(g.Add, flags, g.const(len(slots) - len(flags)))


def _item(g: Emitter, slots: Sequence[_Slot], index: ir.Value) -> ir.Value:
    if (place := _place(g, slots, index)) is not None and 0 <= place < len(slots):
        return slots[place].item
    index, weights = g.scalar(g.cast(index, INT64)), []
    index = g.Add(index, g.Mul(g.cast(g.Less(index, 0), INT64), _length(g, slots)))
    for slot in slots:
        weights.append(g.Mul(slot.flag(g), g.cast(g.Equal(index, 0), INT64)))
        index = g.Sub(index, slot.flag(g))
    return size_conditions.chosen(g, weights, [slot.item for slot in slots])


def _joined(g: Emitter, slots: Sequence[_Slot], axis: int, is_new: bool) -> ir.Value:
    items = [g.Unsqueeze(slot.item, [axis]) if is_new else slot.item for slot in slots]
    if not any(slot.present for slot in slots):
        return g.Concat(*items, axis=axis)
    rank = g.rank(items[0])
    axis %= rank
    pairs = list(zip(slots, items, strict=True))
    sure = [pair for pair in pairs if not pair[0].present][:1]

    def common(other: int) -> int | ir.Value:
        fixed = {g.sizes.fixed(item, other) for _, item in sure or pairs}
        if len(fixed) == 1 and (size := fixed.pop()) is not None:
            return size
        return reduce(g.Max, (g.Mul(g.dim(item, other), s.flag(g)) for s, item in sure or pairs))

    before, after = [*map(common, range(axis))], [*map(common, range(axis + 1, rank))]
    parts = []
    for slot, item in pairs:
        if slot.present:
            shape = g.shape(*before, g.Mul(g.dim(item, axis), slot.present), *after)
            item = g.Reshape(size_conditions.flat_if(g, slot.present, item), shape, allowzero=1)
        parts.append(item)
    return g.Concat(*parts, axis=axis)
