"""Fusion barriers: nodes that change no value, and across which TensorRT fuses nothing.

A barrier is a cumulative sum of zero and the tensor, along a new axis, for which the builder makes
a kernel of its own. The zero comes first because some parsers start the sum at 0 times the first
element, which would make a mask's infinity a NaN.

It lives in the graph, so every build from that file has it, and it adds no binding. It costs a
kernel and a pass over the tensor. It needs opset 11, and a float tensor of at most seven axes.

TensorRT has no switch for fusions. The usual advice is to mark a tensor as an output, which every
client must then allocate. This is whether TensorRT-RTX 1.7.1 split its kernels at a tensor:

| Between                                     | Debug tensor | Output | Barrier |
| ------------------------------------------- | ------------ | ------ | ------- |
| Two pointwise operators                     | no           | no     | yes     |
| A sum and a layer normalization             | no           | no     | yes     |
| A convolution and its activation            | no           | yes    | yes     |
| The product and the softmax of an attention | no           | yes    | yes     |
"""

from __future__ import annotations

from collections.abc import Collection, Iterator

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes

from modelkiln.graph import graphs
from modelkiln.graph.cuts import reads
from modelkiln.graph.typing_rules import HALVES

_MARK = "/fusion_barrier"
_SUM_OPSET, _AXES_AS_INPUT_OPSET, _HALF_SUM_OPSET = 11, 13, 14
_MOST_AXES = 8
"""Of any tensor in TensorRT."""
_QUANTIZING = ("QuantizeLinear", "DequantizeLinear")
_SIZES = ("Shape", "Size")


def is_part_of_one(node: ir.Node) -> bool:
    return _MARK in (node.name or "")


def data_of(graph: ir.Graph) -> set[ir.Value]:
    """The values that are computed from the inputs' elements, and not from their shapes alone."""
    data = set(graph.inputs)
    for node in graph.all_nodes():
        data.update(value for body in graphs.subgraphs(node) for value in body.inputs)
        if node.op_type not in _SIZES and not data.isdisjoint(reads(node)):
            data.update(node.outputs)
    return data


class Barriers:
    """Puts barriers before the nodes of one graph, in place."""

    def __init__(self, model: ir.Model) -> None:
        self._model, self._opset = model, model.opset_imports.get("", 0)
        # On a copy, so that the file that is published gains no inferred shapes.
        passes.ShapeInferencePass(check_type=False, strict_mode=False)(typed := model.clone())
        self._types = {
            value.name: value.dtype
            for value in data_of(typed.graph)
            if isinstance(value.type, ir.TensorType)
            and value.dtype in (ir.DataType.FLOAT, *HALVES)
            and len(value.shape or ()) < _MOST_AXES
        }

    def fit_before(self, node: ir.Node) -> bool:
        return any(self._places(node))

    def put_before(self, names: Collection[str]) -> None:
        """Parts each of those nodes from whatever makes its operands."""
        for node in [each for each in self._model.graph.all_nodes() if each.name in names]:
            made: dict[ir.Value, ir.Value] = {}
            for user, index, value in list(self._places(node)):
                if user is not node or value not in made:
                    made[value] = self._barrier(value, user, f"{user.name}{_MARK}_{index}")
                user.replace_input_with(index, made[value])

    def _places(self, node: ir.Node) -> Iterator[tuple[ir.Node, int, ir.Value]]:
        """A quantized layer stays one with its Q and DQ, so the barrier goes before those."""
        if self._opset < _SUM_OPSET or node.op_type in _SIZES:
            return
        for index, value in enumerate(node.inputs):
            user, place = node, index
            while value is not None and (maker := value.producer()):
                if maker.op_type not in _QUANTIZING:
                    break
                user, place, value = maker, 0, maker.inputs[0]
            if value is not None and value.name in self._types:
                yield user, place, value

    def _barrier(self, value: ir.Value, user: ir.Node, name: str) -> ir.Value:
        dtype, nodes = self._types[value.name], list[ir.Node]()
        assert dtype is not None

        def add(op: str, gives: ir.DataType, *operands: ir.Value, **attributes: object) -> ir.Value:
            own = f"{name}/{op}_{len(nodes)}"
            result = ir.Value(name=own, type=ir.TensorType(gives))
            node = ir.node(op, operands, attributes, outputs=[result], name=own)  # type: ignore[arg-type]
            node.metadata_props.update(user.metadata_props)
            nodes.append(node)
            return result

        def constant(numbers: object) -> ir.Value:
            return add("Constant", ir.DataType.INT64, value=ir.tensor(np.array(numbers, np.int64)))

        summed = dtype if self._opset >= _HALF_SUM_OPSET else ir.DataType.FLOAT
        is_operand = self._opset >= _AXES_AS_INPUT_OPSET
        axes, attributes = ([constant([0])], {}) if is_operand else ([], {"axes": [0]})
        result = value if summed == dtype else add("Cast", summed, value, to=int(summed))
        result = add("Unsqueeze", summed, result, *axes, **attributes)
        shape, zero = add("Shape", ir.DataType.INT64, result), np.zeros(1, summed.numpy())
        zeros = add("ConstantOfShape", summed, shape, value=ir.tensor(zero))
        result = add("CumSum", summed, add("Concat", summed, zeros, result, axis=0), constant(0))
        result = add("Gather", summed, result, constant(1))
        result = result if summed == dtype else add("Cast", dtype, result, to=int(dtype))
        user.prepend(nodes)
        return result
