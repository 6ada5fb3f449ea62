"""(a > b) = (sign(a - b) > 0) with the sign as an integer, where a and b are floats made of sizes.

When TensorRT-RTX computes a size from a comparison of floats, it takes the comparison's result for
a float, whatever it is cast to, and then refuses its own arithmetic.
"""

from __future__ import annotations

import onnx_ir as ir

from modelkiln.graph.call import NodeCall
from modelkiln.repairs.emitter import INT64
from modelkiln.repairs.rule import Context, Emitter, NodeRule

_PASS_IT_ON = ("And", "Or", "Not", "Xor", "Identity", "Reshape", "Squeeze", "Unsqueeze")


class ComparedSizes(NodeRule):
    code = "compared-sizes"
    summary = (
        "A comparison of sizes as floats, whose result decides another size, is now made on "
        "integers."
    )
    order = 2150
    targets = ("tensorrt",)
    preempts = True
    operators = ("Less", "LessOrEqual", "Equal", "Greater", "GreaterOrEqual")

    def is_refused(self, node: ir.Node, context: Context) -> bool:
        dtype, result = NodeCall(node).input(0).dtype, node.outputs[0]
        return (
            dtype in (ir.DataType.FLOAT, ir.DataType.DOUBLE)
            and _is_counted_with(result)
            and context.sizes.contents(result) is not None
        )

    def rewrite(self, node: ir.Node, g: Emitter) -> ir.Value:
        def is_more(a: ir.Value, b: ir.Value) -> ir.Value:
            return g.cast(g.Ceil(g.Min(g.Max(g.Sub(a, b), 0), 1)), INT64)

        a, b = filter(None, node.inputs)
        return g.op(node.op_type, is_more(a, b), is_more(b, a))


def _is_counted_with(flag: ir.Value) -> bool:
    return any(
        ir.DataType(node.attributes.get_int("to", 0)).is_integer()
        if node.op_type == "Cast"
        else node.op_type in _PASS_IT_ON and _is_counted_with(node.outputs[0])
        for node in flag.consumers()
    )
