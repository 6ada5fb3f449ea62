"""Finds the steps that take an offset off a raw input, before which it must not be rounded.

A longitude of -122.33 has steps of 0.06 in fp16. Once its mean is subtracted, those steps are all
that is left of it, and no test shows that unless it happens to lie near the mean.
"""

from __future__ import annotations

import onnx_ir as ir

_CANCEL = {"Add", "Sub", "Mod", "MeanVarianceNormalization"}
_CANCEL |= {f"{kind}Normalization" for kind in ("Batch", "Group", "Instance", "Layer")}
# After any of these, an input's offset is still there.
_MOVE = {"Cast", "Clip", "Expand", "Flatten", "Identity", "Pad", "Reshape", "Resize", "Slice"}
_MOVE |= {"Gather", "GatherElements", "GatherND", "Split", "Squeeze", "Tile", "Transpose"}
_MOVE |= {"Unsqueeze", "ReduceMax", "ReduceMean", "ReduceMin", "ReduceSum", "CumSum", "Log"}
_MOVE |= {"AveragePool", "GlobalAveragePool", "GlobalMaxPool", "MaxPool", "Sqrt", "Neg", "Abs"}
_COMBINE = {"Concat", "Div", "Max", "Min", "Mul", "Where"}


def on_raw_inputs(graph: ir.Graph) -> set[ir.Node]:
    """Each such subtraction or normalization, with the steps between it and the input."""
    raw, mixed, cancelling = set(graph.inputs), set[ir.Value](), []
    for node in graph.all_nodes():
        operands = [value for value in node.inputs if value is not None]
        if node.op_type in ("Shape", "Size") or not any(v in raw or v in mixed for v in operands):
            continue
        if node.op_type in _MOVE:
            is_raw = operands[0] in raw
        else:
            is_raw = node.op_type in _CANCEL | _COMBINE and mixed.isdisjoint(operands)
        is_normalized = node.op_type.endswith("Normalization")
        (raw if is_raw and not is_normalized else mixed).update(node.outputs)
        cancelling += [node] * (is_raw and node.op_type in _CANCEL)
    found = set(cancelling)
    while cancelling:
        makers = {value.producer() for value in cancelling.pop().inputs if value in raw and value}
        cancelling += (new := [maker for maker in makers if maker and maker not in found])
        found.update(new)
    return found
