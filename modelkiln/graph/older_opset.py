"""Takes a graph to an older opset, which ONNX's own converter can do only with some help."""

from __future__ import annotations

import onnx
import onnx_ir as ir
from onnx_ir.passes import common as passes
from onnxscript import optimizer

# The opset that added each attribute. At 0, it asks for what older opsets do anyway.
_OFF_BY_DEFAULT = {
    "noop_with_empty_axes": 18,
    "allowzero": 14,
    "training_mode": 14,
    "antialias": 18,
}
_SMALL_BYTES = 1024


def convert(model: ir.Model, opset: int) -> None:
    """Raises ONNX's own error, which names the operator that stands in the way."""
    optimizer.fold_constants(model)  # older operators take as attributes what are now inputs
    passes.RemoveUnusedNodesPass()(model)
    for node in model.graph.all_nodes():
        for name, since in _OFF_BY_DEFAULT.items():
            if opset < since and node.attributes.get_int(name) == 0:
                del node.attributes[name]
    # The weights stay out of the round trip: they may be past what one protobuf can hold.
    weights = {
        name: value.const_value
        for name, value in model.graph.initializers.items()
        if value.const_value is not None and value.const_value.nbytes > _SMALL_BYTES
    }
    for name in weights:
        model.graph.inputs.append(model.graph.initializers.pop(name))
        model.graph.inputs[-1].const_value = None
    older = ir.from_proto(onnx.version_converter.convert_version(ir.to_proto(model), opset))
    for value in [value for value in older.graph.inputs if value.name in weights]:
        older.graph.inputs.remove(value)
        value.const_value = weights[str(value.name)]
        older.graph.register_initializer(value)
    model.graph = older.graph
