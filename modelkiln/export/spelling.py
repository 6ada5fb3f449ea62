"""Spells out what ONNX leaves to a default, where TensorRT's parser assumes another one.

No result changes, so this belongs to the export, for uploads too, whatever the target and `repairs`
are. The sources in brackets are described in targets/tensorrt/repairs/miscomputed.py. TensorRT:

- keeps only scores above 0 in a NonMaxSuppression with no threshold (header, parser);
- keeps the lower triangle in a Trilu with no `upper` (parser, seen);
- takes an absent `sampling_ratio` of RoiAlign as 1 (parser);
- has Selu's constants to only four decimals (parser, seen);
- takes the nearest pixel for opset 20's `linear` in GridSample, while no `mode` means linear
  (parser).
"""

from __future__ import annotations

import math
from functools import cache

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes

from modelkiln.contracts.dimensions import ShapeRange
from modelkiln.graph import meters
from modelkiln.graph.bounds import Bounds, Interval
from modelkiln.graph.call import NodeCall

_DEFAULTS = {"Trilu": ("upper",), "RoiAlign": ("sampling_ratio",), "Selu": ("alpha", "gamma")}
_SCORES, _SCORE_THRESHOLD = 1, 4
_LOWEST = float(np.finfo(np.float32).min)
# Both are some steps above the lowest float, since the padding's sort keeps those for itself.
_FOR_INFINITY, _LEAST_FINITE = _LOWEST * (1 - 2**-20), _LOWEST * (1 - 2**-19)


def spell_out(model: ir.Model, shapes: ShapeRange) -> None:
    """Changes the model in place, and keeps its opset."""
    inside_functions = (node for each in model.functions.values() for node in each.all_nodes())
    if any(_lacks_a_threshold(node) or _misread_attributes(node) for node in inside_functions):
        passes.InlinePass()(model)

    @cache
    def bounds() -> Bounds:
        passes.ShapeInferencePass(check_type=False, strict_mode=False)(model)
        return Bounds(model, shapes)

    nodes = list(model.graph.all_nodes())
    scores = {node: bounds().of(node.inputs[_SCORES]) for node in filter(_lacks_a_threshold, nodes)}
    for node in nodes:
        for name, value in _misread_attributes(node).items():
            if value is None:
                del node.attributes[name]
            else:
                node.attributes[name] = ir.convenience.convert_attribute(name, value)
    for node, interval in scores.items():
        _admit_every_score(node, interval)
    if scores:
        passes.NameFixPass()(model)


def _misread_attributes(node: ir.Node) -> dict[str, float | None]:
    """Gives the attributes to write, and None for one that is safer left to its default."""
    if node.domain:
        return {}
    mode = node.attributes.get("mode") if node.op_type == "GridSample" else None
    if mode is not None and mode.value == "linear":
        return {"mode": None}
    names = [name for name in _DEFAULTS.get(node.op_type, ()) if name not in node.attributes]
    return {name: NodeCall(node).attribute(name) for name in names}


def _lacks_a_threshold(node: ir.Node) -> bool:
    is_suppression = node.op_type == "NonMaxSuppression" and not node.domain
    return is_suppression and not NodeCall(node).has(_SCORE_THRESHOLD)


def _admit_every_score(node: ir.Node, bounds: Interval) -> None:
    """Gives a NonMaxSuppression the threshold -inf, and keeps each score above that, in order."""
    tape, scores = ir.tape.Tape(), node.inputs[_SCORES]
    if bounds.neg_inf:
        numbers = _LOWEST, _FOR_INFINITY, _LEAST_FINITE
        lowest, last, least = (meters.constant(tape, number) for number in numbers)
        finite = tape.op("Where", [tape.op("Less", [scores, least]), least, scores])
        scores = tape.op("Where", [tape.op("Less", [scores, lowest]), last, finite])
    if bounds.nan:  # torch puts it first
        is_nan = tape.op("IsNaN", [scores])
        scores = tape.op("Where", [is_nan, meters.constant(tape, math.inf), scores])
    # An absent limit or IoU threshold is 0, and old parsers take no gap among the operands.
    node.resize_inputs(_SCORE_THRESHOLD + 1)
    node.replace_input_with(_SCORES, scores)
    for index, dtype in ((2, np.int64), (3, np.float32)):
        if node.inputs[index] is None:
            node.replace_input_with(index, meters.constant(tape, [0], dtype))
    node.replace_input_with(_SCORE_THRESHOLD, meters.constant(tape, [-math.inf]))
    for number, new in enumerate(tape.nodes):
        new.name = f"{node.name or node.op_type}/threshold_{number}"
        new.outputs[0].name = f"{new.name}:0"
        new.metadata_props.update(node.metadata_props)
    node.prepend(tape.nodes)
