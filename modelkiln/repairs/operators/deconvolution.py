"""ConvTranspose = a matrix product that gives each pixel's patch, and the sum of the patches.

That serves one with both a stride and a dilation, and one whose weights' shape is free. It declines
past the memory limit, since it holds every patch.
"""

from __future__ import annotations

import onnx_ir as ir

from modelkiln.repairs.lifted import Call, LiftedRule
from modelkiln.repairs.operators.dynamic_convolution import has_dynamic_weights
from modelkiln.repairs.rule import Context
from modelkiln.tensors import symbols, windows
from modelkiln.tensors.operators import sliding_windows
from modelkiln.tensors.tensor import Tensor


class Deconvolution(LiftedRule):
    code = "deconvolution"
    summary = "A transposed convolution became a matrix product and a sum of patches."
    order = 1170
    targets = ("tensorrt",)
    exact = False
    complaint = "Strided & Dilated Deconv"
    operators = ("ConvTranspose",)

    def is_refused(self, node: ir.Node, context: Context) -> bool:
        both = windows.exceeds_one(node, "strides") and windows.exceeds_one(node, "dilations")
        return both or has_dynamic_weights(node, context)

    def compute(self, call: Call) -> Tensor:
        x, weight, slides = call[0], call[1], []
        extras = call.attribute("output_padding", [0] * (x.rank - 2))
        wanted = call.attribute("output_shape", [None] * len(extras))[-len(extras) :]
        given = windows.slides(call.node, weight.shape[2:], x.shape[2:])
        for slide, size, extra, new in zip(given, x.shape[2:], extras, wanted, strict=True):
            whole = slide._replace(before=0, after=0).covered(size) + extra
            if new is not None:
                slide = windows.padded(call.node, slide, symbols.maximum(whole - new, 0))
                extra = extra + symbols.maximum(new - whole, 0)
            elif call.attribute("auto_pad", "").startswith("SAME"):
                slide = windows.padded(
                    call.node, slide, symbols.maximum(whole - size * slide.stride, 0)
                )
            slides.append(slide._replace(after=slide.after - extra))
        result = sliding_windows.deconvolved(x, weight, slides, call.attribute("group", 1))
        return sliding_windows.biased(result, call.optional(2))
