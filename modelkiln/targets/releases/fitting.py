"""Spells a graph as a release's parser reads it. This changes no value, and is no repair.

TensorRT 8 reads any opset without a word, and passes over the operands and attributes that it does
not know. So a graph that is not spelt for it builds, and computes something else.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes

from modelkiln.contracts.releases import Release, release_of
from modelkiln.contracts.spec import Spec
from modelkiln.graph import graphs, older_opset
from modelkiln.graph.call import NodeCall
from modelkiln.graph.inference import constant
from modelkiln.graph.older_opset import Rewrite

_QUANTIZING = ("QuantizeLinear", "DequantizeLinear")
_NEWEST_IR_OF_8 = 8


def for_release(model: ir.Model, spec: Spec) -> ir.Model:
    """Gives the model itself if no release is named, or if some node has no form in that one."""
    if spec.tensorrt_release is None:
        return model
    fitted, lacking = spelt(model, release_of(spec.tensorrt_release))
    return model if lacking else fitted


def spelt(model: ir.Model, release: Release) -> tuple[ir.Model, dict[ir.Node, str]]:
    """Gives a copy, and those of its nodes that the release's opset has no form for."""
    copy, lacking = model.clone(), {}
    passes.InlinePass()(copy)
    passes.ShapeInferencePass(check_type=False, strict_mode=False)(copy)
    if copy.opset_imports.get("", 0) > release.opset:
        lacking = older_opset.respell(copy, release.opset)
    for call in [Rewrite(node) for node in copy.graph.all_nodes() if not node.domain]:
        if call.attribute("reduction") == "none":  # a ScatterND is refused with it, up to 10.8
            call.node.attributes.pop("reduction", None)
        if release.major == 8:
            _spell_for_8(call, copy.graph)
    if release.major == 8:
        copy.ir_version = min(copy.ir_version, _NEWEST_IR_OF_8)
    passes.RemoveUnusedNodesPass()(copy)
    graphs.name_uniquely(copy)
    return copy, lacking


def _spell_for_8(call: Rewrite, top: ir.Graph) -> None:
    if call.op == "Shape":
        older_opset.as_a_whole_shape(call)
    elif call.op == "ReduceSum":
        older_opset.without_idle_reduction(call)
    elif call.op in _QUANTIZING and (scale := constant(call.input(1))) is not None:
        if scale.size > 1:  # it has no default
            call.node.attributes["axis"] = ir.AttrInt64("axis", call.attribute("axis"))
        if not call.has(2) and call.input(0).dtype == ir.DataType.INT8:
            call.reads(call.input(0), call.input(1), np.zeros(scale.shape, np.int8))
        if _reads_whole_weights(call) and call.has(2) and not np.any(constant(call.input(2))):
            _quantize_in_the_graph(call, scale, top)


def _reads_whole_weights(call: NodeCall) -> bool:
    if call.op != "DequantizeLinear":
        return False
    weights = ir.convenience.get_const_tensor(call.input(0))
    return weights is not None and weights.dtype == ir.DataType.INT8


def _quantize_in_the_graph(call: Rewrite, scale: np.ndarray, top: ir.Graph) -> None:
    """Stores the weights as the floats that they stand for, which quantize to the same integers."""
    whole = constant(call.input(0))
    assert whole is not None
    if scale.size > 1:
        axis = call.attribute("axis") % whole.ndim
        scale = scale.reshape(-1, *[1] * (whole.ndim - axis - 1))
    name = f"{call.node.outputs[0].name}/float_{len(top.initializers)}"
    floats = ir.val(name, const_value=ir.tensor(np.asarray(whole * scale), name=name))
    top.register_initializer(floats)
    settings = call.input(1), call.input(2)
    call.reads(call.before("QuantizeLinear", floats, *settings, **call.node.attributes), *settings)


def misread(model: ir.Model, release: Release) -> Iterator[tuple[ir.Node, str]]:
    """Gives the nodes that the release would take for others, or that it needs spelt otherwise."""
    for node in model.graph.all_nodes() if release.major == 8 else ():
        if not node.domain and (what := _misread_by_8(NodeCall(node))):
            yield node, what


def _misread_by_8(call: NodeCall) -> str | None:
    given = {name: attribute.value for name, attribute in call.node.attributes.items()}
    if _reads_whole_weights(call):
        return "refuses weights that are stored in int8"
    if call.op.startswith("Reduce") and call.op != "ReduceSum" and call.has(1):
        return f"ignores the axes of a {call.op} of opset 18"
    ignored = {
        "start": call.op == "Shape" and given.get("start"),
        "end": call.op == "Shape",
        "noop_with_empty_axes": given.get("noop_with_empty_axes") and not call.ints(1),
        "reduction": call.op.startswith("Scatter") and given.get("reduction") != "none",
        "num_outputs": call.op == "Split" and not _splits_evenly(call),
        "axes": call.op == "Resize",
        "antialias": given.get("antialias"),
        "keep_aspect_ratio_policy": given.get("keep_aspect_ratio_policy") != "stretch",
        "layout": given.get("layout"),
    }
    name = next((name for name, holds in ignored.items() if holds and name in given), None)
    return name and f"ignores the attribute `{name}` of {call.op}"


def _splits_evenly(call: NodeCall) -> bool:
    shape = call.input(0).shape
    size = None if shape is None else shape[call.attribute("axis")]
    return isinstance(size, int) and size % len(call.node.outputs) == 0
