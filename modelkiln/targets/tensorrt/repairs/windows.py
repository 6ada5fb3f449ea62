"""Poolings, convolutions and resizes whose windows TensorRT places in another way than ONNX.

Each becomes what the shared rule for its operator makes of it, and declines where that does.
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from modelkiln.graph.call import NodeCall
from modelkiln.graph.inference import constant
from modelkiln.repairs.lifted import Call, LiftedRule, attribute
from modelkiln.repairs.operators.deconvolution import Deconvolution
from modelkiln.repairs.operators.deform_conv import DeformConv
from modelkiln.repairs.operators.pooling import Pooling
from modelkiln.repairs.operators.resize import Resize
from modelkiln.repairs.rule import Context
from modelkiln.targets.tensorrt.repairs.miscomputed import Miscomputed
from modelkiln.tensors import windows
from modelkiln.tensors.tensor import Tensor

_SCALES_FOLLOW_THE_REGION_SINCE = 11


class ExtraWindow(Miscomputed, LiftedRule):
    """Known from the header, and seen in RTX's layers."""

    code = "extra-window"
    summary = "A pooling with `ceil_mode` became one pooling for each axis."
    order = 2030
    exact = False
    fault = (
        "With `ceil_mode`, TensorRT keeps a last window that starts in the padding, so its result "
        "is larger than the model's."
    )
    operators = ("MaxPool", "AveragePool", "LpPool")

    def is_refused(self, node: ir.Node, context: Context) -> bool:
        call = NodeCall(node)
        is_explicit = not call.attribute("auto_pad").startswith("SAME")
        if not (call.attribute("ceil_mode") and is_explicit) or call.wants(1):
            return False
        for axis, slide in enumerate(windows.slides(node, call.attribute("kernel_shape"), ()), 2):
            if slide.after + slide.stride > slide.reach:  # else no size has such a window
                size = context.sizes.fixed(call.input(0), axis)
                if not size or slide.count(size + slide.stride - 1) > slide.count_rounded_up(size):
                    return True
        return False

    def compute(self, call: Call) -> Tensor:
        return Pooling().compute(call)


class FractionalScale(Miscomputed, LiftedRule):
    """Known from the header. When 7 is halved to 3, TensorRT uses 3/7 where ONNX uses 0.5."""

    code = "fractional-scale"
    summary = (
        "A resize by a factor that does not give a whole size became weighted sums along each axis."
    )
    order = 2040
    exact = False
    fault = (
        "TensorRT places the pixels of a resize by the ratio of its two sizes, and not by the "
        "scale factor, which differs where the new size was rounded down."
    )
    operators = ("Resize", "Upsample")

    def is_refused(self, node: ir.Node, context: Context) -> bool:
        call, sizes = NodeCall(node), context.sizes
        if attribute(node, "coordinate_transformation_mode") == "align_corners":
            return False
        place = 2 if context.opset >= _SCALES_FOLLOW_THE_REGION_SINCE else 1
        if not call.has(place):
            scales = [np.array(attribute(node, "scales", ()), np.float32)]
        elif (known := constant(call.input(place))) is not None:
            scales = [known]
        elif (computed := sizes.contents(call.input(place))) is not None:
            scales = computed
        else:
            return True
        return any(
            scale % 1 and not _is_whole(sizes.fixed(call.input(0), axis), scale)
            for each in scales
            for axis, scale in zip(attribute(node, "axes", range(each.size)), each, strict=False)
        )

    def compute(self, call: Call) -> Tensor:
        return Resize().compute(call)


def _is_whole(size: int | None, scale: np.float32) -> bool:
    return size is not None and not (np.float32(size) * scale) % 1


class DeconvolutionBorder(Miscomputed, LiftedRule):
    """Known from the parser."""

    code = "deconvolution-border"
    summary = "A transposed convolution became a matrix product and a sum of patches."
    order = 2050
    exact = False
    fault = (
        "TensorRT's parser leaves a computed bias out of a transposed convolution's "
        "`output_padding`, and trims the opposite side from ONNX to reach an `output_shape`."
    )
    operators = ("ConvTranspose",)

    def is_refused(self, node: ir.Node, context: Context) -> bool:
        call, fixed = NodeCall(node), context.sizes.fixed
        extras, wanted = call.attribute("output_padding", ()), call.attribute("output_shape")
        if call.attribute("auto_pad") != "NOTSET":
            return any(extras) or wanted is not None
        if wanted is None:
            after = call.attribute("pads", [0] * 2 * len(extras))[len(extras) :]
            overhangs = any(extra > pad for extra, pad in zip(extras, after, strict=False))
            return overhangs and call.has(2) and constant(call.input(2)) is None
        axes = range(2, context.sizes.rank(call.input(0)) or 0)
        sizes, kernel = ([fixed(call.input(index), axis) for axis in axes] for index in (0, 1))
        if not axes or None in (*sizes, *kernel):
            return True
        slides = windows.of_deconvolution(node, kernel, sizes)
        return any(slide.before != slide.after or extra for slide, extra in slides)

    def compute(self, call: Call) -> Tensor:
        return Deconvolution().compute(call)


class UnevenDeformConv(Miscomputed, LiftedRule):
    """Known from the plugin."""

    code = "uneven-deform-conv"
    summary = "A deformable convolution became grid sampling and a matrix product."
    order = 2060
    exact = False
    on_rtx = "refused"
    fault = (
        "TensorRT's plugin for a deformable convolution swaps the height's stride, padding and "
        "dilation with the width's."
    )
    operators = ("DeformConv",)

    def is_refused(self, node: ir.Node, context: Context) -> bool:
        names = {"strides": 1, "dilations": 1, "pads": 0}
        # The parser makes one axis into two, and gives the second the defaults.
        is_a_line = context.sizes.rank(node.outputs[0]) == 3
        return any(
            len({*attribute(node, name, ()), *[default] * is_a_line}) > 1
            for name, default in names.items()
        )

    def compute(self, call: Call) -> Tensor:
        return DeformConv().compute(call)
