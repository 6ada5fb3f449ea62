"""A graph as a runtime with no float64 computes it, but with the same types."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from modelkiln.graph import graphs, meters
from modelkiln.graph.inference import constant

_DOUBLE = ir.DataType.DOUBLE
_LARGEST = float(np.finfo(np.float32).max)


def readers(model: ir.Model) -> list[ir.Node]:
    """The nodes that have a float64 operand, in running order."""
    nodes = model.graph.all_nodes()
    return [node for node in nodes if any(x and x.dtype == _DOUBLE for x in node.inputs)]


def rounded(model: ir.Model, count: int) -> ir.Model:
    """A copy in which the first `count` readers get their operands rounded to float32."""
    copy = model.clone()
    for node in readers(copy)[:count]:
        for index, value in enumerate(node.inputs):
            if value is None or not (
                value.dtype == _DOUBLE and isinstance(value.type, ir.TensorType)
            ):
                continue
            if (content := constant(value)) is not None and np.abs(content).max(
                initial=0
            ) > _LARGEST:
                tape = ir.tape.Tape()  # TensorRT's parser clamps a weight, where a cast overflows
                clamped = np.where(np.isinf(content), content, content.clip(-_LARGEST, _LARGEST))
                value = meters.constant(tape, clamped.tolist(), np.float64)
                node.prepend(tape.nodes)
            down = graphs.cast(value, ir.DataType.FLOAT)
            node.prepend([down, up := graphs.cast(down.outputs[0], _DOUBLE)])
            node.replace_input_with(index, up.outputs[0])
    graphs.name_uniquely(copy)
    return copy
