"""Finds the nodes that need a correction, and rewrites them with the repairs' emitter."""

from __future__ import annotations

import logging
from collections import Counter

import onnx_ir as ir
from onnx_ir.passes import common as passes

from modelkiln.contracts.dimensions import ShapeRange
from modelkiln.contracts.spec import Spec
from modelkiln.export.spelling import spell_out
from modelkiln.graph import nesting
from modelkiln.graph.origins import REPLACED_OP, REPLACES
from modelkiln.numerics.any_opset import AnyOpsetEmitter
from modelkiln.numerics.registry import CORRECTIONS, Rewrite, Subject
from modelkiln.repairs.context import Context, RepairDeclined
from modelkiln.repairs.emitter import FRESH
from modelkiln.repairs.lifted import emitted

log = logging.getLogger(__name__)


class _Unlimited(Context):
    """The spec's limits are for repairs, which a user may do without."""

    def afford(self, *, nodes: int = 0, bytes: int = 0) -> None:
        return


def match_torch(model: ir.Model, shapes: ShapeRange) -> None:
    """Rewrites the model in place, and keeps its opset."""
    context = _Unlimited(model, Spec(), shapes, [])
    if planned := _planned(context):
        _rewrite(context, planned)
    spell_out(model, shapes)


def _rewrite(context: Context, planned: dict[ir.Node, Rewrite]) -> None:
    log.info(
        "Rewritten to match torch's results: %s.", dict(Counter(node.op_type for node in planned))
    )
    for node, rewrite in reversed(planned.items()):  # a rewrite may read past its node's operands
        g = AnyOpsetEmitter(context, node)
        try:
            g.replace(emitted(rewrite, g))
        except RepairDeclined as decline:
            g.discard()
            log.info("%s is left as it was exported. %s", node.name, decline.reason)
    _name_after_origins(context)
    nesting.prune(context.model.graph)
    ir.passes.Sequential(passes.RemoveUnusedNodesPass(), passes.NameFixPass())(context.model)


def _planned(context: Context) -> dict[ir.Node, Rewrite]:
    """Decides on the graph as it was exported, so that its bounds are derived once."""
    planned = {}
    for node in context.model.graph.all_nodes():
        corrections = () if node.domain else CORRECTIONS.get(node.op_type, ())
        rewrites = (correction(Subject(node, context)) for correction in corrections)
        if rewrite := next(filter(None, rewrites), None):
            planned[node] = rewrite
    return planned


def _name_after_origins(context: Context) -> None:
    """The new nodes belong to the export, and not to a repair, so they lose a repair's marks."""
    for change in context.changes:
        for number, node in enumerate(change.added):
            for mark in (REPLACES, REPLACED_OP):
                node.metadata_props.pop(mark, None)
            node.name = f"{change.node.name}/{node.op_type}_{number}"
            for place, value in enumerate((*node.outputs, *node.inputs)):
                if value is not None and str(value.name).startswith(FRESH):
                    value.name = f"{node.name}:{place}"
