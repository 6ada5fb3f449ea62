"""A recurrent layer with the batch first is the usual one, between transposes.

TensorRT's parser misreads `layout` on a GRU and an RNN, and not every release is known to read it
on an LSTM, so this rule is preemptive.
"""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from modelkiln.repairs.rule import Context, Emitter, NodeRule

_WITH_A_BATCH = (0, 5, 6)
"""The sequence, and the first hidden and cell states."""


class BatchFirst(NodeRule):
    code = "batch-first"
    summary = "A batch-first recurrent layer became a time-first one between transposes."
    order = 60
    preempts = True
    fault = "TensorRT's parser may read the batch of a batch-first recurrent layer as its time."
    operators = ("RNN", "GRU", "LSTM")

    def is_refused(self, node: ir.Node, context: Context) -> bool:
        return bool(node.attributes.get_int("layout"))

    def rewrite(self, node: ir.Node, g: Emitter) -> Sequence[ir.Value]:
        given = [
            g.Transpose(value, perm=[1, 0, 2]) if value and index in _WITH_A_BATCH else value
            for index, value in enumerate(node.inputs)
        ]
        attributes = {name: own.value for name, own in node.attributes.items() if name != "layout"}
        steps, *states = g.multi(node.op_type, len(node.outputs), *given, **attributes)
        states = [g.Transpose(state, perm=[1, 0, 2]) for state in states]
        return [g.Transpose(steps, perm=[2, 0, 1, 3]), *states]
