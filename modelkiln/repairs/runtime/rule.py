"""One of ONNX Runtime's own operators is its definition, in standard operators.

TensorRT's parser reads no domain, and would take some of these for the operator of the same
name, whose inputs differ. So they are replaced before it sees them. The rule declines the options
that no tool writes for a CPU.
"""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from modelkiln.graph import normal_form
from modelkiln.graph.call import NodeCall
from modelkiln.repairs.rule import Context, Emitter, NodeRule, RepairDeclined
from modelkiln.repairs.runtime import attention, blocks, integers, layers  # noqa: F401
from modelkiln.repairs.runtime.definitions import DEFINITIONS

DOMAIN = "com.microsoft"
_LIKE_A_STANDARD_ONE = ("Attention", "RotaryEmbedding", "GridSample")


class RuntimeOperator(NodeRule):
    code = "runtime-operator"
    summary = "One of ONNX Runtime's own operators became standard ones."
    order = 50
    exact = False
    preempts = True
    operators = tuple(DEFINITIONS)

    def matches(self, node: ir.Node, context: Context) -> bool:
        if node.op_type not in DEFINITIONS or node.op_identifier() in context.model.functions:
            return False
        return node.domain == DOMAIN or normal_form.is_misplaced(node, context.opset)

    def apply(self, nodes: Sequence[ir.Node], context: Context) -> None:
        if blocks.keep_their_bits(nodes, context):
            nodes = [n for n in context.model.graph.all_nodes() if self.matches(n, context)]
        super().apply(nodes, context)
        if all(node.domain != DOMAIN for node in context.model.graph.all_nodes()):
            context.model.opset_imports.pop(DOMAIN, None)

    def rewrite(self, node: ir.Node, g: Emitter) -> ir.Value | Sequence[ir.Value | None]:
        results = DEFINITIONS[node.op_type](g, NodeCall(node))
        made = [results] if isinstance(results, ir.Value) else [*results]
        for index, value in enumerate(made + [None] * (len(node.outputs) - len(made))):
            if value is None and NodeCall(node).wants(index):
                raise RepairDeclined(
                    f"Output {index} of this {node.op_type} is used, and the repair cannot compute "
                    "it."
                )
        return results


class MisreadOperator(RuntimeOperator):
    """What the first rule has left of these must not reach a builder."""

    order = 51
    targets = ("tensorrt",)
    fault = "TensorRT would take this operator of ONNX Runtime for ONNX's own of the same name."

    def matches(self, node: ir.Node, context: Context) -> bool:
        return node.op_type in _LIKE_A_STANDARD_ONE and super().matches(node, context)
