"""Finds state that the test inputs happened not to move, such as a running maximum."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import onnx_ir as ir

from modelkiln.graph import graphs

_SIZED_BY_VALUES = {"NonZero", "Unique", "NonMaxSuppression", "Loop"}


def kept(model: ir.Model, attributes: Sequence[str]) -> list[str]:
    """Those whose new value follows the data, if any result follows their old one.

    The graph's last inputs are the attributes' old values, and its last outputs their new ones. A
    cache is not among them, as it follows only sizes; nor is a buffer that is always overwritten.
    """
    graph, count = model.graph, len(attributes)
    from_data = _reached(graph, graph.inputs[:-count])
    moving = [i for i, new in enumerate(graph.outputs[-count:]) if new in from_data]
    pairs = list(zip(graph.inputs[-count:], graph.outputs[-count:], strict=True))
    from_state = {pairs[index][0] for index in moving}
    for _ in pairs:  # one attribute may be handed on to another, and read only then
        from_state = _reached(graph, from_state)
        from_state |= {old for old, new in pairs if new in from_state}
    from_state = _reached(graph, from_state)
    return [] if from_state.isdisjoint(graph.outputs[:-count]) else [attributes[i] for i in moving]


def _reached(graph: ir.Graph, start: Iterable[ir.Value]) -> set[ir.Value]:
    by_value, by_size = set(start), set[ir.Value]()
    for _ in range(2):  # the second pass carries values round loops
        _spread(graph, by_value, by_size)
    return by_value


def _spread(graph: ir.Graph, by_value: set[ir.Value], by_size: set[ir.Value]) -> None:
    for node in graph:
        bodies = graphs.subgraphs(node)
        for body in bodies:
            _spread(body, by_value, by_size)
        for index, output in enumerate(node.outputs):
            ends = [
                b.outputs[index : index + 1] if node.op_type == "If" else b.outputs for b in bodies
            ]
            read = {*node.inputs, *(value for end in ends for value in end)}
            if read & (by_size if node.op_type == "Shape" else by_value):
                by_value.update([output, *(value for body in bodies for value in body.inputs)])
            if read & (by_value if node.op_type in _SIZED_BY_VALUES else by_size):
                by_size.add(output)
