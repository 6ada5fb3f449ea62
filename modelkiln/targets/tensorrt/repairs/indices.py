"""An index that counts from the end of an axis = that index plus the axis's size.

A scatter with a reduction, whose indices cover only a corner of its data, becomes the reduction of
`scatter-reduction`. That declines only past the memory limit.
"""

from __future__ import annotations

import re

import onnx_ir as ir

from modelkiln.graph.call import NodeCall
from modelkiln.graph.graphs import subgraphs
from modelkiln.graph.inference import constant
from modelkiln.graph.origins import OPERATOR
from modelkiln.numerics.registry import bounds_of
from modelkiln.repairs.lifted import Call, LiftedRule, attribute
from modelkiln.repairs.operators.scatter_reduction import ScatterReduction
from modelkiln.repairs.rule import Context, Emitter
from modelkiln.targets.tensorrt.repairs.miscomputed import Miscomputed
from modelkiln.tensors.tensor import Tensor

_NONE_NEGATIVE = "modelkiln.none_negative"
_TAKE_NEGATIVE = re.compile(
    r"aten::_*(unsafe_)?((index|select|take|take_along_dim|getitem|put|copy)\b|index_put|"
    r"index_fill|select_scatter|\w+_$)"
)
"""The operators of torch that take a negative index, or write in place, as into `x[i]`."""


class NegativeIndices(Miscomputed):
    """Known from the header and the scatter's plugin, which writes outside its row."""

    code = "negative-indices"
    summary = "Indices that may be negative are counted from the start of their axis."
    order = 2010
    fault = (
        "TensorRT defines a negative index only for a gather along an axis of fixed size, and "
        "elsewhere may read a zero or write outside the tensor."
    )
    operators = (
        *("Gather", "GatherElements", "GatherND"),
        *("Scatter", "ScatterElements", "ScatterND", "OneHot"),
    )

    def survey(self, context: Context) -> None:
        """Other repairs compute indices that count from the start, which no bound would show."""
        for node in context.model.graph.all_nodes():
            if node.op_type not in self.operators and not subgraphs(node):
                node.metadata_props[_NONE_NEGATIVE] = "1"

    def is_refused(self, node: ir.Node, context: Context) -> bool:
        call = NodeCall(node)
        index = call.input(_place_of_indices(node))
        if (known := constant(index)) is not None:
            if not (known < 0).any():
                return False
        elif _NONE_NEGATIVE in node.metadata_props or not _may_be_given_one(node):
            return False
        if call.op.startswith("Gather"):
            axes = _axes(call, context)
            if axes and all(context.sizes.fixed(call.input(0), axis) for axis in axes):
                return False
        return known is not None or context.once(bounds_of).of(index).low < 0

    def rewrite(self, node: ir.Node, g: Emitter) -> list[ir.Value]:
        call, inputs, place = NodeCall(node), list(node.inputs), _place_of_indices(node)
        index = g.cast(call.input(place), ir.DataType.INT64)
        if call.op == "OneHot":
            size = g.scalar(g.cast(call.input(1), ir.DataType.INT64))
        elif call.op.endswith("ND"):
            start = attribute(node, "batch_dims", 0)
            size = g.Shape(call.input(0), start=start, end=start + g.most(call.input(1), -1))
        else:
            size = g.scalar(g.dim(call.input(0), call.attribute("axis")))
        inputs[place] = g.Where(g.Less(index, 0), g.Add(index, size), index)
        g.mark((results := g.like(node, inputs))[0], _NONE_NEGATIVE)
        return results


def _may_be_given_one(node: ir.Node) -> bool:
    operator = node.metadata_props.get(OPERATOR)
    return operator is None or bool(_TAKE_NEGATIVE.match(operator))


def _place_of_indices(node: ir.Node) -> int:
    return 0 if node.op_type == "OneHot" else 1


def _axes(call: NodeCall, context: Context) -> list[int]:
    """Those of the data that a gather indexes. It is empty if they are not known."""
    if call.op != "GatherND":
        return [call.attribute("axis")]
    start = call.attribute("batch_dims")
    return list(range(start, start + (context.sizes.most(call.input(1), -1) or 0)))


class CornerScatter(Miscomputed, LiftedRule):
    """Known from the plugin."""

    code = "corner-scatter"
    summary = (
        "A scatter with a reduction, whose indices cover only a corner of its data, became an "
        "ordinary reduction."
    )
    order = 2020
    exact = False
    on_rtx = "refused"
    fault = (
        "TensorRT's plugin for a scatter with a reduction writes to the wrong places unless the "
        "indices have the data's size along the other axes."
    )
    operators = ("ScatterElements",)

    def is_refused(self, node: ir.Node, context: Context) -> bool:
        call, sizes = NodeCall(node), context.sizes
        if call.attribute("reduction") == "none":
            return False
        if (rank := sizes.rank(call.input(0))) is None:
            return True
        axes = set(range(1, rank)) - {call.attribute("axis") % rank}  # the first gives no stride
        pairs = (
            [point.outline(call.input(index)).size(axis) for index in (0, 1)]
            for point in sizes.points
            if point.outline(node.outputs[0]).reached
            for axis in axes
        )
        return any(data is None or data != indices for data, indices in pairs)

    def compute(self, call: Call) -> Tensor:
        return ScatterReduction().compute(call)
