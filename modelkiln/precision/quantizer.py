"""int8, as Q/DQ nodes from ONNX Runtime's quantizer, in the form that TensorRT takes.

That is symmetric, with a scale for each output channel of a weight and one for a layer's input.
The quantizer is given one layer at a time. So a layer can be left out without touching those
that share its input, layers in branches and loops are reached, and no size limit applies.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes
from onnxruntime.quantization import CalibrationMethod, QDQQuantizer, QuantType
from onnxruntime.quantization.calibrate import TensorsData
from onnxruntime.quantization.quant_utils import add_infer_metadata

from modelkiln.contracts.dimensions import ShapeRange
from modelkiln.graph import graphs
from modelkiln.graph.feeds import Array, Feed
from modelkiln.precision import other_shapes
from modelkiln.precision.layers import Reason, Step
from modelkiln.precision.ranges import RangeMeter, measure

OPSET = 13
"""The first with a scale for each channel."""
_WEIGHTED = ("Conv", "ConvTranspose", "Gemm", "MatMul")
_FLOAT = ir.DataType.FLOAT


class Quantizing:
    def __init__(
        self,
        model: ir.Model,
        shapes: ShapeRange,
        feeds: Sequence[Feed],
        folder: Path,
        held_out: Iterable[Feed],
    ) -> None:
        self._model = model
        nodes = [node for node in model.graph.all_nodes() if _weight_of(node) is not None]
        self.steps = [Step((node,)) for node in nodes]
        meter = RangeMeter(model, folder, {_input_of(node) for node in nodes})
        found = measure(meter, feeds)
        unsuited = other_shapes.unsuited(meter, found, feeds, shapes)
        nested = {str(node.outputs[0].name) for node in nodes if node.graph is not model.graph}
        judged = measure(RangeMeter(model, folder, nested), held_out) if nested else {}
        self.unsafe: dict[Step, Reason] = {}
        self._forms: dict[Step, ir.Model] = {}
        for step, node in zip(self.steps, nodes, strict=True):
            if node.outputs[0].name in nested - judged.keys():
                why = "No held-out sample reaches it, so its error cannot be judged."
                self.unsafe[step] = Reason("untested", why)
            elif reason := unsuited.get(_input_of(node)):
                self.unsafe[step] = reason
            elif (seen := found.get(_input_of(node))) and seen.largest:
                self._forms[step] = _quantized(node, seen.largest, model.opset_imports[""])
            else:
                why = "No calibration sample gives it an input other than zero."
                self.unsafe[step] = Reason("untested", why)

    def lowered(self, kept: Collection[Step]) -> ir.Model:
        copy = self._model.clone()
        nodes = {node.name: node for node in copy.graph.all_nodes()}
        for step, form in self._forms.items():
            if step not in kept:
                _splice(form, nodes[step.nodes[0].name], copy.graph)
        passes.RemoveUnusedNodesPass()(copy)
        graphs.name_uniquely(copy)
        return copy


def _input_of(node: ir.Node) -> str:
    assert node.inputs[0] is not None
    return str(node.inputs[0].name)


def _weight_of(node: ir.Node) -> Array | None:
    """Of a layer that can be quantized."""
    if node.domain or node.op_type not in _WEIGHTED:
        return None
    x, weight = node.inputs[:2]
    if x is None or weight is None or x.dtype != _FLOAT or x.is_initializer():
        return None
    order = None
    if (maker := weight.producer()) and maker.op_type == "Transpose":  # of a tied weight
        weight, order = maker.inputs[0], maker.attributes.get_ints("perm", (1, 0))
    if weight is None or weight.const_value is None or not weight.is_initializer():
        return None
    array = weight.const_value.numpy()
    if not array.size or (array.ndim != 2 and (order or node.op_type == "MatMul")):
        return None
    return (array.transpose(order) if order else array) if np.isfinite(array).all() else None


def _quantized(node: ir.Node, largest: float, opset: int) -> ir.Model:
    """The layer alone, and with no bias, which stays in float32."""
    x, y = ir.val("x", _FLOAT), ir.val("y", _FLOAT)
    weight = ir.val("w", const_value=ir.tensor(np.ascontiguousarray(_weight_of(node)), name="w"))
    layer = ir.node(node.op_type, [x, weight], dict(node.attributes), outputs=[y], name="layer")
    graph = ir.Graph([x], [y], nodes=[layer], initializers=[weight], opset_imports={"": opset})
    add_infer_metadata(proto := ir.to_proto(ir.Model(graph, ir_version=10)))
    bounds = np.array(-largest, np.float32), np.array(largest, np.float32)
    quantizer = QDQQuantizer(
        proto,
        per_channel=True,
        reduce_range=False,
        weight_qType=QuantType.QInt8,
        activation_qType=QuantType.QInt8,
        tensors_range=TensorsData(CalibrationMethod.MinMax, {"x": bounds}),
        nodes_to_quantize=[],
        nodes_to_exclude=[],
        op_types_to_quantize=[node.op_type],
        extra_options={
            "ActivationSymmetric": True,
            "WeightSymmetric": True,
            "OpTypesToExcludeOutputQuantization": [node.op_type],
        },
    )
    form = ir.serde.deserialize_model(quantizer.quantize_model())
    form.graph.sort()
    return form


def _splice(form: ir.Model, node: ir.Node, top: ir.Graph) -> None:
    """Puts the form's Q/DQ nodes before the layer."""
    made = {form.graph.inputs[0]: node.inputs[0]}
    for value in form.graph.initializers.values():
        made[value] = own = ir.val(f"{node.name}/{value.name}", const_value=value.const_value)
        top.register_initializer(own)
    *before, layer = form.graph
    for each in before:
        new = ir.node(
            each.op_type,
            [made[value] for value in filter(None, each.inputs)],
            dict(each.attributes),
            name=f"{node.name}/{each.name}",
            metadata_props=dict(node.metadata_props),
        )
        made[each.outputs[0]] = new.outputs[0]
        new.outputs[0].name = f"{node.name}/{each.outputs[0].name}"
        node.prepend(new)
    for index, value in enumerate(filter(None, layer.inputs)):
        node.replace_input_with(index, made[value])
