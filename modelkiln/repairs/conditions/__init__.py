"""Finds in a graph, with no builder, the structures that TensorRT refuses.

Which operators, types and attributes a release has is not their concern.
"""

from __future__ import annotations

import logging

from modelkiln.contracts.refusal import lacks_memory
from modelkiln.repairs.conditions import computed_sizes, control_flow, operands
from modelkiln.repairs.context import Context
from modelkiln.repairs.fault import CERTAIN, Fault, Kind

__all__ = ["CERTAIN", "Fault", "Kind", "faults"]

log = logging.getLogger(__name__)


def faults(context: Context) -> list[Fault]:
    """In the graph's order. The model must have been through `normal_form.prepare`."""
    return context.once(_faults)


def _faults(context: Context) -> list[Fault]:
    found = []
    for node in context.model.graph.all_nodes():
        for module in () if node.domain else (operands, control_flow, computed_sizes):
            try:
                found += [Fault(node, kind) for kind in module.kinds_at(node, context)]
            except Exception as error:  # an uploaded graph may hold anything
                if lacks_memory(error):
                    raise
                log.exception("The conditions cannot read the node %s.", node.name)
    return list(dict.fromkeys(found))
