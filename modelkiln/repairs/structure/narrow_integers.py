"""An integer of a narrow or unsigned type is the same number in a wider signed one.

After a step that can overflow, the result is taken modulo the narrow type's range. Inputs, outputs
and the operands of quantization keep their types, through a cast. It declines uint64 values that
could pass 2**63, since no wider type exists.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from modelkiln.graph.graphs import subgraphs
from modelkiln.graph.inference import constant
from modelkiln.repairs.emitter import fresh
from modelkiln.repairs.rule import Change, Context, Emitter, RepairDeclined, Rule

Type = ir.DataType
WIDER = dict.fromkeys((Type.UINT8, Type.INT8, Type.UINT16, Type.INT16), Type.INT32)
WIDER |= dict.fromkeys((Type.UINT32, Type.UINT64), Type.INT64)
_QUANTIZED = ("Quantize", "quantize", "QLinear", "Integer")
_MAY_OVERFLOW = {
    *("Abs", "Add", "BitShift", "BitwiseNot", "Cast", "CastLike", "CumSum", "Div", "Einsum"),
    *("Gemm", "MatMul", "Mul", "Neg", "Pow", "ReduceProd", "ReduceSum", "Sub", "Sum"),
}
_OF_BITS = ("BitCast", "Pack", "Unpack", "ImageDecoder")
_ONLY_IN_FLOATS = ("MaxPool", "Resize")


class NarrowIntegers(Rule):
    code = "narrow-integers"
    summary = "Steps on a narrow or unsigned integer type now compute in a wider one."
    order = 200
    targets = ("tensorrt", "dlc")

    def matches(self, node: ir.Node, context: Context) -> bool:
        values = [v for v in (*node.inputs, *node.outputs) if v is not None and v.dtype in WIDER]
        if node.op_type in _SIZES:
            return any(_enters_a_subgraph(value, node, context) for value in values)
        return bool(values) and not _keeps_its_types(node) and not _is_at_the_edge(node, context)

    def apply(self, nodes: Sequence[ir.Node], context: Context) -> None:
        graph, chosen = context.model.graph, set(nodes)
        inner = {v for node in nodes for sub in subgraphs(node) for v in sub.inputs}
        inner |= {v for node in nodes for v in node.outputs}
        narrow = {value: value.dtype for value in inner if value.dtype and value.dtype in WIDER}
        before = {node: str(node) for node in nodes}
        for value, dtype in narrow.items():
            value.type = ir.TensorType(WIDER[dtype])
        for node in nodes:
            added = _widen_inputs(Emitter(context, node), node)
            for value in node.outputs:
                if value in narrow:
                    added += _finish(Emitter(context, node), value, narrow[value], chosen, graph)
            context.changes.append(Change(node, before[node], added, removed=0))


def _keeps_its_types(node: ir.Node) -> bool:
    is_quantized = any(word in node.op_type for word in _QUANTIZED)
    return node.op_type in _OF_BITS + _SIZES or is_quantized or bool(node.domain)


def _is_at_the_edge(node: ir.Node, context: Context) -> bool:
    """A cast from a value that must be narrow, or one that this rule left before such a value."""
    if node.op_type != "Cast" or (x := node.inputs[0]) is None:
        return False
    if node.outputs[0].dtype in WIDER:
        return _NARROWS in node.metadata_props
    maker = x.producer()
    if maker is None:
        return x in context.model.graph.inputs and not _enters_a_subgraph(x, node, context)
    return _keeps_its_types(maker)


def _enters_a_subgraph(value: ir.Value, reader: ir.Node, context: Context) -> bool:
    """TensorRT passes no narrow input into a branch or a loop, even for its shape."""
    return value in context.model.graph.inputs and reader.graph is not context.model.graph


_NARROWS = "modelkiln.narrows"


def _widen_inputs(g: Emitter, node: ir.Node) -> list[ir.Node]:
    added = []
    for index, value in enumerate(node.inputs):
        if value is not None and value.dtype and value.dtype in WIDER:
            content, wide = constant(value), WIDER[value.dtype]
            if content is not None and int(content.max(initial=0)) >= 2**63:
                raise _past_int64(node)
            if (maker := value.producer()) and _NARROWS in maker.metadata_props:
                new = maker.inputs[0]  # it was narrowed for a reader that has since been replaced
            elif _enters_a_subgraph(value, node, g.context):
                with (first := Emitter(g.context, g.context.model.graph[0])).standing_for(node):
                    new = first.cast(value, wide)
                added += first.insert()
            else:
                new = g.cast(value, wide) if content is None else g.const(content, wide)
            node.replace_input_with(index, new)
    if node.op_type in _ONLY_IN_FLOATS and (x := node.inputs[0]) and x.dtype == Type.INT32:
        node.replace_input_with(0, g.cast(x, Type.FLOAT))
        node.outputs[0].type = ir.TensorType(Type.FLOAT)
    if node.op_type == "Cast" and (dtype := node.outputs[0].dtype):
        node.attributes["to"] = ir.AttrInt64("to", int(dtype))
    if node.op_type == "ConstantOfShape" and (dtype := node.outputs[0].dtype):
        fill = node.attributes["value"].as_tensor().numpy().astype(dtype.numpy())
        node.attributes["value"] = ir.AttrTensor("value", ir.tensor(fill))
    if node.op_type == "BitShift":
        _shift_by_arithmetic(g, node)
    return added + g.insert()


def _shift_by_arithmetic(g: Emitter, node: ir.Node) -> None:
    """BitShift exists only for unsigned types."""
    x, count = filter(None, node.inputs)
    bits = 16 if x.dtype == Type.INT32 else 32
    powers = g.const([2**n for n in range(bits + 1)], x.dtype)
    node.replace_input_with(1, g.Gather(powers, g.Min(count, bits)))
    node.op_type = "Mul" if node.attributes.pop("direction").as_string() == "LEFT" else "Div"


def _finish(
    g: Emitter, value: ir.Value, narrow: Type, chosen: set[ir.Node], graph: ir.Graph
) -> list[ir.Node]:
    """Wraps the value, and narrows it again for whatever still reads that type."""
    node, uses, holder = g.origin, list(value.uses()), value.graph
    wide = g.cast(value, WIDER[narrow])
    reduces = node.op_type.startswith("Scatter") and node.attributes.get_string("reduction")
    if (node.op_type in _MAY_OVERFLOW or reduces) and not _fits(node, narrow):
        wide = _wrapped(g, wide, narrow)
    is_result = value in graph.outputs
    others = [use for use in uses if use.node not in chosen and use.node.op_type not in _SIZES]
    if others or is_result:
        narrowed = g.cast(wide, narrow)
        g.mark(narrowed, _NARROWS)
    for use in uses:
        use.node.replace_input_with(use.idx, narrowed if use in others else wide)
    if holder is not None and value in holder.outputs:
        result = narrowed if is_result else wide
        if result is not value:
            result.name, value.name = value.name, fresh("wide")
            holder.outputs[holder.outputs.index(value)] = result
    return g.insert(after=True)


_SIZES = ("Shape", "Size")


def _fits(node: ir.Node, narrow: Type) -> bool:
    is_unsigned = not narrow.is_signed()
    from_bool = node.op_type == "Cast" and node.inputs[0] and node.inputs[0].dtype == Type.BOOL
    return bool(from_bool) or (is_unsigned and node.op_type in ("Abs", "Div"))


def _wrapped(g: Emitter, x: ir.Value, narrow: Type) -> ir.Value:
    if narrow == Type.UINT64:
        raise _past_int64(g.origin)
    least = int(np.iinfo(narrow.numpy()).min)
    # The second remainder makes the result the same whichever way the first is rounded.
    span = 2**narrow.bitwidth
    rest = g.Sub(x, g.Mul(g.Div(x, span), span))
    rest = g.Add(rest, span - least)
    return g.Add(g.Sub(rest, g.Mul(g.Div(rest, span), span)), least)


def _past_int64(node: ir.Node) -> RepairDeclined:
    return RepairDeclined("A uint64 here can pass 2**63, and no wider type exists.", node=node)
