"""ONNX's own type and shape inference, for one node at a time."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import NDArray

Array = NDArray[Any]
SMALL = 256
"""The most elements of a tensor that may hold sizes."""


def constant(value: ir.Value | None) -> Array | None:
    """Its content, if it is a weight or the result of a Constant."""
    tensor = None if value is None else ir.convenience.get_const_tensor(value)
    return None if tensor is None else tensor.numpy()


def small_constant(value: ir.Value) -> Array | None:
    tensor = ir.convenience.get_const_tensor(value)
    return tensor.numpy() if tensor is not None and tensor.size <= SMALL else None


def bare(node: ir.Node) -> onnx.NodeProto:
    """The node with its inputs and outputs named by position: i0, i1, and o0, o1."""
    proto = onnx.NodeProto(op_type=node.op_type, domain=node.domain)
    proto.input.extend("" if value is None else f"i{n}" for n, value in enumerate(node.inputs))
    proto.output.extend(f"o{n}" for n in range(len(node.outputs)))
    proto.attribute.extend(map(ir.serde.serialize_attribute, node.attributes.values()))
    return proto


def infer(
    node: ir.Node,
    opset: int,
    types: Sequence[onnx.TypeProto | None],
    contents: Sequence[Array | None],
) -> list[onnx.TypeProto | None]:
    """Raises ONNX's error if the inputs do not suit the operator."""
    found = onnx.shape_inference.infer_node_outputs(
        onnx.defs.get_schema(node.op_type, opset, node.domain),
        bare(node),
        {f"i{n}": given for n, given in enumerate(types) if given is not None},
        {
            f"i{n}": onnx.numpy_helper.from_array(np.asarray(array))
            for n, array in enumerate(contents)
            if array is not None
        },
        opset_imports=[onnx.helper.make_opsetid("", opset)],
    )
    return [found.get(f"o{n}") for n in range(len(node.outputs))]


def annotate(node: ir.Node, opset: int) -> None:
    """Notes on a new node's outputs what follows from its inputs."""
    if any(value is not None and value.type is None for value in node.inputs):
        return
    types = [ir.serde.serialize_value(value).type if value else None for value in node.inputs]
    contents = [small_constant(value) if value else None for value in node.inputs]
    for value, found in zip(node.outputs, infer(node, opset, types, contents), strict=True):
        if found is not None:
            value.type = ir.serde.deserialize_type_proto_for_type(found)
            value.shape = ir.serde.deserialize_type_proto_for_shape(found)
