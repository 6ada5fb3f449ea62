"""The base of the rules for what TensorRT accepts without a word, and computes in another way.

docs/classic.md has the source of each difference.
"""

from __future__ import annotations

from typing import ClassVar, Literal

import onnx_ir as ir

from modelkiln.contracts.spec import Spec
from modelkiln.graph.graphs import SELECTIONS
from modelkiln.repairs.rule import Context, NodeRule
from modelkiln.targets.tensorrt import flavour


def rtx_builds(spec: Spec) -> bool:
    """Whether the graph has to pass TensorRT-RTX's builder on this machine."""
    if spec.target != "tensorrt" or spec.tensorrt_release:
        return False
    return (found := flavour.imported()) is not None and found.is_rtx


class Miscomputed(NodeRule):
    """A rule that is applied unasked. A job fails if its last graph has a node that one matches."""

    preempts = True
    fault: ClassVar[str]
    on_rtx: ClassVar[Literal["wrong", "right", "refused"]] = "wrong"
    """What TensorRT-RTX makes of the node. Other rules answer what it refuses."""

    def matches(self, node: ir.Node, context: Context) -> bool:
        if node.op_type not in self.operators or node.domain:
            return False
        if not rtx_builds(context.spec):
            return self.is_refused(node, context)
        # A device builds the bundle's graph with its own, classic, TensorRT.
        is_right = self.on_rtx == "right" and "device" not in context.spec.bundles
        if is_right or self.on_rtx == "refused" or not self.is_refused(node, context):
            return False
        # RTX refuses a selection, and padding passes more easily through the node as it is.
        reads_a_count = any(map(context.sizes.follows_data, filter(None, node.inputs)))
        return not (reads_a_count and context.once(_has_a_selection))


def _has_a_selection(context: Context) -> bool:
    return any(node.op_type in SELECTIONS for node in context.model.graph.all_nodes())
