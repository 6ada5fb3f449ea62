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
_HALF = ir.DataType.FLOAT16
_READ_AS_FLOAT32 = {
    "Clip": ((1, 2), Release(8, 5), (_HALF,)),
    "InstanceNormalization": ((1, 2), Release(10, 0), (_HALF,)),
    "Pad": ((2,), Release(8, 5), (_HALF, ir.DataType.INT32, ir.DataType.INT64)),
}
"""The operands, the first release that reads them rightly, and the types that others misread."""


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
            _spell_for_8(call, copy.graph, release)
    if release.major == 8:
        copy.ir_version = min(copy.ir_version, _NEWEST_IR_OF_8)
    passes.RemoveUnusedNodesPass()(copy)
    graphs.name_uniquely(copy)
    return copy, lacking


def _spell_for_8(call: Rewrite, top: ir.Graph, release: Release) -> None:
    if call.op == "Shape":
        older_opset.as_a_whole_shape(call)
    elif call.op == "ReduceSum":
        older_opset.without_idle_reduction(call)
        if call.op == "ReduceSum" and call.ints(1) == []:
            call.reads(call.input(0))
    elif _is_an_integer_literal(call):
        tensor = ir.convenience.get_const_tensor(call.node.outputs[0])
        assert tensor is not None
        call.node.attributes.clear()
        call.node.attributes["value"] = ir.AttrTensor("value", tensor)
    elif _takes_settings_for_float32(call, release):
        _IN_ANOTHER_FORM[call.op](call)
    elif call.op in _QUANTIZING and (scale := constant(call.input(1))) is not None:
        if scale.size > 1:  # it has no default
            call.node.attributes["axis"] = ir.AttrInt64("axis", call.attribute("axis"))
        if not call.has(2) and call.input(0).dtype == ir.DataType.INT8:
            call.reads(call.input(0), call.input(1), np.zeros(scale.shape, np.int8))
        if _reads_whole_weights(call) and call.has(2) and not np.any(constant(call.input(2))):
            _quantize_in_the_graph(call, scale, top)


def _is_an_integer_literal(call: NodeCall) -> bool:
    return call.op == "Constant" and bool({"value_int", "value_ints"} & call.node.attributes.keys())


def _takes_settings_for_float32(call: NodeCall, release: Release) -> bool:
    """Whether the parser reads a stored operand's bytes as float32, which is not their type."""
    operands, until, types = _READ_AS_FLOAT32.get(call.op, ((), release, ()))
    given = (call.input(at) for at in operands if release < until and call.has(at))
    stored = map(ir.convenience.get_const_tensor, given)
    return any(tensor is not None and tensor.dtype in types for tensor in stored)


def _as_extremes(call: Rewrite) -> None:
    x, steps = call.input(0), [(op, at) for op, at in (("Max", 1), ("Min", 2)) if call.has(at)]
    for op, at in steps[:-1]:
        x = call.before(op, x, call.input(at))
    call.becomes(steps[-1][0], x, call.input(steps[-1][1]))


def _with_a_computed_filling(call: Rewrite) -> None:
    call.node.replace_input_with(2, call.before("Identity", call.input(2)))


def _in_float32(call: Rewrite) -> None:
    def wide(value: ir.Value) -> object:
        array = constant(value)
        return call.before("Cast", value, to=1) if array is None else array.astype(np.float32)

    inputs = [wide(value) for value in call.node.inputs if value]
    call.becomes("Cast", call.before(call.op, *inputs, **call.node.attributes))
    call.node.attributes["to"] = ir.AttrInt64("to", int(_HALF))


_IN_ANOTHER_FORM = {
    "Clip": _as_extremes,
    "InstanceNormalization": _in_float32,
    "Pad": _with_a_computed_filling,
}


def _reads_whole_weights(call: NodeCall) -> bool:
    if call.op != "DequantizeLinear":
        return False
    weights = ir.convenience.get_const_tensor(call.input(0))
    return weights is not None and weights.dtype == ir.DataType.INT8


def _quantize_in_the_graph(call: Rewrite, scale: np.ndarray, top: ir.Graph) -> None:
    """Stores the weights as the floats that they stand for, which quantize to the same integers.

    TensorRT 8 refuses weights that are stored in int8, so its file is as large as the float32 one.
    """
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
        if not node.domain and (what := _misread_by_8(NodeCall(node), release)):
            yield node, what


def _misread_by_8(call: NodeCall, release: Release) -> str | None:
    given = {name: attribute.value for name, attribute in call.node.attributes.items()}
    if _reads_whole_weights(call):
        return "refuses weights that are stored in int8"
    if call.op.startswith("Reduce") and call.op != "ReduceSum" and call.has(1):
        return f"ignores the axes of a {call.op} of opset 18"
    if call.op == "ReduceSum" and call.has(1) and call.ints(1) == []:
        return "takes an empty list of a sum's axes for none, where it means all"
    if _is_an_integer_literal(call):
        return "loses the value of a Constant that has `value_int` or `value_ints`"
    if _takes_settings_for_float32(call, release):
        return f"reads the constants of a {call.op} as float32, whatever their type"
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
