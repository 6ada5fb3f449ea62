"""Which of a node's tensors change their type together, by ONNX's own schemas."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import onnx
import onnx_ir as ir

from modelkiln.graph import graphs

HALVES = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
TAKE_ANY_TYPE = ("Cast", "Shape", "Size")
_OWN_TYPES = (*TAKE_ANY_TYPE, "QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear")
_FIRST_INPUT_ONLY = ("Resize", "Upsample", "Dropout")  # the others are coordinates and ratios


@dataclass(frozen=True)
class Retyping:
    inputs: list[int]
    outputs: list[int]


def retyping(node: ir.Node, old: ir.DataType, new: ir.DataType, opset: int) -> Retyping | None:
    """None if the node has no operand of the old type, or cannot take the new one."""
    schema = _schema(node.op_type, opset) if node.domain == "" else None
    if schema is None or node.op_type in _OWN_TYPES or graphs.subgraphs(node):
        return None
    values = [value for value in (*node.inputs, *node.outputs) if value is not None and value.name]
    if not all(isinstance(value.type, ir.TensorType) for value in values):
        return None
    allowed = {c.type_param_str: c.allowed_type_strs for c in schema.type_constraints}
    operands = node.inputs[:1] if node.op_type in _FIRST_INPUT_ONLY else node.inputs
    variables = {
        index: variable
        for index, value in enumerate(operands)
        if value is not None and value.dtype == old
        if (variable := _variable(schema.inputs, index)) in allowed
    }
    wanted = f"tensor({new.name.lower()})"
    if not variables or any(wanted not in allowed[variable] for variable in variables.values()):
        return None
    outputs = [
        index
        for index in range(len(node.outputs))
        if _variable(schema.outputs, index) in variables.values()
    ]
    return Retyping(list(variables), outputs)


def widen(node: ir.Node, change: Retyping, half: ir.DataType) -> None:
    """Makes the node compute in float32, between casts from and to its half-precision type."""
    for index in change.inputs:
        value = node.inputs[index]
        assert value is not None
        node.prepend(up := graphs.cast(value, ir.DataType.FLOAT))
        node.replace_input_with(index, up.outputs[0])
    for result in (node.outputs[index] for index in change.outputs if node.outputs[index].name):
        down = graphs.cast(result, half)
        rounded = down.outputs[0]
        rounded.name, result.name = result.name, f"{result.name}/exact"
        # A clone shares its types, which `dtype = ` would change.
        result.type = ir.TensorType(ir.DataType.FLOAT)
        node.append(down)
        result.replace_all_uses_with(rounded, replace_graph_outputs=True)
        down.replace_input_with(0, result)


def _variable(parameters: Sequence[onnx.defs.OpSchema.FormalParameter], index: int) -> str:
    return parameters[min(index, len(parameters) - 1)].type_str  # the last may be variadic


@cache
def _schema(op_type: str, opset: int) -> onnx.defs.OpSchema | None:
    try:
        return onnx.defs.get_schema(op_type, opset)
    except onnx.defs.SchemaError:
        return None
