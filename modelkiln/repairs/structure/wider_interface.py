"""An input or an output of an integer type that TensorRT lacks holds the same numbers in int32."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from modelkiln.contracts.dimensions import ShapeRange
from modelkiln.repairs.emitter import fresh
from modelkiln.repairs.rule import Change, Context, Emitter, Rule

_LACKING = {
    ir.DataType.INT16: ir.DataType.INT32,
    ir.DataType.UINT16: ir.DataType.INT32,
    ir.DataType.UINT32: ir.DataType.INT64,
}


class WiderInterface(Rule):
    code = "wider-interface"
    summary = "An input or an output has a wider integer type than in the model."
    order = 500
    targets = ("tensorrt", "dlc")
    changes_interface = True

    def matches(self, node: ir.Node, context: Context) -> bool:
        graph = context.model.graph
        return any(
            value is not None and value.dtype in _LACKING and value in values
            for own, values in ((node.inputs, graph.inputs), (node.outputs, graph.outputs))
            for value in own
        )

    def apply(self, nodes: Sequence[ir.Node], context: Context) -> None:
        graph, inputs = context.model.graph, list(context.shapes.inputs)
        for index, value in enumerate(graph.outputs):
            if (narrow := value.dtype) in _LACKING and narrow and (maker := value.producer()):
                g = Emitter(context, maker)
                graph.outputs[index] = wide = g.cast(value, _LACKING[narrow])
                wide.name, value.name = value.name, fresh("narrow")
                maker.metadata_props.pop("modelkiln.narrows", None)
                _record(context, maker, g.insert(after=True), "output", wide, narrow)
                change = {"dtype": _name(_LACKING[narrow])}
                context.outputs[index] = context.outputs[index].model_copy(update=change)
        for index, value in enumerate(graph.inputs):
            if (narrow := value.dtype) in _LACKING and narrow:
                value.dtype, uses = _LACKING[narrow], list(value.uses())
                reader, g = uses[0].node if uses else nodes[0], Emitter(context, graph[0])
                with g.standing_for(reader):
                    narrowed = g.cast(value, narrow)
                for use in uses:
                    use.node.replace_input_with(use.idx, narrowed)
                _record(context, reader, g.insert(), "input", value, narrow)
                inputs[index] = inputs[index].model_copy(update={"dtype": _name(_LACKING[narrow])})
        context.shapes = ShapeRange(inputs, [context.shapes.value_range(i.name) for i in inputs])


def _record(
    context: Context,
    node: ir.Node,
    added: list[ir.Node],
    side: str,
    value: ir.Value,
    narrow: ir.DataType,
) -> None:
    summary = f"The {side} '{value.name}' is {_name(_LACKING[narrow])}, not {_name(narrow)}."
    context.changes.append(Change(node, str(node), added, removed=0, summary=summary))


def _name(dtype: ir.DataType) -> str:
    return str(dtype.numpy().name)
