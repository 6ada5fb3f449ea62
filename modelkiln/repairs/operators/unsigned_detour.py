"""An integer cast to uint64 and on to another integer type = the same integer cast there at once.

Both keep its low bits. Exporters shift in uint64, and this is what remains once the shift is
rewritten. It never declines.
"""

from __future__ import annotations

import onnx_ir as ir

from modelkiln.repairs.rule import Context, Emitter, NodeRule


class UnsignedDetour(NodeRule):
    code = "unsigned-detour"
    summary = "A cast to uint64 and back was left out."
    order = 1080
    targets = ("tensorrt", "dlc")
    operators = ("Cast",)

    def is_refused(self, node: ir.Node, context: Context) -> bool:
        return _start(node) is not None

    def rewrite(self, node: ir.Node, g: Emitter) -> ir.Value:
        return g.Cast(_start(node), to=int(g.dtype(node.outputs[0])))


def _start(node: ir.Node) -> ir.Value | None:
    if not (between := node.inputs[0]):
        return None
    first = between.producer()
    if between.dtype != ir.DataType.UINT64 or first is None or first.op_type != "Cast":
        return None
    ends = first.inputs[0], node.outputs[0]
    return ends[0] if all(end and end.dtype and end.dtype.is_integer() for end in ends) else None
