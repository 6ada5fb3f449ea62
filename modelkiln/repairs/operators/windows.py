"""Reads how the windows of a convolution or a pooling slide from its attributes."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from modelkiln.export.lifter import symbols
from modelkiln.export.lifter.rules.sliding import Slide
from modelkiln.export.lifter.tensor import Size
from modelkiln.repairs.operators.lifted import Call, attribute


def exceeds_one(node: ir.Node, name: str) -> bool:
    return any(number > 1 for number in attribute(node, name, ()))


def slides(call: Call, kernel: Sequence[Size], sizes: Sequence[Size]) -> list[Slide]:
    count = len(kernel)
    strides, dilations = (call.attribute(name, [1] * count) for name in ("strides", "dilations"))
    pads = call.attribute("pads", [0] * 2 * count)
    rows = zip(kernel, strides, dilations, pads[:count], pads[count:], strict=True)
    if not call.attribute("auto_pad", "").startswith("SAME"):
        return [Slide(*row) for row in rows]
    plain = [Slide(*row[:3]) for row in rows]
    return [
        padded(call, s, symbols.maximum(s.covered(symbols.ceil_divide(n, s.stride)) - n, 0))
        for s, n in zip(plain, sizes, strict=True)
    ]


def padded(call: Call, slide: Slide, total: Size) -> Slide:
    before = total // 2 if call.attribute("auto_pad") == "SAME_UPPER" else total - total // 2
    return slide._replace(before=before, after=total - before)
