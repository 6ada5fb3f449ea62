"""Finds each node that QNN refuses, by giving it the nodes one at a time.

Of a whole graph it says only that it failed, or names nodes that it has itself renamed.

What follows a size that depends on the data, or lies inside a loop or a branch, is not looked at.
"""

from __future__ import annotations

from collections.abc import Hashable

import onnx_ir as ir

from modelkiln.contracts.complaint import Complaint, GraphRejected
from modelkiln.graph import inference
from modelkiln.graph.graphs import subgraphs
from modelkiln.targets.dlc.provider import Provider
from modelkiln.targets.dlc.simulator import excerpt

NOT_TAKEN = "it is not taken"
NOT_PREPARED = "it has no float32 kernel"
MISCOMPUTED = "it is wrong on some values"
NOT_FIXED = "its size is not fixed"
CONTROL_FLOW = "it is control flow"


def fixed_shape(value: ir.Value | None) -> list[int] | None:
    if value is None or value.shape is None or not isinstance(value.type, ir.TensorType):
        return None
    sizes = [size for size in value.shape if isinstance(size, int)]
    return sizes if len(sizes) == len(value.shape) else None


def has_fixed_inputs(node: ir.Node) -> bool:
    return all(fixed_shape(value) is not None for value in node.inputs if value)


def used(node: ir.Node) -> list[ir.Value]:
    return [value for value in node.outputs if value.uses() or value.is_graph_output()]


def crashes_it(value: ir.Value | None) -> bool:
    return value is not None and value.dtype == ir.DataType.INT64 and len(value.shape or ()) == 5


def must_not_be_shown(node: ir.Node) -> bool:
    if node.op_type in ("Relu", "Sign") and len(node.outputs[0].shape or ()) == 5:
        return True
    return any(map(crashes_it, (*node.inputs, *node.outputs)))


def rounds_to_float16(node: ir.Node) -> bool:
    """The back end runs these, but not in float32."""
    return node.op_type in ("LayerNormalization", "RMSNormalization")


class Prober:
    def __init__(self, provider: Provider) -> None:
        self._provider = provider
        self._known: dict[Hashable, tuple[str, str | None] | None] = {}

    def complaints(self, model: ir.Model) -> list[Complaint]:
        return [
            Complaint("parse", found[0], found[1], node.op_type, node.name)
            for node in model.graph
            if (found := self._fault(node, model))
        ]

    def _fault(self, node: ir.Node, model: ir.Model) -> tuple[str, str | None] | None:
        if subgraphs(node):
            return CONTROL_FLOW, None
        if node.op_type == "Constant" or not used(node) or not has_fixed_inputs(node):
            return None  # the node that lost the size is the one to name
        if not node.domain and any(fixed_shape(value) is None for value in used(node)):
            return NOT_FIXED, None
        if must_not_be_shown(node):
            return NOT_TAKEN, None
        if rounds_to_float16(node):
            return NOT_PREPARED, None
        if (key := _form(node)) not in self._known:
            self._known[key] = None
            try:
                self._provider.simulate(excerpt([node], model))
            except GraphRejected as rejected:
                [said] = rejected.complaints
                self._known[key] = NOT_TAKEN if said.phase == "parse" else NOT_PREPARED, said.reason
        return self._known[key]


def _form(node: ir.Node) -> Hashable:
    """All that QNN's answer depends on, which the values of weights are not."""

    def operand(value: ir.Value | None) -> Hashable:
        if value is None:
            return None
        small = inference.small_constant(value)
        setting = small.tobytes() if small is not None and small.size <= 16 else None
        is_constant = ir.convenience.get_const_tensor(value) is not None
        return value.dtype, str(value.shape), is_constant, setting

    outputs = tuple(value in used(node) for value in node.outputs)
    return inference.bare(node).SerializeToString(), tuple(map(operand, node.inputs)), outputs
