"""Operators whose results are their operands' elements, or blends of them."""

from __future__ import annotations

import onnx_ir as ir

from modelkiln.graph.bounds import algebra, dtypes, weights
from modelkiln.graph.bounds.interval import ANYTHING, EMPTY, FINITE, NAN, ZERO, Interval, hull
from modelkiln.graph.bounds.rules.call import Call, rule
from modelkiln.graph.bounds.rules.positions import entries, position_in

_CUBIC_OVERSHOOT = 2
"""Along one axis, the magnitudes of a cubic filter's weights add up to less than this."""


@rule(
    *("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Expand", "Tile"),
    *("Split", "GatherElements", "GatherND", "Compress", "DepthToSpace", "SpaceToDepth"),
    *("ReverseSequence", "SequenceAt", "SequenceErase", "SplitToSequence", "ConcatFromSequence"),
    "OptionalGetElement",
)
def _rearranged(call: Call) -> Interval:
    return call[0]


@rule("Gather", "Slice")
def _part(call: Call) -> Interval:
    picked = entries(call, call.node.outputs[0])
    return call[0] if picked is None else hull(*picked.flat)


@rule("TopK", "Unique")
def _chosen(call: Call) -> Interval:
    if not call.index:
        return call[0]
    if call.op == "TopK":
        return position_in(call.count(0, [call.attribute("axis")]))
    return Interval(0, call.count(0).high)


@rule("Concat", "SequenceConstruct", "SequenceEmpty")
def _joined(call: Call) -> Interval:
    return hull(*call.operands)


@rule("SequenceInsert", "TensorScatter")
def _inserted(call: Call) -> Interval:
    return hull(call[0], call[1])


@rule("Pad")
def _padded(call: Call) -> Interval:
    if call.attribute("mode") != "constant":
        return call[0]
    return hull(call[0], call.optional(2, Interval.point(call.attribute("value", 0))))


@rule("Trilu", "MaxUnpool", "CenterCropPad")
def _among_zeros(call: Call) -> Interval:
    return hull(call[0], ZERO)


@rule("Dropout")
def _dropout(call: Call) -> Interval:
    return ANYTHING if call.index or 1 in call.optional(2, ZERO) else call[0]


@rule("ConstantOfShape")
def _filled(call: Call) -> Interval:
    tensor: ir.TensorProtocol | None = call.attribute("value")
    return ZERO if tensor is None else weights.of_tensor(tensor)


@rule("OneHot")
def _one_hot(call: Call) -> Interval:
    return call[2]


@rule("EyeLike", "Hardmax", "Bernoulli")
def _zeros_and_ones(call: Call) -> Interval:
    return Interval(0, 1)


@rule("RandomUniform", "RandomUniformLike")
def _uniform(call: Call) -> Interval:
    return Interval(call.attribute("low"), call.attribute("high"))


@rule("RandomNormal", "RandomNormalLike")
def _normal(call: Call) -> Interval:
    return FINITE


@rule("ScatterElements", "ScatterND", "Scatter")
def _scattered(call: Call) -> Interval:
    data, updates, reduction = call[0], call[2], call.attribute("reduction")
    if reduction == "add":
        count = Interval(0, call.count(2).high)
        share = algebra.rounding_of_a_sum(count.high, call.eps)
        return algebra.add(data.widened(share), algebra.total(updates, count, call.eps))
    if reduction == "mul":
        return FINITE if data.is_finite and updates.is_finite else ANYTHING
    return hull(data, updates)


@rule("Col2Im")
def _folded(call: Call) -> Interval:
    return algebra.total(call[0], Interval(0, call.count(0, [1]).high), call.eps)


@rule("Resize", "Upsample")
def _resized(call: Call) -> Interval:
    x, mode = call[0], call.attribute("mode")
    if call.attribute("coordinate_transformation_mode") == "tf_crop_and_resize":
        x = hull(x, Interval.point(call.attribute("extrapolation_value")))
    return x if mode == "nearest" else _blended(call, x, mode == "cubic")


@rule("GridSample")
def _sampled(call: Call) -> Interval:
    x, mode = call[0], call.attribute("mode")
    if not call[1].is_finite:
        return dtypes.of_type(call.dtype)
    x = hull(x, ZERO)  # a far coordinate's weights may be lost, whatever the padding
    return x if mode == "nearest" else _blended(call, x, "cubic" in mode)


@rule("RoiAlign", "MaxRoiPool")
def _pooled_regions(call: Call) -> Interval:
    return _blended(call, hull(call[0], ZERO), is_cubic=False) if call[1].is_finite else ANYTHING


def _blended(call: Call, x: Interval, is_cubic: bool) -> Interval:
    """Bounds a weighted mean, in which an infinity may meet a weight of zero."""
    if is_cubic:
        gain = _CUBIC_OVERSHOOT ** (call.rank(0) or 8)
        x = algebra.multiply(hull(x, -x), Interval(gain, gain))
    return hull(x.widened(64 * call.slack), EMPTY if x.is_finite else NAN)
