"""A tensor of `count` rows is the first `count` rows of one that has the most there can be.

The rules are one pass. They decline, and name the operator and its line, at:

- a count that has no bound;
- an operator that has no handler, a Scan anywhere in the graph, and a Squeeze that names no axes if
  a size may or may not be 1;
- an output with two padded axes, since an output has only one count;
- along a padded axis: cubic or antialiased resizing, pooling with `ceil_mode` or with indices, and
  an average that leaves out its own padding;
- a padded tensor past `max_repair_megabytes`. A matrix over all pairs of kept rows gets there
  first.
"""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from modelkiln.repairs import interface
from modelkiln.repairs.padding.data_dependence import makes_a_count, takes_a_size_from_a_loop
from modelkiln.repairs.padding.propagation import pad
from modelkiln.repairs.rule import Context, Rule


class HiddenCounts(Rule):
    code = "hidden-count"
    summary = (
        "A size that depends on the data was padded to a fixed capacity, with a count of the valid "
        "rows, inside the graph only."
    )
    order = 210
    exact = False
    cures = interface.COUNTS

    def matches(self, node: ir.Node, context: Context) -> bool:
        return makes_a_count(node, context) or self.is_due(node, context)

    def is_due(self, node: ir.Node, context: Context) -> bool:
        return interface.is_to_be_padded(node, context)

    def apply(self, nodes: Sequence[ir.Node], context: Context) -> None:
        pad(context, may_change_outputs=self.changes_interface)


class PaddedOutputs(HiddenCounts):
    code = "padded-output"
    summary = (
        "A size that depends on the data was padded to a fixed capacity, with a count of the valid "
        "rows, in the outputs too."
    )
    order = 510
    changes_interface = True


class HiddenCountsUnasked(HiddenCounts):
    order = 240
    targets = ("tensorrt",)
    preempts = True

    def matches(self, node: ir.Node, context: Context) -> bool:
        return takes_a_size_from_a_loop(node)
