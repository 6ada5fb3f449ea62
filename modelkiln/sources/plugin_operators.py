"""Puts ONNX's own operators in the place of those that OpenMMLab's exporters write for plugins.

Each is known by its domain and its name, and its attributes are the arguments of the torch call
that it was exported from. One for which the worker has a plugin is left to that.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes

from modelkiln.contracts.codes import Caution
from modelkiln.contracts.refusal import caution
from modelkiln.contracts.report import Finding
from modelkiln.extensions import libraries
from modelkiln.graph import graphs, normal_form, origins
from modelkiln.graph.meters import constant

_DOMAINS = ("mmdeploy", "mmcv")
_OPSET = 19
"""The first with DeformConv."""
Inputs = Sequence[ir.Value | None]
Replacement = Callable[[ir.tape.Tape, Inputs, dict[str, Any]], ir.Value]


def replace_known(model: ir.Model) -> list[Finding]:
    """Changes the model in place, and gives a warning for each operator that it replaced."""
    if not _known_in(model):
        return []
    if model.opset_imports.setdefault("", _OPSET) < _OPSET:
        normal_form.raise_opset(model, _OPSET)
    findings = {}
    for node in _known_in(model):
        given = {name: a.value for name, a in node.attributes.items()} | {
            "opset": model.opset_imports[""]
        }
        result = _REPLACEMENTS[node.op_type](tape := ir.tape.Tape(), node.inputs, given)
        summary = (
            f"{node.domain}::{node.op_type} needs a plugin, and became ONNX's own "
            f"{tape.nodes[-1].op_type}. The plugin was not run: the reference is the new graph."
        )
        findings[summary] = caution(Caution.OPERATOR_REPLACED, summary, origins.place_of(node))
        for new in tape.nodes:
            new.metadata_props.update(node.metadata_props)
        assert node.graph is not None
        ir.convenience.replace_nodes_and_values(
            node.graph, node, [node], tape.nodes, node.outputs, [result]
        )
    graphs.name_uniquely(model)
    passes.RemoveUnusedOpsetsPass()(model)
    return list(findings.values())


def _known_in(model: ir.Model) -> list[ir.Node]:
    installed = {plugin.name for library in libraries.installed() for plugin in library.plugins}
    return [
        node
        for node in model.graph.all_nodes()
        if node.domain in _DOMAINS and node.op_identifier() not in model.functions
        if node.op_type in _REPLACEMENTS and node.op_type not in installed
        # Its maximum is of whole samples, and ONNX's is of each sample's four terms.
        if node.op_type != "MMCVRoiAlign" or node.attributes.get_string("mode") == "avg"
    ]


def _grid_sampler(tape: ir.tape.Tape, inputs: Inputs, given: dict[str, Any]) -> ir.Value:
    modes = (
        ("linear", "nearest", "cubic")
        if given["opset"] >= 20
        else ("bilinear", "nearest", "bicubic")
    )
    attributes = {
        "mode": modes[given.get("interpolation_mode", 0)],
        "padding_mode": ("zeros", "border", "reflection")[given.get("padding_mode", 0)],
        "align_corners": given.get("align_corners", 0),
    }
    return tape.op("GridSample", inputs, attributes)


def _instance_norm(tape: ir.tape.Tape, inputs: Inputs, given: dict[str, Any]) -> ir.Value:
    return tape.op("InstanceNormalization", inputs, {"epsilon": given.get("epsilon", 1e-5)})


def _deform_conv(tape: ir.tape.Tape, inputs: Inputs, given: dict[str, Any]) -> ir.Value:
    """The plain form writes each axis's padding twice in a row, and the modulated one once."""
    x, offset, *rest = inputs
    mask, weight, bias = (None, rest[0], None) if len(rest) == 1 else (*rest, None)[:3]
    padding = list(given["padding"])
    attributes = {
        "strides": given["stride"],
        "pads": padding[:: len(padding) // 2] * 2,
        "dilations": given["dilation"],
        "group": given.get("groups", 1),
        "offset_group": given.get("deform_groups", 1),
    }
    return tape.op("DeformConv", [x, weight, offset, bias, mask], attributes)


def _roi_align(tape: ir.tape.Tape, inputs: Inputs, given: dict[str, Any]) -> ir.Value:
    first, others = (constant(tape, each, np.int64) for each in (0, [1, 2, 3, 4]))
    image = tape.op("Gather", [inputs[1], first], {"axis": 1})
    boxes = tape.op("Gather", [inputs[1], others], {"axis": 1})
    kept = ("output_height", "output_width", "sampling_ratio", "spatial_scale")
    attributes = {name: given[name] for name in kept}
    mode = "half_pixel" if given.get("aligned", 1) else "output_half_pixel"
    index = tape.op("Cast", [image], {"to": int(ir.DataType.INT64)})
    attributes["coordinate_transformation_mode"] = mode
    return tape.op("RoiAlign", [inputs[0], boxes, index], attributes)


def _bicubic(tape: ir.tape.Tape, inputs: Inputs, given: dict[str, Any]) -> ir.Value:
    scales = constant(tape, [1, 1, *np.broadcast_to(given["scale_factor"], 2)])
    mode = "align_corners" if given.get("align_corners") else "half_pixel"
    attributes = {"mode": "cubic", "coordinate_transformation_mode": mode}
    return tape.op("Resize", [inputs[0], None, scales], attributes)


def _gather_topk(tape: ir.tape.Tape, inputs: Inputs, _: dict[str, Any]) -> ir.Value:
    """For each item of the batch, the rows that its indices name."""
    index = tape.op("Cast", [inputs[1]], {"to": int(ir.DataType.INT64)})
    index = tape.op("Unsqueeze", [index, constant(tape, [-1], np.int64)])
    return tape.op("GatherND", [inputs[0], index], {"batch_dims": 1})


_REPLACEMENTS: dict[str, Replacement] = {
    "grid_sampler": _grid_sampler,
    "TRTInstanceNormalization": _instance_norm,
    "MMCVInstanceNormalization": _instance_norm,
    "MMCVDeformConv2d": _deform_conv,
    "MMCVModulatedDeformConv2d": _deform_conv,
    "MMCVRoiAlign": _roi_align,
    "TRTBicubicInterpolate": _bicubic,
    "GatherTopk": _gather_topk,
}
