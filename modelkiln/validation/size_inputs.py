"""Finds the inputs whose values decide a size, which a profile bounds by value."""

from __future__ import annotations

import onnx_ir as ir
from onnx_ir.passes import common as passes

from modelkiln import graphs
from modelkiln.targets.base import BuildOrder
from modelkiln.targets.tensorrt.building import ranges_of

ValueRanges = dict[str, list[list[int]]]
"""By input: the least, usual and greatest value of each element."""

_SIZE_OPERANDS = {
    **dict.fromkeys(("Reshape", "Expand", "Tile", "TopK", "Split", "OneHot", "Pad"), (1,)),
    **{"Slice": (1, 2, 4), "Range": (0, 1, 2), "ConstantOfShape": (0,), "Resize": (2, 3)},
}


def small_integers(order: BuildOrder) -> ValueRanges:
    """Every input that could hold sizes."""
    ranges = ranges_of(order.shapes, {}, order.samples)
    return {name: [*map(list, r.values)] for name, r in ranges.items() if r.values}


def size_inputs(order: BuildOrder) -> ValueRanges:
    if not (candidates := small_integers(order)):
        return {}
    passes.InlinePass()(model := ir.load(order.onnx))
    waiting = [
        node.inputs[index]
        for node in model.graph.all_nodes()
        for index in _SIZE_OPERANDS.get(node.op_type, ())
        if index < len(node.inputs)
    ]
    waiting += [node.inputs[0] for node in model.graph.all_nodes() if _stacks_its_turns(node)]
    seen = set()
    while waiting:
        if (value := waiting.pop()) is not None and value not in seen:
            seen.add(value)
            if (node := value.producer()) and node.op_type not in ("Shape", "Size"):
                inner = (result for body in graphs.subgraphs(node) for result in body.outputs)
                waiting += [*node.inputs, *inner]
    names = {value.name for value in model.graph.inputs if value in seen}
    return {name: values for name, values in candidates.items() if name in names}


def _stacks_its_turns(node: ir.Node) -> bool:
    return node.op_type == "Loop" and len(node.outputs) > len(node.inputs) - 2
