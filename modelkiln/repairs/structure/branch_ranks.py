"""f(a if c else b) = f(a) if c else f(b).

Where the sides of an If give different numbers of axes, the steps after it move into both sides,
as far as the numbers differ. It declines if they still differ at an output. A side that no size
in the range takes is left out.
"""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from modelkiln.graph import nesting
from modelkiln.graph.sizes import Sizes
from modelkiln.repairs.fault import Kind
from modelkiln.repairs.rule import Context, Emitter, NodeRule, RepairDeclined
from modelkiln.repairs.structure import size_conditions
from modelkiln.repairs.structure.copier import Copier, condition_of, sides

COMPARISONS = ("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual")
_KEEP_THE_VALUE = ("Cast", "Identity", "Not", "Reshape", "Squeeze", "Unsqueeze")


class BranchRanks(NodeRule):
    code = "branch-ranks"
    summary = (
        "The steps after a branch were moved into both of its sides, until both sides give the "
        "same number of axes."
    )
    order = 160
    targets = ("tensorrt", "executorch")
    cures = frozenset({Kind.BRANCH_RANKS, Kind.BRANCH_SHAPES})
    is_loose = True

    def matches(self, node: ir.Node, context: Context) -> bool:
        sizes = context.sizes
        return size_conditions.follows_sizes(node, sizes) and (
            any(_varies(value, sizes) for value in node.outputs)
            or _only_side(node, sizes) is not None
        )

    def apply(self, nodes: Sequence[ir.Node], context: Context) -> None:
        for node in nodes:
            is_moved = _only_side(node, context.sizes) is None
            super().apply([node], context)
            if is_moved and context.changes:  # it may have taken the others along
                break

    def rewrite(self, node: ir.Node, g: Emitter) -> Sequence[ir.Value | None]:
        if (side := _only_side(node, g.sizes)) is not None:
            return Copier(g).graph(side)
        tail = _tail(node, g.sizes)
        moved = {node, *tail, *(inner for step in tail for inner in nesting.inside(step))}
        exits = [
            value
            for step in (node, *tail)
            for value in step.outputs
            if value.is_graph_output() or not moved.issuperset(value.consumers())
        ]
        if any(_varies(value, g.sizes) for value in exits):
            raise RepairDeclined(
                "The two sides still differ in their number of axes at an output of the model."
            )

        def with_tail(side: ir.Graph) -> list[ir.Value]:
            copier = Copier(g)
            copier.known.update(zip(node.outputs, copier.graph(side), strict=True))
            copier.nodes(tail)
            return copier.get(exits)

        then, otherwise = sides(node)
        results = g.branch(
            condition_of(node), lambda: with_tail(then), lambda: with_tail(otherwise)
        )
        g.substitute(list(zip(exits, results, strict=True)))
        return []


def _varies(value: ir.Value, sizes: Sizes) -> bool:
    return len({len(o.shape) for o in sizes.outlines(value) if o.shape is not None}) > 1


def _tail(node: ir.Node, sizes: Sizes) -> list[ir.Node]:
    """What depends on the node, up to the last step that reads a value of varying rank."""
    assert node.graph is not None
    reached, steps, needed = set(node.outputs), [], 0
    for step in node.graph:
        if read := reached.intersection(nesting.reads(step)):
            steps.append(step)
            reached.update(step.outputs)
            if any(_varies(value, sizes) for value in read):
                needed = len(steps)
    return steps[:needed]


def _only_side(node: ir.Node, sizes: Sizes) -> ir.Graph | None:
    """Where the condition compares two sizes whose ranges do not meet."""
    maker = condition_of(node).producer()
    while maker and maker.op_type in _KEEP_THE_VALUE:
        maker = condition_of(maker).producer()
    if not (maker and maker.op_type in COMPARISONS):
        return None
    a, b = (sizes.contents(value) for value in maker.inputs if value)
    if not (a and b and (outcomes := sizes.contents(condition_of(node)))):
        return None
    a, b = sorted((a, b), key=lambda arrays: min(array.min() for array in arrays))
    if max(array.max() for array in a) >= min(array.min() for array in b):
        return None
    return sides(node)[not outcomes[0].item()]
