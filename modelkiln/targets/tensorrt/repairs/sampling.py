"""RoiAlign = 0 for a box with no samples, and GridSample = the same with its mode left unnamed.

A cubic GridSample has no other spelling from opset 20 on, so it is declined.
"""

from __future__ import annotations

import onnx_ir as ir

from modelkiln.graph.call import NodeCall
from modelkiln.repairs.lifted import attribute
from modelkiln.repairs.rule import Context, Emitter, RepairDeclined
from modelkiln.targets.tensorrt.repairs.miscomputed import Miscomputed

_GUARDED = "modelkiln.empty_regions_guarded"
_HALF_PIXEL_SINCE = 16


class EmptyRegions(Miscomputed):
    """Known from the plugin."""

    code = "empty-regions"
    summary = "RoI align now gives zeros for a box with no width or height."
    order = 2070
    on_rtx = "refused"
    fault = "TensorRT's plugin for RoI align gives NaN for a box with no width or height."
    operators = ("RoiAlign",)

    def is_refused(self, node: ir.Node, context: Context) -> bool:
        call = NodeCall(node)
        is_aligned = call.attribute("coordinate_transformation_mode") == "half_pixel"
        may_have_no_samples = is_aligned and call.attribute("sampling_ratio") == 0
        return (
            may_have_no_samples
            and context.opset >= _HALF_PIXEL_SINCE
            and call.attribute("mode") == "avg"
            and _GUARDED not in node.metadata_props
        )

    def rewrite(self, node: ir.Node, g: Emitter) -> ir.Value:
        call = NodeCall(node)
        [pooled] = g.like(node, node.inputs)
        g.mark(pooled, _GUARDED)
        corners = g.Sub(g.Mul(call.input(1), call.attribute("spatial_scale")), 0.5)
        extents = g.Sub(g.Slice(corners, [2], [4], [1]), g.Slice(corners, [0], [2], [1]))
        is_empty = g.LessOrEqual(g.ReduceMin(extents, [1]), 0.0)
        return g.Where(g.Unsqueeze(is_empty, [2, 3]), 0.0, pooled)


class SamplingMode(Miscomputed):
    """Known from the parser."""

    code = "sampling-mode"
    summary = "Grid sampling now leaves its mode at the default, which is linear."
    order = 2080
    on_rtx = "right"
    fault = (
        "The parsers of some releases of TensorRT 10 do not know opset 20's names for the modes "
        "of grid sampling, and take the nearest pixel."
    )
    operators = ("GridSample",)

    def is_refused(self, node: ir.Node, context: Context) -> bool:
        return attribute(node, "mode") in ("linear", "cubic")

    def rewrite(self, node: ir.Node, g: Emitter) -> ir.Value:
        if attribute(node, "mode") == "cubic":
            raise RepairDeclined(
                "The parser knows the cubic mode only by the name that it has up to opset 19.",
                setting="opset",
            )
        kept = {name: each.value for name, each in node.attributes.items() if name != "mode"}
        return g.GridSample(*node.inputs, **kept)
