"""A tensor of `count` rows is the first `count` rows of one that has the most there can be.

The rules are one pass. They decline where a count has no bound, where padding would have to
pass through an operator that has no handler, and where a padded tensor would be too large.
"""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from modelkiln.repairs.padding.finding import holds_a_while, makes_a_count
from modelkiln.repairs.padding.propagation import pad
from modelkiln.repairs.rule import Context, Rule


class HiddenCounts(Rule):
    code = "hidden-count"
    summary = "A size that depends on the data became a fixed size and a count inside the graph."
    exact = False
    complaint = "shape tensor|isInFlight|IRecurrenceLayer"

    def matches(self, node: ir.Node, context: Context) -> bool:
        return makes_a_count(node, context)

    def apply(self, nodes: Sequence[ir.Node], context: Context) -> None:
        pad(context, may_change_outputs=self.changes_interface)


class BothSides(HiddenCounts):
    code = "loop-in-branch"
    summary = "A branch that holds a while loop became both of its sides and a select."
    complaint = "mScopedOp2Scopes"

    def matches(self, node: ir.Node, context: Context) -> bool:
        return holds_a_while(node)


class PaddedOutputs(HiddenCounts):
    code = "padded-output"
    summary = "A size that depends on the data became a fixed size and a count, in the outputs too."
    changes_interface = True
