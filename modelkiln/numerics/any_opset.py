"""An emitter that spells opset 18's nodes as the graph's own opset has them.

Raising a graph and taking it back would not serve, since ONNX's converter lacks many steps down.
"""

from __future__ import annotations

from typing import Any

import onnx
import onnx_ir as ir

from modelkiln.graph import inference
from modelkiln.repairs.context import RepairDeclined
from modelkiln.repairs.emitter import Emitter, Operand

_AXES_ARE_AN_INPUT_SINCE = {"ReduceSum": 13, "Squeeze": 13, "Unsqueeze": 13}
_AXES_ARE_AN_INPUT_SINCE |= dict.fromkeys(("ReduceMean", "ReduceMax", "ReduceMin"), 18)
_SHAPE_IS_SLICED_SINCE, _ALLOWZERO_SINCE = 15, 14
_ONNX_ERRORS = (
    onnx.defs.SchemaError,
    onnx.checker.ValidationError,
    onnx.shape_inference.InferenceError,
)


class AnyOpsetEmitter(Emitter):
    def multi(self, op: str, outputs: int, *inputs: Operand, **attributes: Any) -> list[ir.Value]:
        """Raises RepairDeclined for a node that the opset cannot hold."""
        opset = self.context.opset
        if opset < _AXES_ARE_AN_INPUT_SINCE.get(op, 0) and len(inputs) > 1:
            axes = inference.constant(inputs[1])
            assert axes is not None
            inputs, attributes = inputs[:1], attributes | {"axes": axes.tolist()}
        if op == "Shape" and attributes and opset < _SHAPE_IS_SLICED_SINCE:
            places = list(range(attributes["start"], attributes["end"]))
            return [self.op("Gather", self.op("Shape", *inputs), self.const(places))]
        if op == "Reshape" and opset < _ALLOWZERO_SINCE:
            attributes.pop("allowzero", None)
        try:
            return super().multi(op, outputs, *inputs, **attributes)
        except _ONNX_ERRORS as error:
            raise RepairDeclined(f"Opset {opset} lacks this form of {op}.") from error
