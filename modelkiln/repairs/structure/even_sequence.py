"""A list of tensors of one shape is one tensor with a first axis more, and a length.

A loop that adds one item in each iteration stacks them itself. Any other loop or branch is given
the tensor with capacity for all that it can add, so it declines if the iterations of such a loop
have no bound.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import onnx_ir as ir

from modelkiln.graph.sizes import Sizes
from modelkiln.repairs.fault import Kind
from modelkiln.repairs.rule import Context, Rule
from modelkiln.repairs.structure import loops, sequences
from modelkiln.repairs.structure.stacked_list import Stacker, place_in_list


class EvenSequence(Rule):
    code = "list-as-tensor"
    summary = "A list of tensors of one shape is kept as one tensor."
    order = 110
    cures = frozenset({Kind.LIST})

    def matches(self, node: ir.Node, context: Context) -> bool:
        if not sequences.is_about_sequences(node):
            return False
        return not context.once(_items).keys().isdisjoint((*node.inputs, *node.outputs))

    def apply(self, nodes: Sequence[ir.Node], context: Context) -> None:
        items = context.once(_items)
        sequences.rewrite(context, items, partial(Stacker, items))


def _items(context: Context) -> dict[ir.Value, ir.Value]:
    """For each sequence whose items all have one shape, a value that has their outline."""
    found: dict[ir.Value, ir.Value] = {}
    for family in sequences.families(context.model):
        makers = [node for value in family if (node := value.producer())]
        if any(map(_is_ragged, makers)) or any(
            node.op_type == "Loop" and loops.changes_shape(node, context.sizes) for node in makers
        ):
            continue
        items = [item for node in makers for item in _added_by(node)]
        if items and _are_alike(items, context.sizes):
            found |= dict.fromkeys(family, min(items, key=lambda item: str(item.name)))
    return found


def _is_ragged(node: ir.Node) -> bool:
    """Or is changed in the middle: only the ends of a stack can be."""
    if node.op_type in ("SequenceErase", "SequenceInsert"):
        return place_in_list(node) not in (
            (None, 0, -1) if node.op_type == "SequenceErase" else (None, 0)
        )
    return node.op_type == "SequenceMap" or (
        node.op_type == "SplitToSequence" and any(node.inputs[1:])
    )


def _added_by(node: ir.Node) -> list[ir.Value]:
    if node.op_type == "SplitToSequence":
        return list(node.outputs)
    if node.op_type in ("SequenceInsert", "SequenceConstruct"):
        return list(filter(None, node.inputs[1:2] if "Insert" in node.op_type else node.inputs))
    return []


def _are_alike(items: Sequence[ir.Value], sizes: Sizes) -> bool:
    if any(map(sizes.follows_data, items)):
        return False
    return all(
        len({found.shape for item in items if (found := point.outline(item)).reached}) <= 1
        for point in sizes.points
    )
