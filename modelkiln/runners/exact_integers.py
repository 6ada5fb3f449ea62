"""Makes ONNX Runtime's integer kernels compute what their definitions say.

On a processor with AVX2 and no VNNI, a product of uint8 and int8 is summed in 16 bits and
saturates. A product of two uint8 tensors does not, and adding 128 to a tensor and to its zero point
changes no result.
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from modelkiln.graph import graphs
from modelkiln.graph.meters import constant

_INT8, _UINT8, _INT32 = ir.DataType.INT8, ir.DataType.UINT8, ir.DataType.INT32
# For each operator: the places of its second factor and of that one's zero point.
_FACTORS = {
    **dict.fromkeys(("MatMulInteger", "ConvInteger", "DynamicQuantizeMatMul"), (1, 3)),
    **dict.fromkeys(("QLinearMatMul", "QLinearConv", "QGemm"), (3, 5)),
    "MatMulIntegerToFloat": (1, 5),
    "QAttention": (1, 7),
}


def is_needed(model: ir.Model) -> bool:
    return any(_saturates(n) or _rounds_its_input(n) for n in model.graph.all_nodes())


def made_exact(model: ir.Model) -> ir.Model:
    """Gives a copy, which shares the weights."""
    for node in list((copy := model.clone()).graph.all_nodes()):
        if _rounds_its_input(node):
            del node.attributes["accuracy_level"]
        if _saturates(node):
            _shift_factor(node, *_FACTORS[node.op_type])
    graphs.name_uniquely(copy)
    return copy


def _rounds_its_input(node: ir.Node) -> bool:
    return node.op_type == "MatMulNBits" and bool(node.attributes.get_int("accuracy_level"))


def _saturates(node: ir.Node) -> bool:
    """The first factor's zero point tells its type, where the graph does not."""
    if node.op_type not in _FACTORS:
        return False
    factor = _FACTORS[node.op_type][0]
    types = [value and value.dtype for value in node.inputs]
    return types[factor] == _INT8 and _INT8 not in (types[0], *types[1:factor])


def _shift_factor(node: ir.Node, factor: int, zero_point: int) -> None:
    tape = ir.tape.Tape()
    node.resize_inputs(max(len(node.inputs), zero_point + 1))
    for index in (factor, zero_point):
        value = node.inputs[index] or constant(tape, 0, np.int8)
        wide = tape.op("Cast", [value], {"to": int(_INT32)})
        shifted = tape.op("Add", [wide, constant(tape, 128, np.int32)])
        node.replace_input_with(index, tape.op("Cast", [shifted], {"to": int(_UINT8)}))
    node.prepend(tape.nodes)
