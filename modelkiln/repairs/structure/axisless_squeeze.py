"""A Squeeze that names no axes drops those of size 1: always, or by a branch on a dynamic size.

It declines if more than three dynamic axes can be 1, since each doubles the cases.
"""

from __future__ import annotations

import onnx_ir as ir

from modelkiln.repairs.fault import Kind
from modelkiln.repairs.rule import Context, Emitter, NodeRule, RepairDeclined

_MOST_DYNAMIC_AXES = 3


class AxislessSqueeze(NodeRule):
    code = "free-squeeze"
    summary = "A squeeze() with no arguments became one that names the axes to drop."
    order = 150
    targets = ("tensorrt", "executorch")
    cures = frozenset({Kind.SQUEEZE_RANKS, Kind.DYNAMIC_SQUEEZE})
    is_loose = True
    operators = ("Squeeze",)

    def is_refused(self, node: ir.Node, context: Context) -> bool:
        if any(node.inputs[1:]) or (x := node.inputs[0]) is None:
            return False
        return any(context.sizes.fixed(x, a) is None for a in range(context.sizes.rank(x) or 0))

    def rewrite(self, node: ir.Node, g: Emitter) -> ir.Value:
        [x] = filter(None, node.inputs)
        axes = range(g.rank(x))
        always = [axis for axis in axes if g.sizes.fixed(x, axis) == 1]
        dynamic = [
            a for a in axes if g.sizes.fixed(x, a) is None and (g.sizes.least(x, a) or 0) <= 1
        ]
        if len(dynamic) > _MOST_DYNAMIC_AXES or g.sizes.follows_data(x):
            raise RepairDeclined(
                "Which of its axes have size 1 depends on the data, or on too many dynamic sizes."
            )

        def without(dropped: list[int], undecided: list[int]) -> list[ir.Value]:
            if not undecided:
                return [g.Squeeze(x, sorted(dropped)) if dropped else g.Identity(x)]
            axis, *rest = undecided
            return g.branch(
                g.scalar(g.Equal(g.dim(x, axis), 1)),
                lambda: without([*dropped, axis], rest),
                lambda: without(dropped, rest),
            )

        return without(always, dynamic)[0]
