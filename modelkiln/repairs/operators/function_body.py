"""An operator that ONNX defines by a function is that function's body.

It declines a node for whose types or attributes ONNX has no body.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx
import onnx_ir as ir
from onnx import inliner

from modelkiln.contracts.refusal import gist
from modelkiln.graph import inference
from modelkiln.graph.call import NodeCall
from modelkiln.graph.graphs import subgraphs
from modelkiln.graph.optimizer import optimized
from modelkiln.graph.origins import REFUSED
from modelkiln.repairs.rule import Context, Emitter, NodeRule, RepairDeclined


class FunctionBody(NodeRule):
    """For a node that the target has named, when no rule of that operator's own has helped."""

    code = "function-body"
    summary = "An operator became the simpler ones that ONNX defines it by."
    order = 2900
    exact = False
    is_loose = True

    def matches(self, node: ir.Node, context: Context) -> bool:
        is_plain = not (node.domain or subgraphs(node))
        return (
            is_plain and self.is_refused(node, context) and _has_body(node.op_type, context.opset)
        )

    def is_refused(self, node: ir.Node, context: Context) -> bool:
        return REFUSED in node.metadata_props

    def rewrite(self, node: ir.Node, g: Emitter) -> Sequence[ir.Value | None]:
        try:
            body = optimized(ir.from_proto(_expanded(node, g)))
        except (RuntimeError, onnx.checker.ValidationError) as error:
            raise RepairDeclined(f"ONNX does not expand it: {gist(error)}") from error
        if any(inner.op_type == node.op_type for inner in body.graph.all_nodes()):
            raise RepairDeclined("ONNX defines no function body for this use of the operator.")
        given = [NodeCall(node).input(int(str(value.name)[1:])) for value in body.graph.inputs]
        results = iter(g.include(body.graph, given))
        return [
            next(results) if NodeCall(node).wants(i) else None for i in range(len(node.outputs))
        ]


class UnfusedAttention(FunctionBody):
    """TensorRT builds an Attention only from a fused kernel, and names no node if it has none."""

    order = 1270
    targets = ("tensorrt",)

    def is_refused(self, node: ir.Node, context: Context) -> bool:
        return node.op_type == "Attention"


def _has_body(op: str, opset: int) -> bool:
    if not onnx.defs.has(op, opset):
        return False
    schema = onnx.defs.get_schema(op, opset)
    return bool(schema.has_function or schema.has_context_dependent_function)  # type: ignore[attr-defined]


def _expanded(node: ir.Node, g: Emitter) -> onnx.ModelProto:
    """A model of that node alone, with its small constants, so that the body's axes fold."""
    proto, inputs, weights = inference.bare(node), [], []
    for name, value in zip(proto.input, node.inputs, strict=True):
        if value is not None and (content := inference.small_constant(value)) is not None:
            weights.append(onnx.numpy_helper.from_array(np.asarray(content), name))
        elif value is not None:
            sizes = [_fixed(g, value, axis) for axis in range(g.rank(value))]
            inputs.append(onnx.helper.make_tensor_value_info(name, g.dtype(value), sizes))
    for index, value in enumerate(node.outputs):
        proto.output[index] = proto.output[index] if value.name else ""
    wanted = (name for index, name in enumerate(proto.output) if NodeCall(node).wants(index))
    outputs = [onnx.ValueInfoProto(name=name) for name in wanted]
    types = [onnx.helper.make_tensor_value_info(w.name, w.data_type, w.dims) for w in weights]
    model = onnx.helper.make_model(
        onnx.helper.make_graph([proto], "body", inputs, outputs, weights, value_info=types),
        opset_imports=[onnx.helper.make_opsetid("", g.context.opset)],
    )
    model = onnx.shape_inference.infer_shapes(model)
    return inliner.inline_selected_functions(model, [("", node.op_type)], False, True)


def _fixed(g: Emitter, value: ir.Value, axis: int) -> int | None:
    """The sizes that are found by sampling the range are sure only if it has one point."""
    if value.shape is not None and isinstance(size := value.shape[axis], int):
        return size
    return None if g.context.shapes.dynamic else g.sizes.fixed(value, axis)
