"""Tells which nodes make a size that depends on the data."""

from __future__ import annotations

from collections.abc import Iterator

import onnx_ir as ir

from modelkiln.graph import graphs
from modelkiln.graph.inference import constant
from modelkiln.repairs.context import Context

SELECTIONS = {"NonZero", "Compress", "Unique", "NonMaxSuppression"}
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
    if node.op_type in SELECTIONS:
        return True
    if any(map(_follows_data, _sizing(node))):
        return True
    if node.op_type == "Loop" or (node.op_type == "If" and _follows_data(node.inputs[0])):
        tensors = [value for value in node.outputs if isinstance(value.type, ir.TensorType)]
        return any(map(context.sizes.follows_data, tensors))
    return False


def takes_a_size_from_a_loop(node: ir.Node) -> bool:
    """Whether it is an If with such a node on one side, which crashes TensorRT's builder."""
    sides = graphs.subgraphs(node) if node.op_type == "If" else []
    sizes = (value for side in sides for inner in side.all_nodes() for value in _sizing(inner))
    makers = (value.producer() for size in sizes for value in _reaching(size))
    return any(maker is not None and maker.op_type == "Loop" for maker in makers)


def comes_from_a_list(start: ir.Value | None) -> bool:
    return any(isinstance(value.type, ir.SequenceType) for value in _reaching(start))


def _sizing(node: ir.Node) -> list[ir.Value | None]:
    return [v for i, v in enumerate(node.inputs) if i in SIZE_OPERANDS.get(node.op_type, ())]


def holds_a_while(node: ir.Node) -> bool:
    """Whether it is an If with a loop that the data can end, which TensorRT often fails on."""
    sides = graphs.subgraphs(node) if node.op_type == "If" else []
    return any(_ends_by_data(inner) for side in sides for inner in side.all_nodes())


def _ends_by_data(node: ir.Node) -> bool:
    if node.op_type != "Loop":
        return node.op_type == "NonMaxSuppression"  # which becomes one
    [body] = graphs.subgraphs(node)
    going = body.outputs[0]
    while (maker := going.producer()) and maker.op_type == "Identity" and maker.inputs[0]:
        going = maker.inputs[0]
    is_fixed = going is body.inputs[1] or constant(going) is not None
    return not is_fixed or _follows_data(node.inputs[0])


def _follows_data(start: ir.Value | None) -> bool:
    """Whether an input's elements, or what a loop carries, reach it."""
    return any(v.producer() is None and v.const_value is None for v in _reaching(start))


def _reaching(start: ir.Value | None) -> Iterator[ir.Value]:
    """The values whose elements, and not only their shapes, it is computed from."""
    pending, seen = [start], set()
    while pending:
        if (value := pending.pop()) is None or value in seen:
            continue
        seen.add(value)
        yield value
        if (node := value.producer()) is not None and node.op_type not in ("Shape", "Size"):
            pending += node.inputs
            pending += (value for graph in graphs.subgraphs(node) for value in graph.outputs)
