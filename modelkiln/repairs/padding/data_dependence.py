"""Tells which nodes make a size that depends on the data."""

from __future__ import annotations

import onnx_ir as ir

from modelkiln.graph import graphs
from modelkiln.graph.inference import constant
from modelkiln.repairs.context import Context

SIZE_OPERANDS = {
    **dict.fromkeys(("Reshape", "Expand", "Tile", "TopK", "Pad", "OneHot", "Split"), (1,)),
    "ConstantOfShape": (0,),
    "Range": (0, 1, 2),
    "Slice": (1, 2),
    "Resize": (2, 3),
    "Loop": (0,),
}
"""The operands whose values decide the shape of the result."""


def makes_a_count(node: ir.Node, context: Context) -> bool:
    if node.domain:
        return False
    if node.op_type in graphs.SELECTIONS:
        return True
    if any(map(follows_data, size_operands(node))):
        return True
    if node.op_type == "Loop" or (node.op_type == "If" and follows_data(node.inputs[0])):
        tensors = [value for value in node.outputs if isinstance(value.type, ir.TensorType)]
        return any(map(context.sizes.follows_data, tensors))
    return False


def takes_a_size_from_a_loop(node: ir.Node) -> bool:
    """Whether it is an If with such a node on one side, which crashes TensorRT's builder."""
    sides = graphs.subgraphs(node) if node.op_type == "If" else []
    sizes = (
        value for side in sides for inner in side.all_nodes() for value in size_operands(inner)
    )
    makers = (value.producer() for value in graphs.reaching(sizes))
    return any(maker is not None and maker.op_type == "Loop" for maker in makers)


def comes_from_a_list(start: ir.Value | None) -> bool:
    return any(isinstance(value.type, ir.SequenceType) for value in graphs.reaching([start]))


def size_operands(node: ir.Node) -> list[ir.Value | None]:
    return [v for i, v in enumerate(node.inputs) if i in SIZE_OPERANDS.get(node.op_type, ())]


def holds_a_while(node: ir.Node) -> bool:
    """Whether it is an If with a loop that the data can end, which TensorRT often fails on."""
    sides = graphs.subgraphs(node) if node.op_type == "If" else []
    return any(_ends_by_data(inner) for side in sides for inner in side.all_nodes())


def _ends_by_data(node: ir.Node) -> bool:
    if node.op_type != "Loop":
        return node.op_type == "NonMaxSuppression"  # which becomes one
    [body] = graphs.subgraphs(node)
    going = graphs.behind_identities(body.outputs[0])
    is_fixed = going is body.inputs[1] or constant(going) is not None
    return not is_fixed or follows_data(node.inputs[0])


def follows_data(start: ir.Value | None) -> bool:
    """Whether an input's elements, or what a loop carries, reach it."""
    return any(v.producer() is None and v.const_value is None for v in graphs.reaching([start]))
