"""Finds the fault in the graph that is behind a complaint whose words no limit knows."""

from __future__ import annotations

import logging
from collections.abc import Callable
from pathlib import Path

import onnx_ir as ir

from modelkiln.contracts.complaint import Complaint
from modelkiln.contracts.dimensions import ShapeRange
from modelkiln.contracts.spec import Spec
from modelkiln.graph import nesting, stripping
from modelkiln.graph.normal_form import prepare
from modelkiln.repairs.conditions import CERTAIN, Fault, faults
from modelkiln.repairs.context import Context

log = logging.getLogger(__name__)


def behind(complaint: Complaint, onnx: Path, shapes: ShapeRange) -> Fault | None:
    """Gives one at the named node. If none is named, gives the first that no TensorRT takes."""
    return _chosen(lambda: stripping.load(onnx), shapes, complaint.node)


def at(node: ir.Node, shapes: ShapeRange) -> Fault | None:
    """The same for a node that diagnosis has blamed, which has linked the graphs around it."""
    graph = nesting.with_owners([node])[-1].graph
    assert graph is not None
    return _chosen(lambda: ir.Model(graph.clone(), ir_version=10), shapes, node.name)


def _chosen(load: Callable[[], ir.Model], shapes: ShapeRange, name: str | None) -> Fault | None:
    try:
        prepare(model := load())
    except Exception:  # an uploaded graph may hold anything, and the builder's words then stand
        log.exception("The graph cannot be searched for its fault.")
        return None
    found = faults(Context(model, Spec(), shapes, []))
    certain = [fault for fault in found if fault.kind in CERTAIN]
    if not name:
        return next(iter(certain), None)
    around = nesting.with_owners([node for node in model.graph.all_nodes() if node.name == name])
    near = [fault for node in around for fault in certain if fault.node is node]
    return next(iter(near + [fault for fault in found if fault.node.name == name]), None)
