"""A side of an If that fits only the sizes at which it is taken.

TensorRT checks the shapes of both sides at every size. What a side reads does not matter while it
is not taken, so it is then given tensors of sizes that it does fit.
"""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from modelkiln.repairs.fault import Kind
from modelkiln.repairs.rule import Change, Context, Emitter, RepairDeclined, Rule
from modelkiln.repairs.structure import size_conditions
from modelkiln.repairs.structure.copier import condition_of, sides

_GUARDED = "modelkiln.guarded"


class BranchGuard(Rule):
    code = "branch-guard"
    summary = "The side of a branch that is not taken now gets tensors of sizes that it accepts."
    order = 170
    targets = ("tensorrt",)
    cures = frozenset({Kind.UNFIT_SIDE, Kind.UNCHECKED_SIDE})
    is_loose = True

    def matches(self, node: ir.Node, context: Context) -> bool:
        return (
            size_conditions.follows_sizes(node, context.sizes)
            and _GUARDED not in node.metadata_props
            and any(size_conditions.unsteady(side, context.sizes) for side in sides(node))
        )

    def apply(self, nodes: Sequence[ir.Node], context: Context) -> None:
        for node in nodes:
            before, added = str(node), []
            for index, side in enumerate(sides(node)):
                readers, g = list(side.all_nodes()), Emitter(context, side[0])
                try:
                    with g.standing_for(node):
                        taken = size_conditions.flags(g, condition_of(node))[index]
                        others = size_conditions.guarded(g, node, index, taken)
                except RepairDeclined as decline:
                    g.discard()
                    context.declined.append(decline.at(node))
                    continue
                added += g.insert()
                for reader in readers:
                    for place, value in enumerate(reader.inputs):
                        reader.replace_input_with(place, value and others.get(value, value))
            node.metadata_props[_GUARDED] = "1"
            if added:
                context.changes.append(Change(node, before, added, removed=0))
